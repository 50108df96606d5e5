#include "kernels/cpu/backend.h"

namespace trainer::cpu {

namespace avx512 {
extern const Drivers table;
}
namespace avx2 {
extern const Drivers table;
}
namespace baseline {
extern const Drivers table;
}

std::span<const Drivers> supported_drivers() {
  static const std::vector<Drivers> supported = [] {
    std::vector<Drivers> found;
    if (__builtin_cpu_supports("x86-64-v4")) found.push_back(avx512::table);
    if (__builtin_cpu_supports("x86-64-v3")) found.push_back(avx2::table);
    found.push_back(baseline::table);
    return found;
  }();
  return supported;
}

Tensor Tile::shaped(int64_t rows, int64_t cols) {
  constexpr int64_t cache_line = 64;
  values_.resize(std::max<size_t>(values_.size(), rows * cols + cache_line));
  const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(values_.data()) % cache_line);
  return Tensor::dense(values_.data() + (cache_line - misalignment) / size_of(DType::fp32), DType::fp32, rows, cols);
}

Tensor Tile::copy_of(const Tensor& source) {
  const Tensor copy = shaped(source.rows, source.cols);
  drivers().pack(copy, {source});
  return copy;
}

Tensor Tile::transpose_of(const Tensor& source) {
  const Tensor out = staggered(round_up(source.cols, 16), source.rows).row_range({0, source.cols});
  drivers().pack(out, transposed(source));
  return out;
}

}  // namespace trainer::cpu
