#include "device/profiler.h"

#include <utility>

#include "device/forwarder.h"

namespace trainer {
namespace {

constexpr std::array lanes{Lane::compute, Lane::transfer, Lane::inbound, Lane::outbound, Lane::exchange};

WorkItem item_of(WorkItem::Kind kind, const char* name, const Effort& effort = {}) {
  return {kind, [name] { return std::string(name); }, effort};
}

}  // namespace

struct Profiler::Log {
  bool is_dry = false;
  bool is_timing = false;
  int instruction = -1;
  Profile profile;
  std::vector<std::pair<Event, Event>> stamps;  ///< around each span
};

class Profiler::Tap : public Forwarder {
 public:
  Tap(Stream& behind, Lane lane, std::shared_ptr<Log> log) : Forwarder(behind), lane_(lane), log_(std::move(log)) {}

  void perform(const LazyText& name, const std::function<void()>& body) override {
    std::string text = name();
    std::erase(text, '\n');
    if (log_->is_timing) {
      log_->instruction = static_cast<int>(log_->profile.instructions.size());
      log_->profile.instructions.push_back(text);
    }
    behind_.annotate(text, [&] { behind_.perform(name, body); });
    log_->instruction = -1;
  }

  void launch(const WorkItem& item, std::function<void()> work) override {
    time(item, [&] { behind_.launch(item, std::move(work)); });
  }
  void submit(std::function<void()> work) override {
    time(item_of(WorkItem::Kind::other, "other"), [&] { behind_.submit(std::move(work)); });
  }
  void call(std::function<void()> work) override {
    time(item_of(WorkItem::Kind::other, "host call"), [&] { behind_.call(std::move(work)); });
  }
  void copy(void* to, const void* from, int64_t bytes) override {
    time(item_of(WorkItem::Kind::copy, "copy", {.memory_bytes = bytes}), [&] { behind_.copy(to, from, bytes); });
  }
  void fill(void* to, uint8_t byte, int64_t bytes) override {
    time(item_of(WorkItem::Kind::copy, "fill", {.memory_bytes = bytes}), [&] { behind_.fill(to, byte, bytes); });
  }
  /// A dry run has no work to submit for what leaves the device, and only says how much that is.
  bool dry_run(const Effort& effort) override {
    if (!log_->is_dry) return behind_.dry_run(effort);
    const bool offloads = effort.offload_bytes > 0;
    time(
        item_of(offloads ? WorkItem::Kind::copy : WorkItem::Kind::collective, offloads ? "copy" : "collective", effort),
        [&] { behind_.dry_run(effort); });
    return true;
  }
  void wait(const Event& event) override {
    if (event.marker() != nullptr) time(item_of(WorkItem::Kind::wait, "wait"), [&] { behind_.wait(event); });
  }

 private:
  void time(const WorkItem& item, const std::function<void()>& queue) {
    if (!log_->is_timing) return queue();
    const std::string name = item.name();
    const Event begin = behind_.stamp();
    // A replaying stream holds a kernel back until the stamp, so that belongs within the range.
    behind_.annotate(name, [&] {
      queue();
      log_->stamps.emplace_back(begin, behind_.stamp());
    });
    log_->profile.spans.push_back({lane_, item.kind, name, item.effort, log_->instruction});
  }

  Lane lane_;
  std::shared_ptr<Log> log_;
};

Profiler::Profiler(Device& device) : device_(device), log_(std::make_shared<Log>(Log{.is_dry = device.is_dry()})) {
  for (const Lane lane : lanes) device.interpose(lane, std::make_unique<Tap>(device.stream(lane), lane, log_));
}

Profile Profiler::profile(const std::function<void()>& queue) {
  for (const Lane lane : lanes) device_.stream(lane).synchronize();
  const Event origin = device_.compute().stamp();
  origin.synchronize();
  for (const Lane lane : lanes) device_.stream(lane).wait(origin);
  log_->is_timing = true;
  queue();
  Log log = std::exchange(*log_, {.is_dry = log_->is_dry});
  for (const Lane lane : lanes) device_.stream(lane).synchronize();
  for (size_t i = 0; i < log.stamps.size(); ++i) {
    Profile::Span& span = log.profile.spans[i];
    span.begin = log.stamps[i].first.marker()->seconds_since(*origin.marker());
    span.end = log.stamps[i].second.marker()->seconds_since(*origin.marker());
    log.profile.seconds = std::max(log.profile.seconds, span.end);
  }
  return std::move(log.profile);
}

}  // namespace trainer
