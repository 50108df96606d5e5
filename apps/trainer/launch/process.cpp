#include "launch/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "base/terminal.h"
#include "device/gpus.h"
#include "failure.h"
#include "launch/relay.h"

namespace trainer {
namespace {

/// Runs `body` in a child process, which exits with what it returns.
template <class Body>
pid_t start_child(const Body& body) {
  std::signal(SIGCHLD, SIG_DFL);  // if it was inherited as ignored, the child's status would be lost
  const pid_t child = fork();
  if (child < 0) throw Error("cannot start a process: {}", std::strerror(errno));
  if (child == 0) _exit(body());
  return child;
}

pid_t start_mpirun(std::vector<std::string>& command, const sigset_t& blocked, std::array<int, 2> errors) {
  if (access(command.front().c_str(), X_OK) != 0) {
    throw Error("cannot run {}: {}; run scripts/setup.sh again", command.front(), std::strerror(errno));
  }
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  return start_child([&, parent = getpid()] {
    setsid();  // out of reach of the terminal's Ctrl-C, on which mpirun would kill the ranks
    dup2(errors[1], STDERR_FILENO);
    // Each of our threads that dies may send the SIGTERM below. mpirun remarks on a second one, and if its pipe had no
    // reader left, it would then exit before it has ended the ranks.
    fcntl(errors[0], F_SETFD, 0);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    for (const int signal : {SIGTERM, SIGUSR1}) std::signal(signal, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &blocked, nullptr);
    if (getppid() == parent) execv(arguments.front(), arguments.data());
    return exit_status::failed;
  });
}

/// mpirun waits for its daemons to confirm the end of a job, also for those that it cannot reach. The third SIGTERM
/// makes it give up.
void hurry(pid_t mpirun, std::chrono::steady_clock::duration overdue) {
  using namespace std::chrono_literals;
  if (overdue > 3s) kill(mpirun, overdue > 10s ? SIGKILL : SIGTERM);
}

/// mpirun exits with the status of the first rank that failed, or with 128 plus the signal that ended it.
int status_of(int wait_status, bool stop_requested) {
  const int status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
  // Only a process that is still starting has no handler for the request, and it has nothing to save.
  if (stop_requested && status == 128 + SIGUSR1) return exit_status::stopped_early;
  if (WIFSIGNALED(wait_status)) throw Error("mpirun was ended by a signal: {}", strsignal(WTERMSIG(wait_status)));
  const bool ours =
      status == exit_status::done || status == exit_status::bad_input || status == exit_status::stopped_early;
  return ours ? status : exit_status::failed;
}

}  // namespace

int count_gpus() {
  // In a child, so that the driver's threads and memory do not stay with the launcher.
  int status = 0;
  waitpid(start_child([] { return static_cast<int>(visible_gpus().size()); }), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}

int run_mpirun(std::vector<std::string> command, bool* was_told_to_stop) {
  command.insert(command.begin() + 1, {"-x", format_text("{}={}", terminal::columns_variable, terminal::columns())});
  sigset_t awaited;
  sigemptyset(&awaited);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGUSR1}) sigaddset(&awaited, signal);
  pthread_sigmask(SIG_BLOCK, &awaited, nullptr);
  std::array<int, 2> errors{};
  if (pipe2(errors.data(), O_CLOEXEC) != 0) throw Error("cannot make a pipe: {}", std::strerror(errno));
  const pid_t mpirun = start_mpirun(command, awaited, errors);
  close(errors[1]);
  const Relay relay(errors[0]);

  std::optional<std::chrono::steady_clock::time_point> ending_since;
  bool at_once = false;
  bool stop_requested = false;
  int wait_status = 0;
  while (waitpid(mpirun, &wait_status, WNOHANG) == 0) {
    const auto now = std::chrono::steady_clock::now();
    if (!ending_since && (at_once || relay.saw_loss())) ending_since = now;
    if (ending_since) hurry(mpirun, now - *ending_since);
    // With a time limit, since the SIGCHLD is lost if a thread of some library takes it.
    const timespec limit{.tv_nsec = 300'000'000};
    const int signal = sigtimedwait(&awaited, nullptr, &limit);
    if (signal < 0 || signal == SIGCHLD) continue;
    at_once = stop_requested && signal == SIGINT;
    kill(mpirun, at_once ? SIGTERM : SIGUSR1);
    terminal::show_status("");
    if (!stop_requested) log::info("Stopping after a checkpoint. Ctrl-C now stops without one.");
    stop_requested = true;
    if (was_told_to_stop != nullptr) *was_told_to_stop = true;
  }
  return status_of(wait_status, stop_requested);
}

}  // namespace trainer
