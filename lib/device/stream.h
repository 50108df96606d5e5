#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/tensor.h"

namespace trainer {

/// A point in a stream's work. A default one has already passed.
class Event {
 public:
  struct Marker {
    virtual ~Marker() = default;
    virtual void synchronize() = 0;
    /// For two that `Stream::stamp` made on one device, and that have passed.
    virtual double seconds_since(const Marker& earlier) const = 0;
  };

  Event() = default;
  explicit Event(std::shared_ptr<Marker> marker) : marker_(std::move(marker)) {}

  /// Blocks the calling thread until the point has passed, and throws what the work before it threw.
  void synchronize() const {
    if (marker_) marker_->synchronize();
  }
  Marker* marker() const { return marker_.get(); }

 private:
  std::shared_ptr<Marker> marker_;
};

/// What a piece of work takes, for the forecast.
struct Effort {
  double gemm_flops = 0;
  int64_t shortest_edge = 0;
  double attention_flops = 0;
  int64_t memory_bytes = 0;
  int64_t link_bytes = 0;     ///< sent within the host
  int64_t network_bytes = 0;  ///< sent to other hosts
  int64_t offload_bytes = 0;
  int64_t temporary_bytes = 0;  ///< that a library allocates meanwhile; on the CPU, for each thread
  bool in_fp8 = false;
  int64_t accumulated_bytes = 0;  ///< of a GEMM's output, if it adds to that; `memory_bytes` has them twice

  // Of attention.
  double masked_flops = 0;  ///< beside `attention_flops`: the mask hides half of each tile on the diagonal
  int64_t head_size = 0;
  int64_t query_bytes = 0;  ///< a kernel's traffic is a multiple of these
  bool is_backward = false;
};

/// Text that is made only if someone asks for it, during the call that takes it.
using LazyText = std::function<std::string()>;

/// What a piece of work is.
struct WorkItem {
  enum class Kind { gemm, attention, fused, copy, collective, wait, other };
  Kind kind = Kind::other;
  LazyText name;
  Effort effort;
  /// Bytes that are equal only for work that does the same. Absent for work that must not be replayed.
  LazyText operands;
};

/// A queue of work that runs in order, beside the host. Memory that the work names must live until it has run.
class Stream {
 public:
  virtual ~Stream() = default;

  /// On the CPU, `work` runs later on the stream's thread. On CUDA it runs at once with this stream current, and
  /// launches kernels. A dry stream drops it.
  virtual void submit(std::function<void()> work) = 0;

  /// Counts or submits work that is known.
  virtual void launch(const WorkItem& item, std::function<void()> work) {
    if (!dry_run(item.effort)) submit(std::move(work));
  }

  /// Runs `body`, which queues one instruction of a program on any of the device's streams. For the compute stream.
  virtual void perform(const LazyText& /*name*/, const std::function<void()>& body) { body(); }
  /// Runs `body` within a range that NVIDIA's profilers show.
  virtual void annotate(const std::string& /*name*/, const std::function<void()>& body) { body(); }

  /// Returns work that does all of `works`, as often as it is submitted: on CUDA, a graph. Nothing runs yet, and the
  /// stream stays usable if this throws. Each of the works has been submitted before, so libraries have set it up.
  virtual std::function<void()> capture(const std::vector<std::function<void()>>& works) {
    return [works] {
      for (const auto& work : works) work();
    };
  }

  /// Runs `work` on the host when the stream gets there. It makes no CUDA calls.
  virtual void call(std::function<void()> work) = 0;

  /// A dry stream counts the effort and returns true: there is then no need to submit the work.
  virtual bool dry_run(const Effort& /*effort*/) { return false; }

  /// Copies between device and host memory, in any direction. Only pinned host memory lets the host go on meanwhile.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void fill(void* to, uint8_t byte, int64_t bytes) = 0;

  virtual Event record() = 0;
  /// An event that notes when it passes.
  virtual Event stamp() { return record(); }
  /// Later work of this stream waits for `event`. The host does not.
  virtual void wait(const Event& event) = 0;

  /// The cudaStream_t, or null.
  virtual void* handle() const { return nullptr; }

  void follow(Stream& other) { wait(other.record()); }
  void synchronize() { record().synchronize(); }
};

}  // namespace trainer
