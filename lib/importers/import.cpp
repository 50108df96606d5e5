#include "importers/import.h"

#include <algorithm>

#include "base/credentials.h"
#include "base/error.h"
#include "base/folders.h"
#include "base/log.h"
#include "importers/translation.h"

namespace trainer {
namespace {

/// Keys that GPT-NeoX has and DeepSpeed has not.
constexpr const char* neox_keys =
    "num_layers hidden_size num_attention_heads seq_length pos_emb pipe_parallel_size model_parallel_size train_iters "
    "lr_decay_style warmup min_lr weight_decay checkpoint_activations checkpoint_factor eval_interval data_path "
    "train_data_paths vocab_file tokenizer_type save load log_dir tensorboard_dir use_wandb precision";

bool holds_run_clm_arguments(const Yaml& root) {
  return std::ranges::any_of(root.items, [](const Yaml& item) {
    return item.key == "model_name_or_path" || item.key == "output_dir" || item.key == "per_device_train_batch_size";
  });
}

bool holds_deepspeed_settings(const Yaml& root) {
  return std::ranges::count(root.items, "zero_optimization", &Yaml::key) > 0;
}

Yaml checked_map(Yaml root, const std::string& source) {
  if (root.kind != Yaml::Kind::map) throw InputError("{} holds no settings; it must be a JSON or YAML map", source);
  return root;
}

Yaml read_settings(const std::string& file) {
  try {
    return checked_map(read_yaml(file), file);
  } catch (const InputError& error) {
    if (!fs::is_regular_file(file) || read_text(file).find("// ") == std::string::npos) throw;
    throw InputError("{}. JSON has no comments: remove those with //, or start them with #", error.what());
  }
}

/// A flag whose value is JSON, or the path of a JSON file.
void add_nested(Translation& translation, const std::string& flag, const std::string& prefix) {
  const std::string value = translation.text(flag);
  if (value.empty()) return;
  const bool is_inline = value.starts_with('{');
  const std::string source = is_inline ? flag : value;
  translation.add_all(is_inline ? checked_map(parse_yaml(value, flag), flag) : read_settings(value), source, prefix);
  translation.not_needed(flag, "its settings are imported one by one");
}

/// The other tools count sequences for each GPU, and we count them for each step.
void translate_batch(Translation& t, std::optional<int64_t> ranks, std::optional<int64_t> default_micro) {
  const std::string micro =
      t.first_of("train_micro_batch_size_per_gpu --per_device_train_batch_size --per_gpu_train_batch_size");
  const std::string accumulation = t.first_of("gradient_accumulation_steps --gradient_accumulation_steps");
  t.copy("train.micro_batch_size", micro);
  if (t.find("train_batch_size") != nullptr) {
    t.copy("train.batch_size", "train_batch_size");
    return t.not_needed(accumulation + " global_num_gpus", "it follows from the batch sizes and the ranks");
  }
  if (micro.empty() && !default_micro) {
    t.not_needed("global_num_gpus", "give trainer launch --ranks");
    return t.unsupported(accumulation, "there is no batch size to multiply; set train.batch_size");
  }
  if (ranks) t.not_needed("global_num_gpus", "overridden by --ranks");
  const std::string sources = format_text("{} {} batch_size {}", micro, accumulation, ranks ? "" : "global_num_gpus");
  if (!ranks) ranks = t.count("global_num_gpus");

  const ParallelConfig parallel = t.config().parallel;
  const int64_t per_copy = parallel.tensor * parallel.pipeline * parallel.context;
  if (ranks && *ranks % per_copy != 0) {
    throw InputError("--ranks is {}, but must be a multiple of tensor {} x pipeline {} x context {} = {}", *ranks,
                     parallel.tensor, parallel.pipeline, parallel.context, per_copy);
  }
  if (!ranks) log::warning("train.batch_size is for one copy of the model; give --ranks N if it ran on more GPUs");
  const int64_t copies = ranks.value_or(per_copy) / per_copy;
  const int64_t each = t.count(micro).value_or(default_micro.value_or(1));
  // axolotl's batch_size is one GPU's, after accumulation.
  const int64_t steps = t.count(accumulation).value_or(std::max<int64_t>(t.count("batch_size").value_or(1) / each, 1));
  t.set("train.batch_size", format_text("{:.0f}", static_cast<double>(each * steps) * static_cast<double>(copies)),
        sources,
        format_text("{} a GPU x {} accumulated x {} data-parallel{}", each, steps, copies,
                    ranks ? "" : ", since --ranks was not given"));
}

}  // namespace

std::string import_config(const ImportRequest& request) {
  Translation translation;
  std::vector<Yaml> roots;
  std::ranges::transform(request.files, std::back_inserter(roots), read_settings);
  const bool from_axolotl = std::ranges::any_of(roots, is_axolotl_config);
  if (from_axolotl && !request.flags.empty()) {
    throw InputError("the flags after -- are run_clm.py's, and never go with axolotl's file; write them in that file");
  }
  for (size_t i = 0; i < roots.size(); ++i) {
    if (from_axolotl && !holds_deepspeed_settings(roots[i])) {
      add_axolotl_settings(translation, roots[i], request.files[i]);
    } else {
      translation.add_all(roots[i], request.files[i], holds_run_clm_arguments(roots[i]) ? "--" : "");
    }
  }
  add_run_clm_flags(translation, request.flags);
  // axolotl's examples name files that it fetches on demand.
  if (const std::string file = translation.text("--deepspeed"); from_axolotl && !file.empty() && !is_taken(file)) {
    translation.unsupported("--deepspeed", "that file is not here; import from its folder, or set parallel.sharding");
  } else {
    add_nested(translation, "--deepspeed", "");
  }
  for (const std::string flag : {"--fsdp_config", "--lr_scheduler_kwargs"}) add_nested(translation, flag, flag + ".");

  const bool from_run_clm = !from_axolotl && translation.has_any("--*");
  const bool from_neox = !from_axolotl && translation.has_any(neox_keys);
  if (from_run_clm && from_neox) {
    throw InputError("these are settings of both GPT-NeoX and run_clm.py, which never run together; import one");
  }
  translation.require("output", "a folder for the results");
  translation.require("data.train", "files, globs or hf://datasets/OWNER/NAME/GLOB");
  if (from_run_clm) translate_run_clm(translation, request.ranks);
  if (from_axolotl) translate_axolotl(translation, request.ranks);
  if (from_neox) translate_neox(translation);
  const bool on_transformers = from_run_clm || from_axolotl;
  translate_deepspeed(translation, on_transformers ? HostTool::run_clm : from_neox ? HostTool::neox : HostTool::none);
  if (on_transformers) translation.tool = from_axolotl ? "axolotl" : "run_clm.py";
  translate_batch(translation, request.ranks, on_transformers ? std::optional(from_axolotl ? 1 : 8) : std::nullopt);
  if (translation.config().model.shape.family.empty()) translation.require("model.path", "a hub id or a folder");
  return without_credentials(translation.finish());
}

}  // namespace trainer
