#pragma once

#include <optional>

#include "comm/group.h"
#include "device/arena.h"
#include "model/batch.h"
#include "model/sink.h"

namespace trainer {

/// What every layer of a step may read.
struct StepContext {
  DType type = DType::fp32;        ///< of weights and activations
  Tensor rotary_table;             ///< see op::Rotate
  op::StepState* state = nullptr;  ///< on the device
  std::optional<Random> dropout;   ///< absent in evaluation
  float target_weight = 1;         ///< one over the step's number of targets
  int64_t logit_bytes = 0;         ///< the most that a chunk of logits takes
};

/// What a layer's forward pass keeps for its backward pass.
enum class Keep {
  all,
  products,  ///< activation functions are computed again
};

/// One layer's run on one micro-batch. Layers own no memory. All their work goes to the compute stream.
struct Pass {
  const StepContext& step;
  const Batch& batch;
  const Kernels& kernels;
  Group& tensor_group;
  Stream& exchange;  ///< on which that group works
  ParamViews& views;
  GradientSink& sink;
  Keep keep;
  Lease& saved;      ///< the same from forward to backward, and rewound before each
  Lease& scratch;    ///< lives until the sink has settled
  Event& d_x_ready;  ///< set by a backward pass whose last sum is still on its way

  /// Absent for -1.
  Tensor weight(int param) const { return param < 0 ? Tensor{} : views.weights[param]; }
  /// Scratch with a row for each of the batch's tokens.
  Tensor temporary(int64_t cols) const { return scratch.take(step.type, batch.tokens, cols); }

  // Between layers each tensor rank holds an equal share of the tokens; within a layer, all of them.
  bool splits_tokens() const { return tensor_group.size() > 1; }
  Range own_tokens() const { return even_part(batch.tokens, tensor_group.size(), tensor_group.rank()); }
  /// Starts a collective of the tensor group after the work queued so far. `await` its event before using the result.
  Event start(const std::function<void(Stream&)>& collective) const;
  void await(const Event& event) const { kernels.stream().wait(event); }

  std::pair<Tensor, Event> start_gather(const Tensor& own) const;
  Tensor all_tokens(const Tensor& own) const;
  /// Where to put this rank's term, for all tokens, of a sum whose own tokens belong in `own`.
  Tensor term_for(const Tensor& own) const { return own && splits_tokens() ? temporary(own.cols) : own; }
  Event start_sum(const Tensor& own, const Tensor& term) const;

  /// The mask of `site`, a number that is the same on every layout, for a range of the tokens.
  op::Dropout dropout(float rate, uint64_t site, Range tokens) const;
};

/// A step of the model with its backward pass. `x` and `y` are [own tokens, hidden], or two such planes stacked.
class Layer {
 public:
  virtual ~Layer() = default;

  /// With `y` absent it only fills `pass.saved`: that is recomputation.
  virtual void forward(const Pass& pass, const Tensor& x, const Tensor& y) const = 0;
  /// Hands parameter gradients to the sink. `d_x` is absent where nothing before this layer is trained.
  virtual void backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const = 0;

  std::string name;
  std::vector<int> parameters;
  int64_t block = 0;           ///< -1 for the embedding; the number of blocks for the head
  int output_planes = 1;       ///< 0 for the head
  double flops_per_token = 0;  ///< of the forward pass, over all tensor ranks
};

}  // namespace trainer
