#include <iostream>

#include "commands.h"
#include "config_command.h"
#include "train/planning.h"

namespace trainer {

void add_plan_command(CLI::App& app) {
  const auto request = std::make_shared<PlanRequest>();
  CLI::App& command = add_config_command(
      app, "plan", "Forecasts memory and speed, with no GPU, weights or data",
      [request](const LoadedConfig& loaded) { std::cout << describe_plan(loaded.config, *request); });
  command.add_option("--ranks", request->ranks, "How many ranks; 1 by default")->check(CLI::Range(1, 1 << 16));
  command.add_option("--device", request->device,
                     "cpu, a100-40gb, a100-80gb, h100-80gb, h200, l40s or rtx-4090; by default this machine's");
  auto* json = command.add_flag_callback(
      "--json", [request] { request->form = PlanRequest::Form::json; }, "Prints one JSON object");
  auto* program = command
                      .add_flag_callback(
                          "--program", [request] { request->form = PlanRequest::Form::program; },
                          "Prints the first rank's step, instruction by instruction")
                      ->excludes(json);
  command
      .add_flag_callback(
          "--profile", [request] { request->form = PlanRequest::Form::profile; },
          "Prints the FLOPs and bytes of each kernel of the first rank's step")
      ->excludes(json, program);
}

}  // namespace trainer
