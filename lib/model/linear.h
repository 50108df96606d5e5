#pragma once

#include "model/layer.h"

namespace trainer {

/// A projection between the hidden width and a wide side made of segments, such as Q, K, V and the MLP. Each segment's
/// weight is [its width, hidden]; those that lie next to each other in memory are multiplied as one. Biases are left to
/// the kernel that reads the result.
struct Linear {
  enum class Way { widens, narrows };

  struct Segment {
    int weight;
    Range span;  ///< columns of the wide side; for an adapter's B, of the output
  };

  /// output[span of each b] += scale * dropout(input[span]) * A' * B'. Where the projection narrows, A is held as A'.
  struct Adapter {
    int a;
    Range span;
    std::vector<Segment> b;
    float scale;
    float dropout;
    uint64_t dropout_site;
    uint32_t first_column;  ///< of `span`, among all tensor ranks' inputs of the module
  };

  Way way = Way::widens;
  std::vector<Segment> segments;
  std::vector<Adapter> adapters;

  int64_t width() const { return segments.empty() ? 0 : segments.back().span.end; }

  /// Whether `backward` reads `x`. If not, the caller need not keep it.
  bool reads_input(const GradientSink& sink) const;

  /// `serials` numbers the rows, for the adapters' dropout.
  void forward(const Pass& pass, const Tensor& x, const Tensor& serials, const Tensor& y,
               bool accumulate = false) const;
  /// Computes `d_x` unless it is absent, and hands the weights' gradients to the sink.
  void backward(const Pass& pass, const Tensor& x, const Tensor& serials, const Tensor& d_y, const Tensor& d_x) const;
};

}  // namespace trainer
