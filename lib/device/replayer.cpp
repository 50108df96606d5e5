#include "device/replayer.h"

#include <utility>

namespace trainer {

std::string fault_of(const std::function<void()>& work) try {
  work();
  return "";
} catch (const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));  // LibTorch appends a backtrace
}

void Replayer::perform(const LazyText& name, const std::function<void()>& body) {
  const bool is_nested = std::exchange(within_instruction_, true);
  try {
    behind_.perform(name, body);
  } catch (...) {
    // The memory that the run names is about to be freed.
    within_instruction_ = false;
    joined_.reset();
    run_.clear();
    key_.clear();
    throw;
  }
  within_instruction_ = is_nested;
  if (!is_nested) onward();
}

std::function<void()> Replayer::perform_as_one(const std::function<void()>& body) {
  joined_.emplace();
  perform([] { return "as one"; }, body);
  const Works runs = *std::exchange(joined_, {});
  return runs.size() == 1 ? runs.front() : nullptr;
}

void Replayer::launch(const WorkItem& item, std::function<void()> work) {
  if (!within_instruction_ || !item.operands) return Forwarder::launch(item, std::move(work));
  const std::string operands = item.operands();
  key_.append(std::to_string(operands.size())).append(":").append(operands);
  run_.push_back(std::move(work));
}

Stream& Replayer::onward() {
  if (run_.empty()) return behind_;
  const std::string key = std::exchange(key_, {});
  Works run = std::exchange(run_, {});
  if (!captures_.contains(key) && deserves_capture(key, run)) try_capture(key, run);
  const auto found = captures_.find(key);
  if (joined_) joined_->push_back(found != captures_.end() ? found->second : nullptr);
  if (found != captures_.end()) {
    counts_.replayed += std::ssize(run);
    behind_.submit(found->second);
  } else {
    counts_.launched += std::ssize(run);
    for (auto& work : run) behind_.submit(std::move(work));
  }
  return behind_;
}

/// Whether the run has come before, and there is room for it.
bool Replayer::deserves_capture(const std::string& key, const Works& run) {
  if (run.size() < 2 || counts_.captured + std::ssize(run) > most_kernels_) return false;
  // Most of what is remembered never comes again: updates with their learning rate, for one.
  if (std::ssize(seen_) >= 4 * most_kernels_) seen_.clear();
  return !seen_.insert(std::hash<std::string>()(key)).second;
}

void Replayer::try_capture(const std::string& key, const Works& run) {
  if (const std::string fault = fault_of([&] { captures_.emplace(key, behind_.capture(run)); }); fault.empty()) {
    counts_.captured += std::ssize(run);
  } else {
    most_kernels_ = 0;
    report_(fault);
  }
}

}  // namespace trainer
