#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "device/forwarder.h"

namespace trainer {

/// The first line of what `work` throws, or nothing. For a fast path that can step aside.
std::string fault_of(const std::function<void()>& work);

/// Captures the runs of kernels that come again, and from then on submits each as one piece of work.
///
/// A run is the kernels of one instruction between two other uses of the stream, so it holds no event, copy or
/// collective. It is known by the bytes of all its operands: addresses, shapes, scalars and the boundaries of
/// sequences. A run that differs in any of them is another run, so nothing stale can be replayed. For one thread.
class Replayer : public Forwarder {
 public:
  /// Of kernels.
  struct Counts {
    int64_t launched = 0;  ///< one by one
    int64_t captured = 0;
    int64_t replayed = 0;
  };

  /// If a capture fails, `report` gets the reason and no further one is tried. Nor is one beyond `most_kernels`.
  Replayer(Stream& behind, std::function<void(const std::string&)> report, int64_t most_kernels = 32768)
      : Forwarder(behind), report_(std::move(report)), most_kernels_(most_kernels) {}

  void perform(const LazyText& name, const std::function<void()>& body) override;
  void launch(const WorkItem& item, std::function<void()> work) override;

  /// Runs `body`, in which a run may go on from one instruction to the next. If all its kernels were one run and that
  /// was replayed, returns the work that replays it again; else nothing. That work leaves out whatever else `body`
  /// queued before its first kernel or after its last.
  std::function<void()> perform_as_one(const std::function<void()>& body);

  const Counts& counts() const { return counts_; }

 private:
  using Works = std::vector<std::function<void()>>;

  Stream& onward() override;
  bool deserves_capture(const std::string& key, const Works& run);
  void try_capture(const std::string& key, const Works& run);

  std::function<void(const std::string&)> report_;
  int64_t most_kernels_;
  bool within_instruction_ = false;
  /// Within `perform_as_one`: for each run so far, its capture or nothing.
  std::optional<Works> joined_;
  Works run_;
  std::string key_;
  std::unordered_set<size_t> seen_;  ///< hashes of keys
  std::unordered_map<std::string, std::function<void()>> captures_;
  Counts counts_;
};

}  // namespace trainer
