#include "model/linear.h"

#include <algorithm>
#include <utility>

#include "model/fp8_weights.h"
#include "model/lora.h"

namespace trainer {
namespace {

void widen(const Linear& linear, const Pass& pass, const Tensor& narrow, const Tensor& wide, bool accumulate) {
  for (const Linear::Run& run : linear.runs(pass.views)) {
    pass.kernels.multiply({wide.col_range(run.span), {narrow}, transposed(run.weights), accumulate});
  }
}

void narrow(const Linear& linear, const Pass& pass, const Tensor& wide, const Tensor& narrow, bool accumulate) {
  for (const Linear::Run& run : linear.runs(pass.views)) {
    pass.kernels.multiply({narrow, {wide.col_range(run.span)}, {run.weights}, std::exchange(accumulate, true)});
  }
}

/// `gemm.out` = the operand's rows * `gemm.right`, unless that result is absent. With the last piece it also
/// fills `transposed`, if that is present, with all the rows; in the same cast, if it can. A piece has the scale of all
/// the pieces so far.
void multiply_in_fp8(const Pass& pass, const LinearInput& operand, op::Fp8Scale* scale, Gemm gemm,
                     const Tensor& transposed) {
  if (operand.rows.empty()) return;
  const Tensor values = operand.values();
  const bool is_whole = values.rows == operand.all.rows;
  if (!operand.has_amax) pass.kernels.run(op::Amax{{}, values, &scale->largest});
  const int64_t mark = pass.scratch.mark();
  const Tensor codes = gemm.out ? pass.scratch.take(DType::e4m3, values.rows, values.cols) : Tensor{};
  if (codes || (transposed && is_whole))
    pass.kernels.run(op::CastFp8{values, scale, codes, is_whole ? transposed : Tensor{}});
  gemm.left = {codes, false, &scale->unit};
  if (codes) pass.kernels.multiply(gemm);
  pass.scratch.rewind(mark);
  if (transposed && !is_whole && operand.rows.end == operand.all.rows)
    pass.kernels.run(op::CastFp8{operand.all, scale, {}, transposed});
}

Tensor take_transposed(Lease& from, int64_t rows, int64_t cols) {
  return from.take(DType::e4m3, cols, round_up(rows, op::fp8_alignment));
}

/// The weights' gradients are one GEMM over all rows, which goes to the sink with the last piece.
void backward_in_fp8(const Linear& linear, const Pass& pass, const LinearInput& x, const LinearInput& d_y,
                     const Tensor& d_x) {
  const bool flushes = !d_y.rows.empty() && d_y.rows.end == d_y.all.rows && linear.trains_weights(pass.sink);
  const GemmOperand gradient{flushes ? take_transposed(pass.scratch, d_y.all.rows, d_y.all.cols) : Tensor{}, false,
                             &x.kept.scales[1].unit};
  multiply_in_fp8(pass, d_y, &x.kept.scales[1], {.out = d_x, .right = pass.step.fp8->of(linear).backward},
                  gradient.matrix);
  if (!flushes) return;

  GemmOperand input{x.kept.codes, false, &x.kept.scales->unit};
  if (!input.matrix) {
    input.matrix = take_transposed(pass.scratch, x.all.rows, x.all.cols);
    pass.kernels.run(op::CastFp8{x.all, x.kept.scales, {}, input.matrix});
  }
  const auto [wide, narrow] =
      linear.way == Linear::Way::widens ? std::pair(gradient, input) : std::pair(input, gradient);
  for (const auto& [weight, span] : linear.segments) {
    pass.sink.add(weight, Gemm{.left = {wide.matrix.row_range(span), false, wide.unit},
                               .right = {narrow.matrix, true, narrow.unit}});
  }
}

}  // namespace

std::vector<Linear::Run> Linear::runs(const ParamViews& views) const {
  std::vector<Run> found;
  for (const auto& [param, span] : segments) {
    const Tensor& weights = views.weights[param];
    if (!found.empty() && found.back().weights.address(found.back().weights.rows) == weights.data) {
      found.back().weights.rows += weights.rows;
      found.back().span.end = span.end;
    } else {
      found.push_back({weights, span});
    }
  }
  return found;
}

bool Linear::trains_weights(const GradientSink& sink) const {
  return std::ranges::any_of(segments, [&](const Segment& s) { return sink.wants(s.weight); });
}

int64_t Linear::wanted_padding(int64_t hidden) const {
  // Beyond this, the GEMM's added arithmetic comes near to what the spared pass costs.
  constexpr int64_t most_ranks = 256;
  // Where it narrows, the wide side is the input's gradient. The output's has no padding, so it is copied; and a
  // dropout mask would lie between the adapters' term and the sum.
  const bool gains =
      way == Way::widens ||
      (width() > hidden && std::ranges::all_of(adapters, [](const Adapter& a) { return a.dropout == 0; }));
  return gains && ranks() > 0 && ranks() <= most_ranks ? round_up(hidden + ranks(), 64) - hidden : 0;
}

int64_t Linear::padding(const Pass& pass) const {
  const Tensor weights = pass.weight(segments.front().weight);
  return weights.stride - weights.cols;
}

KeptInput Linear::take_kept(const Pass& pass, Lease& from, int64_t rows) const {
  return {.bottleneck = adapters.empty() ? Tensor{} : from.take(pass.step.type, rows, ranks())};
}

KeptInput Linear::save(const Pass& pass, bool input_is_spare, bool begins) const {
  KeptInput kept = take_kept(pass, pass.saved, pass.batch.tokens);
  if (pass.step.fp8 == nullptr) return kept;
  const Tensor scales = pass.saved.take(DType::uint8, 2, sizeof(op::Fp8Scale));
  if (begins) pass.kernels.zero(scales);
  kept.scales = reinterpret_cast<op::Fp8Scale*>(scales.data);
  // The weights' gradients want only codes, which take half the memory, and come from the forward pass's cast.
  if (input_is_spare && pass.keep == Keep::all && adapters.empty() && trains_weights(pass.sink)) {
    const int64_t cols = way == Way::widens ? pass.weight(segments[0].weight).cols : width();
    kept.codes = take_transposed(pass.saved, pass.batch.tokens, cols);
  }
  return kept;
}

void Linear::forward(const Pass& pass, const LinearInput& input, const Tensor& serials, const Tensor& y,
                     bool accumulate) const {
  const Tensor x = input.values();
  const lora::Input adapted{*this, pass, x, serials};
  const Tensor bottleneck = input.kept.bottleneck.row_range(input.rows);
  lora::fill_bottleneck(adapted, bottleneck);
  if (input.kept.scales != nullptr) {
    const GemmOperand& weights = pass.step.fp8->of(*this).forward;
    multiply_in_fp8(pass, input, input.kept.scales,
                    {.out = y, .right = weights, .accumulate = accumulate, .fast_accumulation = true},
                    input.kept.codes);
  } else if (y && way == Way::widens && lora::joins_gemm(*this, pass, x.rows)) {
    return lora::widen_with_adapters(*this, pass, input, bottleneck, y, accumulate);
  } else if (y) {
    (way == Way::widens ? widen : narrow)(*this, pass, x, y, accumulate);
  }
  if (y) lora::add_to_output(adapted, bottleneck, y);
}

void Linear::backward(const Pass& pass, const LinearInput& input, const Tensor& serials, const LinearInput& d_output,
                      const Tensor& d_x) const {
  using Outer = GradientSink::Outer;
  const bool widens = way == Way::widens;
  const Tensor x = input.values();
  const Tensor d_y = d_output.values();
  const lora::Input adapted{*this, pass, x, serials};
  const Tensor d_bottleneck =
      adapters.empty() ? Tensor{}
                       : lora::backward_to_bottleneck(adapted, input.kept.bottleneck.row_range(input.rows), d_y);
  if (input.kept.scales != nullptr) {
    backward_in_fp8(*this, pass, input, d_output, d_x);
  } else {
    for (const auto& [weight, span] : segments) {
      pass.sink.add(weight, widens ? Outer{d_y.col_range(span), x} : Outer{x.col_range(span), d_y});
    }
    if (d_x && !widens && lora::joins_gemm(*this, pass, d_y.rows))
      return lora::widen_with_adapters(*this, pass, d_output, d_bottleneck, d_x, false);
    if (d_x) (widens ? narrow : widen)(*this, pass, d_y, d_x, false);
  }
  if (d_x) lora::add_to_input_gradient(adapted, d_bottleneck, d_x);
}

}  // namespace trainer
