#include "model/linear.h"

#include <algorithm>
#include <utility>

namespace trainer {
namespace {

struct Run {
  Tensor weights;
  Range span;
};

std::vector<Run> runs_of(const Linear& linear, const Pass& pass) {
  std::vector<Run> runs;
  for (const auto& [param, span] : linear.segments) {
    const Tensor weights = pass.weight(param);
    if (!runs.empty() && runs.back().weights.address(runs.back().weights.rows) == weights.data) {
      runs.back().weights.rows += weights.rows;
      runs.back().span.end = span.end;
    } else {
      runs.push_back({weights, span});
    }
  }
  return runs;
}

void widen(const Linear& linear, const Pass& pass, const Tensor& narrow, const Tensor& wide, bool accumulate) {
  for (const Run& run : runs_of(linear, pass)) {
    pass.kernels.multiply({wide.col_range(run.span), {narrow}, transposed(run.weights), accumulate});
  }
}

void narrow(const Linear& linear, const Pass& pass, const Tensor& wide, const Tensor& narrow, bool accumulate) {
  for (const Run& run : runs_of(linear, pass)) {
    pass.kernels.multiply({narrow, {wide.col_range(run.span)}, {run.weights}, std::exchange(accumulate, true)});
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

bool Linear::reads_input(const GradientSink& sink) const {
  return !adapters.empty() || std::ranges::any_of(segments, [&](const Segment& s) { return sink.wants(s.weight); });
}

void Linear::forward(const Pass& pass, const Tensor& x, const Tensor& serials, const Tensor& y, bool accumulate) const {
  (way == Way::widens ? widen : narrow)(*this, pass, x, y, accumulate);
  for (const Adapter& adapter : adapters) {
    const int64_t mark = pass.scratch.mark();
    const Bottleneck bottleneck(*this, adapter, pass, x, serials);
    for (const auto& [b, span] : adapter.b) {
      pass.kernels.multiply({y.col_range(span), {bottleneck.values}, transposed(pass.weight(b)), true, adapter.scale});
    }
    pass.scratch.rewind(mark);
  }
}

void Linear::backward(const Pass& pass, const Tensor& x, const Tensor& serials, const Tensor& d_y,
                      const Tensor& d_x) const {
  using Outer = GradientSink::Outer;
  const bool widens = way == Way::widens;
  if (d_x) (widens ? narrow : widen)(*this, pass, d_y, d_x, false);
  for (const auto& [weight, span] : segments) {
    pass.sink.add(weight, widens ? Outer{d_y.col_range(span), x} : Outer{x.col_range(span), d_y});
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
