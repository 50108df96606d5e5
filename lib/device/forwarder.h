#pragma once

#include "device/stream.h"

namespace trainer {

/// A stream that stands in front of another, and passes everything on. See `Device::interpose`.
class Forwarder : public Stream {
 public:
  explicit Forwarder(Stream& behind) : behind_(behind) {}

  void submit(std::function<void()> work) override { onward().submit(std::move(work)); }
  void launch(const WorkItem& item, std::function<void()> work) override { onward().launch(item, std::move(work)); }
  void perform(const LazyText& name, const std::function<void()>& body) override { onward().perform(name, body); }
  void annotate(const std::string& name, const std::function<void()>& body) override { onward().annotate(name, body); }
  std::function<void()> capture(const std::vector<std::function<void()>>& works) override {
    return onward().capture(works);
  }
  void call(std::function<void()> work) override { onward().call(std::move(work)); }
  bool dry_run(const Effort& effort) override { return behind_.dry_run(effort); }
  void copy(void* to, const void* from, int64_t bytes) override { onward().copy(to, from, bytes); }
  void fill(void* to, uint8_t byte, int64_t bytes) override { onward().fill(to, byte, bytes); }
  Event record() override { return onward().record(); }
  Event stamp() override { return onward().stamp(); }
  void wait(const Event& event) override {
    if (event.marker() != nullptr) onward().wait(event);
  }
  void* handle() const override { return behind_.handle(); }

 protected:
  /// The stream behind, once it has all that was queued here.
  virtual Stream& onward() { return behind_; }

  Stream& behind_;
};

}  // namespace trainer
