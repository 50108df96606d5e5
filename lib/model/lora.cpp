#include "model/lora.h"

#include <utility>

namespace trainer::lora {
namespace {

using Adapter = Linear::Adapter;
using Outer = GradientSink::Outer;

bool widens(const Linear& linear) { return linear.way == Linear::Way::widens; }

/// Adapters whose A multiplies as one: they read the same input with no dropout, and are neighbours in memory.
struct Group {
  GemmOperand a;  ///< [input, ranks]
  Range span, ranks;
  float scale;
  op::Dropout dropout;
  std::vector<const Adapter*> members;
};

std::vector<Group> groups_of(const Input& input) {
  std::vector<Group> groups;
  for (const Adapter& adapter : input.linear.adapters) {
    const Tensor a = input.pass.weight(adapter.a);
    op::Dropout dropout = input.pass.dropout(adapter.dropout, adapter.dropout_site);
    dropout.tokens = input.serials;
    dropout.first_column = adapter.first_column;
    Group* last = groups.empty() ? nullptr : &groups.back();
    if (last != nullptr && widens(input.linear) && dropout.rate == 0 && last->dropout.rate == 0 &&
        last->scale == adapter.scale && last->a.matrix.address(last->a.matrix.rows) == a.data) {
      last->a.matrix.rows += a.rows;
      last->ranks.end = adapter.ranks.end;
    } else {
      groups.push_back({{a, widens(input.linear)}, adapter.span, adapter.ranks, adapter.scale, dropout});
    }
    groups.back().members.push_back(&adapter);
  }
  return groups;
}

/// In scratch, if there is any dropout.
Tensor dropped(const Input& input, const Group& group) {
  const Tensor whole = input.x.col_range(group.span);
  if (group.dropout.rate == 0) return whole;
  const Tensor out = input.pass.scratch.take(whole.type, whole.rows, whole.cols);
  input.pass.kernels.run(op::Combine{.out = out, .x = whole, .dropout = group.dropout});
  return out;
}

Tensor with_columns(Tensor matrix, int64_t cols) {
  matrix.cols = cols;
  return matrix;
}

}  // namespace

void fill_bottleneck(const Input& input, const Tensor& thin) {
  for (const Group& group : groups_of(input)) {
    const int64_t mark = input.pass.scratch.mark();
    input.pass.kernels.multiply({thin.col_range(group.ranks), {dropped(input, group)}, group.a, false, group.scale});
    input.pass.scratch.rewind(mark);
  }
}

void add_to_output(const Input& input, const Tensor& thin, const Tensor& y) {
  for (const Adapter& adapter : input.linear.adapters) {
    for (const auto& [b, span] : adapter.b) {
      input.pass.kernels.multiply(
          {y.col_range(span), {thin.col_range(adapter.ranks)}, transposed(input.pass.weight(b)), true});
    }
  }
}

Tensor backward_to_bottleneck(const Input& input, const Tensor& thin, const Tensor& d_y) {
  const Pass& pass = input.pass;
  const Tensor d_thin = pass.scratch.take(thin.type, thin.rows, thin.cols);
  for (const Adapter& adapter : input.linear.adapters) {
    bool accumulate = false;
    for (const auto& [b, span] : adapter.b) {
      pass.kernels.multiply({d_thin.col_range(adapter.ranks),
                             {d_y.col_range(span)},
                             {pass.weight(b)},
                             std::exchange(accumulate, true),
                             adapter.scale});
      pass.sink.add(b, Outer{d_y.col_range(span), thin.col_range(adapter.ranks)});
    }
  }
  // One after another, so that the sink can join those of a group.
  for (const Group& group : groups_of(input)) {
    const Tensor x = dropped(input, group);
    for (const Adapter* adapter : group.members) {
      const Tensor own = d_thin.col_range(adapter->ranks);
      pass.sink.add(adapter->a, widens(input.linear) ? Outer{own, x} : Outer{x, own});
    }
  }
  return d_thin;
}

void add_to_input_gradient(const Input& input, const Tensor& d_thin, const Tensor& d_x) {
  const Pass& pass = input.pass;
  for (const Group& group : groups_of(input)) {
    const Tensor d_input = d_x.col_range(group.span);
    Gemm gemm{d_input, {d_thin.col_range(group.ranks)}, {group.a.matrix, !group.a.transposed}, true};
    if (group.dropout.rate == 0) {
      pass.kernels.multiply(gemm);
      continue;
    }
    const int64_t mark = pass.scratch.mark();
    gemm.out = pass.scratch.take(d_input.type, d_input.rows, d_input.cols);
    gemm.accumulate = false;
    pass.kernels.multiply(gemm);
    pass.kernels.run(op::Combine{.out = d_input, .x = gemm.out, .residual = d_input, .dropout = group.dropout});
    pass.scratch.rewind(mark);
  }
}

// With few rows, copying the adapters would take longer than the pass that it spares.
bool joins_gemm(const Linear& linear, const Pass& pass, int64_t rows) {
  return linear.padding(pass) > 0 && rows > linear.ranks();
}

void widen_with_adapters(const Linear& linear, const Pass& pass, const LinearInput& narrow, const Tensor& thin,
                         const Tensor& wide, bool accumulate) {
  const Kernels& kernels = pass.kernels;
  const Tensor x = narrow.values();
  // Tensor cores want the inner size in multiples of 16 bytes.
  const Range extra{x.cols, round_up(x.cols + thin.cols, 8)};
  const int64_t mark = pass.scratch.mark();
  const Tensor joined = with_columns(
      narrow.has_padding ? x : pass.scratch.take(x.type, x.rows, x.cols + linear.padding(pass)), extra.end);
  kernels.copy(with_columns(joined, x.cols), x);
  kernels.copy(joined.col_range({x.cols, x.cols + thin.cols}), thin);
  kernels.run(op::Combine{.out = joined.col_range({x.cols + thin.cols, extra.end})});

  for (const Linear::Run& run : linear.runs(pass.views)) {
    const Tensor weights = with_columns(run.weights, extra.end);
    kernels.run(op::Combine{.out = weights.col_range(extra)});
    const auto place = [&](int param, Range span, Range ranks) {
      if (span.overlap(run.span).empty()) return;
      kernels.copy(weights.row_range(span.shifted(-run.span.begin)).col_range(ranks.shifted(x.cols)),
                   pass.weight(param));
    };
    for (const Adapter& adapter : linear.adapters) {
      if (widens(linear)) {
        for (const auto& [b, span] : adapter.b) place(b, span, adapter.ranks);
      } else {
        place(adapter.a, adapter.span, adapter.ranks);
      }
    }
    kernels.multiply({wide.col_range(run.span), {joined}, transposed(weights), accumulate});
  }
  pass.scratch.rewind(mark);
}

}  // namespace trainer::lora
