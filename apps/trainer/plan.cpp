#include <iostream>

#include "base/error.h"
#include "commands.h"
#include "config/spelling.h"
#include "config_command.h"
#include "diagnose/planning.h"

namespace trainer {
namespace {

/// A flag that takes a size with a unit. A rate may end in /s.
template <class T>
void add_size(CLI::App& command, const std::string& name, T& value, const std::string& help) {
  const auto read = [name, &value](const std::string& text) {
    const bool has_rate_unit = std::is_floating_point_v<T> && text.ends_with("/s");
    const auto bytes = parse_bytes(text.substr(0, text.size() - (has_rate_unit ? 2 : 0)));
    if (!bytes) throw CLI::ValidationError(name, text + " is not a size with a unit, such as 24GiB or 900GB");
    value = static_cast<T>(*bytes);
  };
  command.add_option_function<std::string>(name, read, help)->type_name("SIZE");
}

/// CLI11's own ranges let nan through.
CLI::Validator within(double least, double most) {
  const auto check = [=](const std::string& text) {
    const auto value = parse_number(text);
    return value && *value >= least && *value <= most ? "" : format_text("{} is not from {} to {}", text, least, most);
  };
  return {check, ""};
}

void add_hardware_flags(CLI::App& command, HardwareRequest& hardware) {
  command.add_option("--ranks", hardware.ranks, "How many ranks; 1 by default")->check(CLI::Range(1, 1 << 16));
  command.add_option("--ranks-per-host", hardware.ranks_per_host, "By default up to 8 GPUs, or all ranks on the CPU")
      ->check(CLI::Range(1, 1 << 16));
  command.add_option(
      "--device", hardware.device,
      format_text("cpu, {}; or any name, with the next three flags. By default this machine's", list_of(gpu_names())));
  add_size(command, "--memory", hardware.memory, "Of one GPU");
  command.add_option("--tflops", hardware.tflops, "The maker's dense TFLOP/s in 16 bits")->check(within(1, 1e6));
  add_size(command, "--memory-bandwidth", hardware.memory_bandwidth, "The maker's figure, a second");
  command.add_option("--capability", hardware.capability, "The compute capability; 8.0 for a GPU that is not listed")
      ->check(within(7, 99));
  add_size(command, "--host-memory", hardware.host_memory, "Of one host, to offload to");
  add_size(command, "--link-bandwidth", hardware.links.within_host, "Of collectives within a host, a second");
  add_size(command, "--network-bandwidth", hardware.links.between_hosts, "Of collectives between hosts, a second");
  add_size(command, "--host-bandwidth", hardware.links.to_host, "From a GPU to host memory, a second");
}

}  // namespace

void add_plan_command(CLI::App& app) {
  const auto request = std::make_shared<PlanRequest>();
  CLI::App& command = add_config_command(
      app, "plan", "Forecasts memory and speed, with no GPU, weights or data",
      [request](const LoadedConfig& loaded) { std::cout << describe_plan(loaded.config, *request); });
  add_hardware_flags(command, request->hardware);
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
          "Prints the launches, FLOPs, bytes and estimated time of each kernel of the first rank's step")
      ->excludes(json, program);
}

}  // namespace trainer
