#pragma once

#include "model/linear.h"

/// The adapters' part of a projection's passes. `thin` is the bottleneck or its gradient, [rows, linear.ranks()].
namespace trainer::lora {

/// Some rows of a projection's input.
struct Input {
  const Linear& linear;
  const Pass& pass;
  Tensor x;
  Tensor serials;
};

void fill_bottleneck(const Input& input, const Tensor& thin);
void add_to_output(const Input& input, const Tensor& thin, const Tensor& y);

/// Hands the adapters' gradients to the sink, and returns that of the bottleneck before its scale.
Tensor backward_to_bottleneck(const Input& input, const Tensor& thin, const Tensor& d_y);
void add_to_input_gradient(const Input& input, const Tensor& d_thin, const Tensor& d_x);

/// Whether `widen_with_adapters` can and should take the place of the GEMM to the wide side, and of the adapters' sum.
bool joins_gemm(const Linear& linear, const Pass& pass, int64_t rows);
/// wide (+)= [narrow, thin] [W, the adapters' wide matrices]'
void widen_with_adapters(const Linear& linear, const Pass& pass, const LinearInput& narrow, const Tensor& thin,
                         const Tensor& wide, bool accumulate);

}  // namespace trainer::lora
