#include "model/fp8_weights.h"

#include <numeric>
#include <utility>

#include "base/error.h"

namespace trainer {

void check_fp8_widths(const Architecture& model, int tensor_degree) {
  const int64_t keys = model.kv_heads * model.head_size;
  for (const auto& [what, width] :
       {std::pair{"hidden size", model.hidden}, {"keys' width", keys}, {"MLP's width", model.mlp}}) {
    if (width % op::fp8_alignment == 0) continue;
    throw SettingError("train.precision", "is fp8, which needs widths in multiples of {}, but the {} is {}; use bf16",
                       op::fp8_alignment, what, width);
  }
  const int64_t most = std::gcd(model.heads, std::gcd(keys, model.mlp) / op::fp8_alignment);
  if (most % tensor_degree == 0) return;
  throw SettingError("parallel.tensor",
                     "is {}, which cuts keys of width {} or an MLP of {} into parts that are no multiples of {}, as "
                     "fp8 needs; use a degree that divides {}, or train.precision: bf16",
                     tensor_degree, keys, model.mlp, op::fp8_alignment, most);
}

void Fp8Weights::prepare(const Layer& layer, const ParamViews& views, Passes passes) {
  if (lifetime_ == Lifetime::step) {
    passes = {true, true};
  } else if (const Layer* earlier = std::exchange(latest_, &layer); earlier != nullptr && earlier != &layer) {
    matrices_.clear();
    for (const Linear* linear : earlier->projections()) copies_[linear] = {copies_[linear].scale};
  }
  for (const Linear* linear : layer.projections()) {
    Copies& copies = copies_[linear];
    if (copies.scale == nullptr) copies.scale = find_scale(*linear, views);
    cast(*linear, views, {passes.forward && !copies.forward.matrix, passes.backward && !copies.backward.matrix});
  }
}

op::Fp8Scale* Fp8Weights::find_scale(const Linear& linear, const ParamViews& views) {
  if (!scales_) scales_ = arena_.open(Use::buffers);
  const Tensor memory = scales_.take(DType::uint8, 1, sizeof(op::Fp8Scale));
  auto* scale = reinterpret_cast<op::Fp8Scale*>(memory.data);
  kernels_.zero(memory);
  for (const Linear::Run& run : linear.runs(views)) kernels_.run(op::Amax{{}, run.weights, &scale->largest});
  return scale;
}

void Fp8Weights::cast(const Linear& linear, const ParamViews& views, Passes passes) {
  if (!passes.forward && !passes.backward) return;
  Copies& copies = copies_[&linear];
  Lease& lease = matrices_.emplace_back(arena_.open(Use::buffers));
  const auto take = [&](bool wanted, GemmOperand& copy, int64_t rows, int64_t cols) {
    if (wanted) copy = {lease.take(DType::e4m3, rows, cols), true, &copies.scale->unit};
    return wanted ? copy.matrix : Tensor{};
  };
  // A GEMM sums along its operands' rows, which run along the hidden width in the weights as they are held.
  const bool widens = linear.way == Linear::Way::widens;
  const int64_t hidden = views.weights[linear.segments.front().weight].cols;
  const Tensor straight = widens ? take(passes.forward, copies.forward, linear.width(), hidden)
                                 : take(passes.backward, copies.backward, linear.width(), hidden);
  const Tensor transposed = widens ? take(passes.backward, copies.backward, hidden, linear.width())
                                   : take(passes.forward, copies.forward, hidden, linear.width());
  for (const auto& [weights, span] : linear.runs(views)) {
    kernels_.run(op::CastFp8{weights, copies.scale, straight.row_range(span), transposed.col_range(span)});
  }
}

}  // namespace trainer
