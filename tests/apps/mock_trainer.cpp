// The real command line and launcher, with a `train` that does what its --act flag says.

#include <unistd.h>

#include <csignal>
#include <iostream>

#include "base/machine.h"
#include "commands.h"
#include "config_command.h"
#include "failure.h"
#include "program.h"

namespace trainer {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "-" : value;
}

void say(const std::string& line) { std::cout << line + "\n" << std::flush; }

void show_binding() {
  std::string cpus;
  for (const int cpu : machine::allowed_cpus()) cpus += std::format(" {}", cpu);
  say(std::format("{} {}{}", variable("OMPI_MCA_mpi_yield_when_idle"), machine::usable_cores(), cpus));
}

void await_stop_request() {
  sigset_t request;
  sigemptyset(&request);
  sigaddset(&request, SIGUSR1);
  sigprocmask(SIG_BLOCK, &request, nullptr);
  say(std::to_string(getpid()));
  sigwaitinfo(&request, nullptr);
  say("asked");
}

void perform(const std::string& act, const RunConfig& config) {
  constexpr unsigned lifetime = 60;  // no rank outlives a failed test for long
  alarm(lifetime);
  const bool second = variable("OMPI_COMM_WORLD_RANK") == "1";
  if (act == "echo") say(config.data.text_field + " " + variable("HF_TOKEN"));
  if (act == "binding") show_binding();
  if (act == "refuse") throw SettingError("parallel.tensor", "is {}, which does not fit", config.parallel.tensor);
  if (act == "second-refuses" && second) throw InputError("a file is missing here");
  if (act == "second-fails" && second) throw Error("it broke");
  if (act == "second-crashes" && second) std::raise(SIGKILL);
  if (act == "save" || act == "hang") await_stop_request();
  if (act == "save") throw Exit{exit_status::stopped_early};
  if (act == "start-slowly") say(std::to_string(getpid()));
  if (act == "hang" || act == "start-slowly" || act.starts_with("second")) pause();
}

void add_commands(CLI::App& app) {
  const auto act = std::make_shared<std::string>();
  add_config_command(app, "train", "", [act](const LoadedConfig& loaded) {
    perform(*act, loaded.config);
  }).add_option("--act", *act);
  add_launch_command(app);
}

}  // namespace
}  // namespace trainer

int main(int argc, char** argv) { return trainer::run_program({argv + 1, argv + argc}, trainer::add_commands); }
