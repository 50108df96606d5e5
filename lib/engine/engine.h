#pragma once

#include "comm/ranks.h"
#include "engine/dry_run.h"
#include "engine/reference.h"

namespace trainer {

struct StepResult {
  int64_t tokens = 0;  ///< inputs, over all ranks
  int64_t targets = 0;
  int64_t pairs = 0;
  op::StepState state;
  std::optional<LoadSummary> load;  ///< of a training step of a mixture of experts

  /// Adds the counts and the sums of losses.
  StepResult& operator+=(const StepResult& other);
  /// What the loss is the mean over.
  int64_t terms() const { return pairs > 0 ? pairs : targets; }
  double loss() const { return terms() > 0 ? state.loss_sum / static_cast<double>(terms()) : 0; }
};

/// Runs steps on one rank. Every rank makes the same calls with the same sequences, and takes its own share of them.
/// A step is only queued, so the host can prepare the next meanwhile; at most two may be waiting for `finish`.
class Engine {
 public:
  /// Allocates all the memory that it will ever use. The weights are not initialised. A private run needs a
  /// `secret`, the same on every rank.
  Engine(RankPlan rank_plan, Device& device, Mesh mesh, const Kernels& kernels,
         const std::optional<SecretKey>& secret = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { device_.drain(); }

  const RankPlan& rank_plan() const { return rank_plan_; }
  const Footprint& footprint() const { return footprint_; }
  Device& device() const { return device_; }
  const Kernels& kernels() const { return kernels_; }
  Store& store() { return executor_.store(); }
  Optimizer& optimizer() { return executor_.optimizer(); }

  /// Up to the recipe's batch size of sequences; with privacy any number, each a record, and the result then has no
  /// loss and no norm. `step` counts from 0.
  void train(std::span<const Sequence> sequences, int64_t step, double lr);
  /// With `hooks`, any number of sequences share one micro-batch of the first data-parallel rank, and must fit its
  /// tokens. The hooks are called only on the ranks that run it.
  void evaluate(std::span<const Sequence> sequences, ForwardHooks* hooks = nullptr);
  /// DPO needs the scores of every pair here before it trains on it or evaluates it.
  ReferenceScores& reference() { return reference_; }
  /// Whether the loss has a reference, and that has not scored all of the sequences' pairs.
  bool lacks_reference(std::span<const Sequence> sequences) const;
  /// If so, takes the present weights for the reference and scores them, on all `ranks` of the job. Waits.
  void score_reference(std::span<const Sequence> sequences, const Ranks& ranks);
  /// The part of the arena that evaluation leaves alone. It is the caller's until the next `train`. Drains.
  std::span<std::byte> spare_memory();

  /// Makes the updates that offloading has put off until the next step, and waits for all streams. Call it before
  /// reading the store.
  void drain();

  int64_t finished() const { return finished_; }
  int64_t unfinished() const { return queued_ - finished_; }
  /// Waits for the oldest unfinished step.
  StepResult finish();

 private:
  /// Pinned memory for a step's scalars on their way out.
  struct Slot {
    Buffer state, load;
    StepResult result;
    Event done;
  };

  /// Pinned memory for a program's batches on their way in.
  struct Words {
    Buffer memory;
    Event read;
  };

  /// A micro-batch's preference pairs, as the host has them.
  struct QueuedPairs {
    std::vector<PairScores::Key> keys;
    Tensor scores;
  };

  StepResult count(std::span<const Sequence> sequences) const;
  /// Queues one program, on `part` of the step's sequences.
  void queue(Work work, std::span<const Sequence> sequences, Range part, ForwardHooks* hooks = nullptr);
  /// Evaluates up to a batch, and waits. Each pair is in the result of some rank.
  std::vector<PairScores> score(std::span<const Sequence> sequences);
  void note_pairs(std::span<const Sequence> sequences, const Batch& batch, BatchMemory memory);
  /// Of any rank, in micro-batch `index` of `count`.
  int64_t most_own_tokens(std::span<const Sequence> sequences, int64_t count, int64_t index,
                          const ForwardHooks* hooks) const;
  void end_step(const StepResult& counted);

  RankPlan rank_plan_;
  Device& device_;
  Mesh mesh_;
  Kernels kernels_;
  Footprint footprint_;
  Executor executor_;
  Buffer device_words_;
  std::array<Slot, 2> slots_;
  std::array<Words, 2> words_;  ///< the older first
  std::optional<Work::Late> late_;
  ReferenceScores reference_;
  std::optional<std::vector<QueuedPairs>> scoring_;  ///< within `score`
  int64_t queued_ = 0;
  int64_t finished_ = 0;
};

}  // namespace trainer
