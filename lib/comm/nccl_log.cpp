#include "comm/nccl_log.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>

#include "base/error.h"
#include "config/spelling.h"

namespace trainer {
namespace {

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool asks_for_all() {
  const char* level = std::getenv("NCCL_DEBUG");
  return level != nullptr && (lower_case(level) == "info" || lower_case(level) == "trace");
}

}  // namespace

void NcclLog::Facts::read(std::string_view line) {
  // "Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/3/GDRDMA", or "... via P2P/CUMEM/read"
  constexpr std::string_view via = "] via ";
  if (const size_t at = line.find(via); at != std::string_view::npos && contains(line, "INFO Channel ")) {
    const std::string_view path = line.substr(at + via.size());
    const size_t end = path.find('/', path.starts_with("NET/") ? 4 : 0);
    transports.insert(
        format_text("{}{}", path.substr(0, end), contains(path, "/GDRDMA") ? " with GPUDirect RDMA" : ""));
    uses_tcp = uses_tcp || path.starts_with("NET/Socket/");
  }
  // The plugin for libfabric can fall back on TCP too.
  if (contains(lower_case(std::string(line)), "net/ofi selected provider is tcp")) uses_tcp = true;
  if (const size_t at = line.find("NET/Plugin"); at != std::string_view::npos) {
    if (contains(line, "(required by ") || contains(line, "undefined symbol")) plugin_error = line.substr(at);
  }
}

NcclLog::NcclLog() : shows_all_(asks_for_all()), descriptor_(memfd_create("nccl-log", MFD_CLOEXEC)) {
  if (descriptor_ < 0) throw Error("cannot make a file for NCCL's log: {}", std::strerror(errno));
  setenv("NCCL_DEBUG_FILE", format_text("/proc/self/fd/{}", descriptor_).c_str(), /*replace=*/1);
  if (!shows_all_) setenv("NCCL_DEBUG", "INFO", /*replace=*/1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT,ENV,NET,P2P,SHM", /*replace=*/shows_all_ ? 0 : 1);
  // A warning matters most while a call hangs.
  reader_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(50))) read_on();
  });
}

NcclLog::~NcclLog() {
  reader_ = {};
  read_on();
  close(descriptor_);
}

void NcclLog::read_on() {
  const std::lock_guard lock(mutex_);
  std::array<char, 4096> buffer{};
  for (ssize_t count = 0; (count = read(descriptor_, buffer.data(), buffer.size())) > 0;) {
    unread_.append(buffer.data(), count);
    for (size_t end = 0; (end = unread_.find('\n')) != std::string::npos; unread_.erase(0, end + 1)) {
      const std::string_view line(unread_.data(), end);
      facts_.read(line);
      if (shows_all_ || contains(line, "NCCL WARN")) std::fwrite(unread_.data(), 1, end + 1, stderr);
    }
  }
}

NcclLog::Facts NcclLog::take() {
  read_on();
  const std::lock_guard lock(mutex_);
  Facts taken = facts_;
  facts_.transports.clear();
  return taken;
}

}  // namespace trainer
