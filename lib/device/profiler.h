#pragma once

#include "device/device.h"

namespace trainer {

/// What a device's streams did over a stretch of time.
struct Profile {
  struct Span {
    Lane lane;
    WorkItem::Kind kind;
    std::string name;
    Effort effort;
    int instruction;   ///< that queued it, or -1
    double begin = 0;  ///< in seconds since the start
    double end = 0;
  };
  std::vector<Span> spans;  ///< in the order in which they were queued
  std::vector<std::string> instructions;
  double seconds = 0;
};

/// Times each piece of work between two stamps on its stream. It leaves out the save stream, which belongs to another
/// thread. Instructions, and while it is timing kernels too, are annotated for NVIDIA's profilers.
class Profiler {
 public:
  /// Stands in front of the device's streams for as long as the device lives.
  explicit Profiler(Device& device);

  /// Waits for earlier work, calls `queue`, and waits for what that has queued.
  Profile profile(const std::function<void()>& queue);

 private:
  struct Log;
  class Tap;

  Device& device_;
  std::shared_ptr<Log> log_;
};

}  // namespace trainer
