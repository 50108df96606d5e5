#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/softmax.h"
#include "kernels/ops.h"

/// The CPU's kernels. Each uses the calling thread's OpenMP team, or that thread alone inside a parallel region.
namespace trainer::cpu {

/// The fused kernels, compiled for one instruction set.
struct Drivers {
  const char* name;
  void (*run)(const Op& op);
  void (*softmax)(const op::Softmax& op);
  void (*softmax_backward)(const op::SoftmaxBackward& op);
  void (*multiply_tiles)(const Product& product);
  void (*multiply_by_transpose)(const Product& product, int thread, int threads);
};

/// Those that this CPU can run, the fastest first.
std::span<const Drivers> supported_drivers();
inline const Drivers& drivers() { return supported_drivers().front(); }

void multiply(const Product& product);
void attend(const Attention& attention);
void attend_backward(const AttentionBackward& attention);
/// A thread's tiles.
int64_t attention_bytes(const Attention& attention);

/// The GEMM library's product. It takes fp32, and bf16 where `library_multiplies` says so.
void library_multiply(const Product& product);
bool library_multiplies(DType type);

/// Growable fp32 memory for a thread's tiles, which are small beside the planned tensors.
class Tile {
 public:
  Tensor shaped(int64_t rows, int64_t cols);
  /// A dense fp32 copy.
  Tensor copy_of(const Tensor& source);
  /// The transpose of an fp32 tensor.
  Tensor transpose_of(const Tensor& source);
  /// Rows begin on cache lines, and not a power of two apart.
  Tensor staggered(int64_t rows, int64_t cols) { return shaped(rows, round_up(cols, 32) + 16).col_range({0, cols}); }

 private:
  std::vector<float> values_;
};

}  // namespace trainer::cpu
