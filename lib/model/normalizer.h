#pragma once

#include "model/layer.h"

namespace trainer {

/// A norm's parameters and passes. Given no statistics, they apply only the parameters, or copy if there are none.
struct Normalizer {
  int weight = -1;
  int bias = -1;
  int64_t width = 0;  ///< an input that is wider has several heads
  float eps = 0;
  bool centred = false;
  float weight_offset = 0;

  explicit operator bool() const { return weight >= 0; }
  bool is_trained(const GradientSink& sink) const { return sink.wants(weight) || sink.wants(bias); }

  Normalizer without_parameters() const { return {-1, -1, width, eps, centred}; }

  Tensor take_statistics(Lease& from, int64_t tokens, int64_t cols) const {
    return from.take(DType::fp32, tokens * (cols / width), 2);
  }

  op::NormInput input(const Tensor& x, const Tensor& statistics) const {
    return {x, statistics, static_cast<int>(x.cols / width), width, centred};
  }

  /// The kernel, for the caller to run.
  op::Normalize forward(const Pass& pass, const Tensor& x, const Tensor& statistics, const Tensor& out) const {
    return {.in = input(x, statistics),
            .weight = pass.weight(weight),
            .bias = pass.weight(bias),
            .out = out,
            .eps = eps,
            .weight_offset = weight_offset};
  }

  /// d_x = d_residual + the input's gradient. Either may be absent. For `row_means` see op::NormalizeBackward.
  void backward(const Pass& pass, const Tensor& x, const Tensor& statistics, const Tensor& d_out,
                const Tensor& d_residual, const Tensor& d_x, const float* row_means = nullptr) const {
    const op::NormInput in = input(x, statistics);
    // 512 threads on each of 128 multiprocessors, with 16 columns each.
    const op::ColumnSums sums = d_x ? pass.room_for_sums({weight, bias}, in.extent(), 1 << 20) : op::ColumnSums{};
    const auto add = [&](int param, const Tensor& begun, const op::NormInput& norm) {
      if (!pass.sink.wants(param)) return;
      pass.sink.add(param, begun ? op::SumColumns{.d_out = begun} : pass.first_stage({.d_out = d_out, .norm = norm}));
    };
    add(weight, sums.of[0], in);
    add(bias, sums.of[1], {.heads = in.heads, .width = width});
    if (d_x)
      pass.kernels.run(
          op::NormalizeBackward{{}, in, pass.weight(weight), d_out, d_residual, d_x, sums, weight_offset, row_means});
  }
};

}  // namespace trainer
