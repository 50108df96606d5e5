#include "choice_option.h"
#include "commands.h"
#include "output/trained.h"

namespace trainer {

void add_export_command(CLI::App& app) {
  const auto request = std::make_shared<ExportRequest>();
  CLI::App* command = app.add_subcommand("export", "Writes a Transformers model or a PEFT adapter, with one process");
  command->add_option("--from", request->from, "A run, a checkpoint, an adapter or a model")->required();
  command->add_option("--to", request->to, "A folder that does not exist yet, or is empty")->required();
  command->add_flag("--merge", request->merge, "Writes the base model with the adapter added to it");
  add_choice(*command, "--lora-base", request->base, "The base to merge into; by default as in training",
             {{"native", BaseStorage::native}, {"nf4", BaseStorage::nf4}});
  add_choice(*command, "--peft", request->for_peft_0_18,
             "The PEFT that is to read adapters on experts; 0.19 stands for later ones too",
             {{"0.18", true}, {"0.19", false}});
  add_choice(*command, "--dtype", request->type, "The weights' type",
             {{"fp32", DType::fp32},
              {"bf16", DType::bf16},
              {"fp16", DType::fp16},
              {"float32", DType::fp32},
              {"bfloat16", DType::bf16},
              {"float16", DType::fp16}});
  command->callback([request] { export_subject(*request); });
}

}  // namespace trainer
