#include "base/signals.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>

namespace trainer::stop_signals {
namespace {

using Clock = std::chrono::steady_clock;

/// A handler takes no argument, so this is all that it can reach.
struct Shared {
  std::atomic<int> exit_status;
  std::atomic<bool> received;
  std::atomic<Clock::time_point> first_interrupt;
};

Shared& shared() {
  static constinit Shared instance{};
  return instance;
}

void leave(int /*signal*/) { _exit(shared().exit_status); }

void note(int signal) {
  shared().received = true;
  if (signal != SIGINT) return;
  // Wrappers such as `timeout` deliver one Ctrl-C twice.
  Clock::time_point first;
  const Clock::time_point now = Clock::now();
  if (shared().first_interrupt.compare_exchange_strong(first, now) || now - first < std::chrono::seconds(1)) return;
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

void install(void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGTERM, SIGUSR1, SIGINT}) sigaction(signal, &action, nullptr);
}

}  // namespace

void exit_with(int status) {
  shared().exit_status = status;
  install(leave);
}

void defer() { install(note); }

bool received() { return shared().received; }

}  // namespace trainer::stop_signals
