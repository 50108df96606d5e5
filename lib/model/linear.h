#pragma once

#include "model/layer.h"

namespace trainer {

/// What a projection's forward pass keeps for its backward pass. Each may be absent.
struct KeptInput {
  Tensor bottleneck;  ///< [rows, the adapters' ranks]: scale * dropout(input) * A', side by side
  Tensor codes;       ///< the input in e4m3, transposed, which the weights' gradient then takes in its place
  op::Fp8Scale* scales = nullptr;  ///< of the input and of the output's gradient; they make the GEMMs fp8 ones

  /// For the kernels that write those two to raise, unless null.
  float* input_amax() const { return scales != nullptr ? &scales[0].largest : nullptr; }
  float* gradient_amax() const { return scales != nullptr ? &scales[1].largest : nullptr; }
};

/// Rows of a matrix that a projection multiplies. Where it goes piece by piece, the pieces come in order.
struct LinearInput {
  Tensor all;
  Range rows{0, all.rows};
  KeptInput kept;            ///< of all the rows; not for a gradient
  bool has_amax = true;      ///< whether the kernels that wrote the rows have raised it
  bool has_padding = false;  ///< the projection may use `Linear::padding` columns after the last

  Tensor values() const { return all.row_range(rows); }
};

/// A projection between the hidden width and a wide side made of segments, such as Q, K, V and the MLP. Each segment's
/// weight is [its width, hidden]; those that lie next to each other in memory are multiplied as one. Biases are left to
/// the kernel that reads the result. Adapters multiply in the step's type, even beside fp8.
///
/// Frozen weights may rest with padding after each row. The adapters' wide matrices are then copied there, and join the
/// GEMM that writes the wide side as more inner columns: [x, x A'] [W, B]'. That spares a pass over its result.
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
    Range ranks;            ///< its columns of the bottleneck
  };

  /// Segments whose weights are neighbours in memory.
  struct Run {
    Tensor weights;
    Range span;
  };

  Way way = Way::widens;
  std::vector<Segment> segments;
  std::vector<Adapter> adapters;

  int64_t width() const { return segments.empty() ? 0 : segments.back().span.end; }
  int64_t ranks() const { return adapters.empty() ? 0 : adapters.back().ranks.end; }
  /// What frozen weights should have; none where joining the GEMM would gain nothing.
  int64_t wanted_padding(int64_t hidden) const;
  int64_t padding(const Pass& pass) const;
  std::vector<Run> runs(const ParamViews& views) const;
  bool trains_weights(const GradientSink& sink) const;

  /// Takes room for what is kept of `rows` rows, for GEMMs in the step's type.
  KeptInput take_kept(const Pass& pass, Lease& from, int64_t rows) const;
  /// The same for a block's projection, which multiplies in fp8 where the step does. If the caller can do without the
  /// input, codes may be kept in its place. A forward pass `begins` what is kept.
  KeptInput save(const Pass& pass, bool input_is_spare, bool begins) const;
  /// Whether `backward` reads its input. If not, the caller need not keep it.
  bool reads_input(const GradientSink& sink, const KeptInput& kept) const {
    return !adapters.empty() || (trains_weights(sink) && !kept.codes);
  }

  /// `serials` numbers the rows, for the adapters' dropout. With `y` absent it only fills `input.kept`.
  void forward(const Pass& pass, const LinearInput& input, const Tensor& serials, const Tensor& y,
               bool accumulate = false) const;
  /// Computes `d_x` unless it is absent, and hands the weights' gradients to the sink.
  void backward(const Pass& pass, const LinearInput& input, const Tensor& serials, const LinearInput& d_output,
                const Tensor& d_x) const;
};

}  // namespace trainer
