#include "launch/relay.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <string>

namespace trainer {

Relay::Relay(int pipe) : pipe_(pipe), thread_([this](const std::stop_token& stop) { copy(stop); }) {}

Relay::~Relay() {
  thread_ = {};
  close(pipe_);
}

void Relay::copy(const std::stop_token& stop) {
  // From comm/watchdog.cpp; the longest is last.
  constexpr std::array<std::string_view, 2> reports{"error: no answer from rank ",
                                                    "error: a link has failed for rank "};
  std::array<char, 4096> buffer{};
  std::string recent;
  for (bool last = false; !last;) {
    last = stop.stop_requested();
    for (pollfd readable{pipe_, POLLIN, 0}; poll(&readable, 1, last ? 0 : 100) > 0;) {
      const ssize_t count = read(pipe_, buffer.data(), buffer.size());
      if (count <= 0) return;
      std::fwrite(buffer.data(), 1, count, stderr);
      recent.append(buffer.data(), count);
      for (const std::string_view report : reports) {
        if (recent.find(report) != std::string::npos) saw_loss_ = true;
      }
      recent.erase(0, recent.size() - std::min(recent.size(), reports.back().size()));
    }
  }
}

}  // namespace trainer
