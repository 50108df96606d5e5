#pragma once

#include "model/layer.h"

namespace trainer {

/// Rows that are sorted by expert; see GroupedGemm.
struct SortedRows {
  Tensor starts, workspace;
  op::UsedRows used;
};

/// One projection of every expert that this rank holds. The weight is [experts * outputs, inputs]. Each expert may have
/// an adapter: A is [experts * rank, inputs], and B [experts * outputs, rank].
struct StackedLinear {
  int weight = -1;
  int a = -1;
  int b = -1;
  float scale = 1;

  /// Whether `backward` reads its input.
  bool reads_input(const GradientSink& sink) const { return sink.wants(weight) || sink.wants(a) || sink.wants(b); }

  void forward(const Pass& pass, const SortedRows& rows, const Tensor& x, const Tensor& y) const;
  /// Adds to the parameters' gradients at once, since the next round reuses the operands' memory. `d_x` may be absent,
  /// or be `x`.
  void backward(const Pass& pass, const SortedRows& rows, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const;
};

}  // namespace trainer
