#pragma once

#include <map>

#include "families/architecture.h"
#include "model/linear.h"

namespace trainer {

/// Refuses a model, or a tensor degree, that gives a projection a width which fp8 GEMMs cannot have.
void check_fp8_widths(const Architecture& model, int tensor_degree);

/// The fp8 copies of the blocks' weights during one step. A projection's segments become one matrix with one scale,
/// which is measured once a step. Everything lies in the arena, and is queued on the compute stream.
class Fp8Weights {
 public:
  enum class Lifetime {
    turn,  ///< a layer's copies last until another layer runs, so the micro-batches of a wave share them
    step,  ///< they are made once a step, and take as much memory as the layers' bf16 weights
  };
  struct Passes {
    bool forward = false;
    bool backward = false;
  };
  /// The right operands of a projection's GEMM and of its input's gradient.
  struct Copies {
    op::Fp8Scale* scale = nullptr;
    GemmOperand forward, backward;
  };

  Fp8Weights(Arena& arena, const Kernels& kernels, Lifetime lifetime)
      : arena_(arena), kernels_(kernels), lifetime_(lifetime) {}

  /// Makes the copies that those passes of the layer need, unless they are there. Its weights are in `views`.
  void prepare(const Layer& layer, const ParamViews& views, Passes passes);
  const Copies& of(const Linear& linear) const { return copies_.at(&linear); }

 private:
  op::Fp8Scale* find_scale(const Linear& linear, const ParamViews& views);
  void cast(const Linear& linear, const ParamViews& views, Passes passes);

  Arena& arena_;
  Kernels kernels_;
  Lifetime lifetime_;
  Lease scales_;
  std::vector<Lease> matrices_;
  const Layer* latest_ = nullptr;
  std::map<const Linear*, Copies> copies_;
};

}  // namespace trainer
