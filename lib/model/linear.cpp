#include "model/linear.h"

#include <algorithm>
#include <utility>

#include "model/fp8_weights.h"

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

/// out = the operand's rows * `weights`, unless `out` is absent. The same cast fills `transposed`, if that is present.
/// A piece has the scale of all the pieces so far.
void multiply_in_fp8(const Pass& pass, const Operand& operand, const Factor& weights, const Tensor& out,
                     bool accumulate, const Tensor& transposed = {}) {
  const Tensor values = operand.values();
  if (operand.measured == Operand::Measured::not_yet)
    pass.kernels.run(op::Measure{{}, values, &operand.scale->largest});
  const int64_t mark = pass.scratch.mark();
  const Tensor codes = out ? pass.scratch.take(DType::e4m3, values.rows, values.cols) : Tensor{};
  if (codes || transposed) pass.kernels.run(op::CastFp8{values, operand.scale, codes, transposed});
  if (out) pass.kernels.multiply({out, {codes, false, &operand.scale->unit}, weights, accumulate});
  pass.scratch.rewind(mark);
}

/// The weights' gradients are one product over all rows, which goes to the sink with the last piece.
void backward_in_fp8(const Linear& linear, const Pass& pass, const Operand& x, const Operand& d_y, const Tensor& d_x) {
  if (d_y.rows.empty()) return;
  const Factor& weights = pass.step.fp8->of(linear).backward;
  if (d_y.rows.end < d_y.all.rows || !linear.trains_weights(pass.sink))
    return multiply_in_fp8(pass, d_y, weights, d_x, false);

  const auto room_for = [&](const Operand& of) {
    return op::CastFp8{
        of.all, of.scale, {}, pass.scratch.take(DType::e4m3, of.all.cols, round_up(of.all.rows, op::fp8_alignment))};
  };
  const op::CastFp8 input = room_for(x);
  const op::CastFp8 gradient = room_for(d_y);
  const bool is_whole = d_y.rows.begin == 0;
  multiply_in_fp8(pass, d_y, weights, d_x, false, is_whole ? gradient.transposed : Tensor{});
  if (!is_whole) pass.kernels.run(gradient);
  pass.kernels.run(input);

  const auto [wide, narrow] =
      linear.way == Linear::Way::widens ? std::pair(gradient, input) : std::pair(input, gradient);
  for (const auto& [weight, span] : linear.segments) {
    pass.sink.add(weight, Product{.left = {wide.transposed.row_range(span), false, &wide.scale->unit},
                                  .right = {narrow.transposed, true, &narrow.scale->unit}});
  }
}

/// An adapter's first half. It is so cheap that the backward pass computes it again.
struct Bottleneck {
  op::Dropout dropout;
  Factor a;  ///< [input, rank]
  Tensor input, values;

  Bottleneck(const Linear& linear, const Linear::Adapter& adapter, const Pass& pass, const Tensor& x,
             const Tensor& serials)
      : dropout(pass.dropout(adapter.dropout, adapter.dropout_site)),
        a{pass.weight(adapter.a), linear.way == Linear::Way::widens},
        input(x.col_range(adapter.span)),
        values(pass.scratch.take(x.type, x.rows, a.cols())) {
    dropout.tokens = serials;
    dropout.first_column = adapter.first_column;
    if (dropout.rate > 0) {
      const Tensor whole = std::exchange(input, pass.scratch.take(x.type, x.rows, input.cols));
      pass.kernels.run(op::Combine{.out = input, .x = whole, .dropout = dropout});
    }
    pass.kernels.multiply({values, {input}, a});
  }
};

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

void Linear::forward(const Pass& pass, const Operand& input, const Tensor& serials, const Tensor& y,
                     bool accumulate) const {
  const Tensor x = input.values();
  if (input.scale != nullptr) {
    multiply_in_fp8(pass, input, pass.step.fp8->of(*this).forward, y, accumulate);
  } else {
    (way == Way::widens ? widen : narrow)(*this, pass, x, y, accumulate);
  }
  for (const Adapter& adapter : adapters) {
    const int64_t mark = pass.scratch.mark();
    const Bottleneck bottleneck(*this, adapter, pass, x, serials);
    for (const auto& [b, span] : adapter.b) {
      pass.kernels.multiply({y.col_range(span), {bottleneck.values}, transposed(pass.weight(b)), true, adapter.scale});
    }
    pass.scratch.rewind(mark);
  }
}

void Linear::backward(const Pass& pass, const Operand& input, const Tensor& serials, const Operand& d_output,
                      const Tensor& d_x) const {
  using Outer = GradientSink::Outer;
  const bool widens = way == Way::widens;
  const Tensor x = input.values();
  const Tensor d_y = d_output.values();
  if (d_output.scale != nullptr) {
    backward_in_fp8(*this, pass, input, d_output, d_x);
  } else {
    if (d_x) (widens ? narrow : widen)(*this, pass, d_y, d_x, false);
    for (const auto& [weight, span] : segments) {
      pass.sink.add(weight, widens ? Outer{d_y.col_range(span), x} : Outer{x.col_range(span), d_y});
    }
  }

  for (const Adapter& adapter : adapters) {
    const Bottleneck bottleneck(*this, adapter, pass, x, serials);
    const Tensor d_values = pass.scratch.take(x.type, x.rows, bottleneck.values.cols);
    bool accumulate = false;
    for (const auto& [b, span] : adapter.b) {
      pass.kernels.multiply(
          {d_values, {d_y.col_range(span)}, {pass.weight(b)}, std::exchange(accumulate, true), adapter.scale});
      pass.sink.add(b, Outer{d_y.col_range(span), bottleneck.values, adapter.scale});
    }
    pass.sink.add(adapter.a, widens ? Outer{d_values, bottleneck.input} : Outer{bottleneck.input, d_values});
    if (!d_x) continue;

    const Tensor d_input = d_x.col_range(adapter.span);
    const Factor back{bottleneck.a.matrix, !bottleneck.a.transposed};
    if (bottleneck.dropout.rate == 0) {
      pass.kernels.multiply({d_input, {d_values}, back, true});
      continue;
    }
    const int64_t mark = pass.scratch.mark();
    const Tensor d_dropped = pass.scratch.take(x.type, x.rows, d_input.cols);
    pass.kernels.multiply({d_dropped, {d_values}, back});
    pass.kernels.run(op::Combine{.out = d_input, .x = d_dropped, .residual = d_input, .dropout = bottleneck.dropout});
    pass.scratch.rewind(mark);
  }
}

}  // namespace trainer
