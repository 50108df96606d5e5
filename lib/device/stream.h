#pragma once

#include <functional>
#include <memory>

#include "device/tensor.h"

namespace trainer {

/// A point in a stream's work. A default one has already passed.
class Event {
 public:
  struct Marker {
    virtual ~Marker() = default;
    virtual void synchronize() = 0;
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
  double product_flops = 0;
  int64_t shortest_edge = 0;
  double attention_flops = 0;
  int64_t memory_bytes = 0;
  int64_t link_bytes = 0;     ///< sent within the host
  int64_t network_bytes = 0;  ///< sent to other hosts
  int64_t shelf_bytes = 0;
  int64_t temporary_bytes = 0;  ///< that a library allocates meanwhile; on the CPU, for each thread
};

/// A queue of work that runs in order, beside the host. Memory that the work names must live until it has run.
class Stream {
 public:
  virtual ~Stream() = default;

  /// On the CPU, `work` runs later on the stream's thread. On CUDA it runs at once with this stream current, and
  /// launches kernels. A dry stream drops it.
  virtual void submit(std::function<void()> work) = 0;

  /// Runs `work` on the host when the stream gets there. It makes no CUDA calls.
  virtual void call(std::function<void()> work) = 0;

  /// A dry stream counts the effort and returns true: there is then no need to submit the work.
  virtual bool rehearse(const Effort& /*effort*/) { return false; }

  /// Copies between device and host memory, in any direction. Only pinned host memory lets the host go on meanwhile.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void fill(void* to, uint8_t byte, int64_t bytes) = 0;

  virtual Event record() = 0;
  /// Later work of this stream waits for `event`. The host does not.
  virtual void wait(const Event& event) = 0;

  /// The cudaStream_t, or null.
  virtual void* handle() const { return nullptr; }

  void follow(Stream& other) { wait(other.record()); }
  void synchronize() { record().synchronize(); }
};

}  // namespace trainer
