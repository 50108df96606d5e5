#pragma once

#include <array>
#include <optional>

#include "comm/group.h"
#include "device/arena.h"
#include "model/batch.h"
#include "model/experts/context.h"
#include "model/sink.h"

namespace trainer {

class Fp8Weights;
struct Linear;

/// What every layer of a step may read.
struct StepContext {
  DType type = DType::fp32;         ///< of weights and activations
  Tensor rotary_table;              ///< see op::Rotate
  op::StepState* state = nullptr;   ///< on the device
  std::optional<Random> dropout;    ///< absent in evaluation
  float target_weight = 1;          ///< one over the step's number of targets
  int64_t logit_bytes = 0;          ///< the most that the head's logits and their gradients take
  const Fp8Weights* fp8 = nullptr;  ///< present where the blocks multiply in fp8
  ExpertContext experts;
};

/// What a layer's forward pass keeps for its backward pass.
enum class Keep {
  all,
  gemms,  ///< activation functions are computed again
};

/// One layer's run on one micro-batch. Layers own no memory. All their work goes to the compute stream.
struct Pass {
  const StepContext& step;
  const Batch& batch;
  const Kernels& kernels;
  Group& tensor_group;
  Group& context_group;
  Stream& exchange;  ///< on which those groups work
  ParamViews& views;
  GradientSink& sink;
  Keep keep;
  Lease& saved;    ///< the same from forward to backward, and rewound before each
  Lease& scratch;  ///< lives until the sink has been flushed

  Pass with(const Batch& other_batch, GradientSink& other_sink) const {
    return {step, other_batch, kernels, tensor_group, context_group, exchange, views, other_sink, keep, saved, scratch};
  }

  /// Absent for -1.
  Tensor weight(int param) const { return param < 0 ? Tensor{} : views.weights[param]; }
  /// Scratch with a row for each of the batch's tokens.
  Tensor temporary(int64_t cols) const { return scratch.take(step.type, batch.tokens, cols); }

  // Between layers each tensor rank holds its own share of the tokens, and within a layer's GEMMs all of them.
  bool splits_tokens() const { return tensor_group.size() > 1; }
  int64_t own_tokens() const { return batch.own_serials.cols; }
  /// A place for all tokens' rows of `own`, or for the own rows of `all`: the same tensor, where tokens are not split.
  Tensor room_for_all(const Tensor& own) const { return own && splits_tokens() ? temporary(own.cols) : own; }
  Tensor room_for_own(const Tensor& all) const {
    return all && splits_tokens() ? scratch.take(all.type, own_tokens(), all.cols) : all;
  }

  /// Starts a collective of the tensor group after the work queued so far. `await` its event before using the result.
  Event start(const std::function<void(Stream&)>& collective) const;
  void await(const Event& event) const { kernels.stream().wait(event); }

  /// Work on one piece of all the rows; see TokenShare. The sink knows the rows meanwhile.
  using PieceWork = std::function<void(Range rows)>;
  using Arrivals = std::vector<Event>;
  Arrivals start_gather(const Tensor& all, const Tensor& own) const;
  /// Works on each piece as soon as it has arrived.
  void on_arrival(const Arrivals& arrivals, const PieceWork& work) const;
  Tensor all_tokens(const Tensor& own) const;
  /// `work` writes this rank's `term` of a sum. Each piece is summed into `own`, if present, while the next is written.
  void sum_terms(const Tensor& own, const Tensor& term, const PieceWork& work) const;

  // A vector's gradient is a sum over the tokens. To keep a whole GPU busy it is taken in two stages: runs of rows are
  // summed into scratch now, and the sink sums those. That is not done for a sink that keeps records apart.
  /// Room for a kernel to take the first stage of these parameters' sums as it goes, with about `columns` of them in
  /// progress at once. Each is absent if it is not wanted.
  op::ColumnSums room_for_sums(std::array<int, 2> params, op::Extent extent, int64_t columns) const;
  /// Takes the first stage in a kernel of its own, if that is worth it. Returns what is left to do.
  op::SumColumns first_stage(const op::SumColumns& sum) const;
  /// Hands the sink the gradients of biases that were added to these columns of the result.
  void add_bias_gradients(const Tensor& d_out, std::initializer_list<std::pair<int, Range>> biases) const;

  /// The mask of `site`, a number that is the same on every layout, for this rank's own tokens.
  op::Dropout dropout(float rate, uint64_t site) const;
};

/// A step of the model with its backward pass. `x` and `y` are [own tokens, hidden], or two such planes stacked.
class Layer {
 public:
  virtual ~Layer() = default;

  /// With `y` absent it only fills `pass.saved`: that is recomputation.
  virtual void forward(const Pass& pass, const Tensor& x, const Tensor& y) const = 0;
  /// Hands parameter gradients to the sink. `d_x` is absent where nothing before this layer is trained.
  virtual void backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const = 0;
  /// A block's, which multiply in fp8 where the step does.
  virtual std::vector<const Linear*> projections() const { return {}; }

  std::string name;
  std::vector<int> parameters;
  int64_t block = 0;             ///< -1 for the embedding; the number of blocks for the head
  int output_planes = 1;         ///< 0 for the head
  bool flushes_at_once = false;  ///< its backward pass adds to the gradients itself
  double flops_per_token = 0;    ///< of the forward pass, over all tensor ranks
};

}  // namespace trainer
