#pragma once

#include <deque>
#include <map>

#include "engine/expert_load.h"
#include "engine/gradient_rule.h"
#include "state/optimizer.h"

namespace trainer {

/// What differs from one run of a program to the next.
struct Work {
  ScheduleOptions::Goal goal = ScheduleOptions::Goal::train;
  std::span<const Batch> batches;
  int64_t step = 0;
  int64_t targets = 1;  ///< over all ranks
  double lr = 0;

  /// The step whose late updates are still to be made.
  struct Late {
    int64_t step;
    double lr;
  };
  std::optional<Late> late;

  int64_t tokens = 0;  ///< over all ranks
  /// An evaluation that stands for the training step's forward pass, up to the head; see ExpertLoad.
  bool only_counts = false;
};

/// Holds a rank's state and queues its programs on its device. On a dry device the same code yields the memory plan.
class Executor {
 public:
  /// The arguments outlive it.
  Executor(const RankPlan& rank_plan, Device& device, const Mesh& mesh, const Kernels& kernels,
           const SecretKey& secret = {});

  Arena& arena() { return arena_; }
  Store& store() { return store_; }
  Optimizer& optimizer() { return optimizer_; }
  const ExpertLoad& expert_load() const { return expert_load_; }

  int64_t offloaded_bytes() const { return store_.sizes().offloaded + inputs_.bytes(); }

  void run(const Work& work);

 private:
  /// A tensor between two layers.
  struct Carried {
    Lease lease;
    Tensor tensor;
    Event arrival;  ///< or departure, on another stream
  };

  /// What belongs to one layer and one micro-batch.
  struct Frame {
    Carried input, input_gradient;
    Lease saved, scratch;
    std::optional<GradientSink> sink;
  };

  void execute(const Instruction& instruction);
  void forward(int layer, int micro_batch);
  void backward(int layer, int micro_batch);
  void weight_gradient(int layer, int micro_batch);
  void update(int unit);
  void stow_input(int layer, int micro_batch);
  void restore_input(int layer, int micro_batch);
  Tensor offloaded_input(int layer, int micro_batch);
  void send(Carried& carried, int direction);
  void receive(Carried& carried, int layer, int micro_batch, int direction);

  Frame& frame(int layer, int micro_batch) { return frames_[{layer, micro_batch}]; }
  Pass begin_pass(int layer, int micro_batch, bool is_backward = false);
  void drop_operands(int layer, int micro_batch);
  void open_gradients(int layer);
  Tensor make(Carried& carried, int layer, int micro_batch);
  Tensor await(Carried& carried);
  bool has_backward(int layer) const;

  const RankPlan& rank_plan_;
  Device& device_;
  const Mesh& mesh_;
  Kernels kernels_;
  Arena arena_;
  std::unique_ptr<GradientRule> rule_;
  Optimizer optimizer_;
  Store store_;
  OffloadBuffer inputs_;
  ExpertLoad expert_load_;
  Buffer rotary_memory_;
  StepContext step_;
  Work work_;
  std::map<std::pair<int, int>, Frame> frames_;
  std::deque<Carried> sending_;
  std::optional<Fp8Weights> fp8_;  ///< during a step
};

}  // namespace trainer
