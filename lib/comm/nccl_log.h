#pragma once

#include <mutex>
#include <set>
#include <string>
#include <thread>

namespace trainer {

/// Learns which transports NCCL chooses, which it tells only its log. Make it before NCCL's first call: it turns the
/// log on, and sends it to a file in memory. Warnings go on to standard error, as does the rest if NCCL_DEBUG asked
/// for it.
class NcclLog {
 public:
  /// What a log says of a job's links.
  struct Facts {
    std::set<std::string> transports;  ///< "P2P", "SHM", "NET/IB with GPUDirect RDMA"
    bool uses_tcp = false;
    std::string plugin_error;  ///< why a network plugin that is installed did not load

    /// Takes in one line of the log.
    void read(std::string_view line);
  };

  NcclLog();
  NcclLog(const NcclLog&) = delete;
  NcclLog& operator=(const NcclLog&) = delete;
  ~NcclLog();

  /// The transports are those chosen since the last call.
  Facts take();

 private:
  void read_on();

  bool shows_all_;
  int descriptor_;
  std::mutex mutex_;
  std::string unread_;
  Facts facts_;
  std::jthread reader_;
};

}  // namespace trainer
