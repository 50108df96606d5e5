#pragma once

#include "kernels/cuda/cursors.h"
#include "kernels/formulas/fp8.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

/// The driver of op::CastFp8. A thread holds a square of 8 by 8 values and so transposes in its registers. A warp's
/// squares lie 4 across and 8 down, which makes every access, either way round, cover whole sectors of 32 bytes.
namespace trainer::cuda {

constexpr int tile_edge = 128;
constexpr int tile_threads = tile_edge / lanes * (tile_edge / lanes);

TRAINER_HD void store_fp8(const Tensor& to, int64_t row, int64_t col, Value value) {
  uint64_t word = 0;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  TRAINER_UNROLL
  for (int i = 0; i < lanes; i += 2) {
    const float2 pair{value.lane[i], value.lane[i + 1]};
    word |= uint64_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)} << 8 * i;
  }
#else
  const Bits codes = op::fp8_code(value);
  TRAINER_UNROLL
  for (int i = 0; i < lanes; ++i) word |= uint64_t{codes.lane[i]} << 8 * i;
#endif
  *reinterpret_cast<uint64_t*>(&to.at<uint8_t>(row, col)) = word;
}

template <class Block>
TRAINER_HD void cast_tile(const Block& block, const op::CastFp8& cast, op::Extent extent) {
  const auto tile = static_cast<uint32_t>(block.index());
  const auto across = static_cast<uint32_t>(ceil_div(extent.cols, tile_edge));
  const int thread = block.thread();
  const int64_t row = int64_t{tile / across} * tile_edge + (thread / 128 * 8 + thread / 4 % 8) * lanes;
  const int64_t col = int64_t{tile % across} * tile_edge + (thread / 32 % 4 * 4 + thread % 4) * lanes;
  if (row >= extent.rows || col >= extent.cols) return;

  Narrow square[lanes];
  TRAINER_UNROLL
  for (int r = 0; r < lanes; ++r) {
    square[r] = row + r < cast.x.rows ? *reinterpret_cast<const Narrow*>(&cast.x.at<uint16_t>(row + r, col)) : Narrow{};
  }
  const float unit = op::fp8_unit(cast.scale->largest);
  if (row == 0 && col == 0) cast.scale->unit = unit;
  const float factor = 1 / unit;
  const auto scaled = [&](int r, int c) {
    const uint32_t pair = square[r].pairs[c / 2];
    return same_bits<float>(c % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U) * factor;
  };
  TRAINER_UNROLL
  for (int r = 0; r < lanes; ++r) {
    if (cast.straight && row + r < cast.x.rows)
      store_fp8(cast.straight, row + r, col, by_lane([&](int c) { return scaled(r, c); }));
  }
  if (!cast.transposed) return;
  TRAINER_UNROLL
  for (int c = 0; c < lanes; ++c)
    store_fp8(cast.transposed, col + c, row, by_lane([&](int r) { return scaled(r, c); }));
}

}  // namespace trainer::cuda
