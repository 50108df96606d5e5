#pragma once

#include "kernels/cpu/vectors.h"
#include "kernels/ops.h"

/// The products of attention, on one thread. Their operands lie in the cache already, and are so narrow that a GEMM
/// library spends a third of its time rearranging them.
namespace trainer::cpu::TRAINER_ISA {

/// A block of sums that stays in registers.
constexpr int block_rows = 6;
constexpr int block_vectors = lanes == 16 ? 4 : 2;

template <Fill fill>
TRAINER_HD void multiply_block(const Product& p, int64_t row, int64_t col, Range inner) {
  const Tensor& left = p.left.matrix;
  const int64_t step = p.left.transposed ? left.stride : 1;
  const int64_t rows = std::min<int64_t>(block_rows, p.out.rows - row);
  const auto cursor = [&](int v) {
    return Cursor<fill>{col + v * lanes, std::clamp<int64_t>(p.out.cols - col - v * lanes, 0, lanes)};
  };
  const float* starts[block_rows];
  hn::Vec<Floats> sums[block_rows][block_vectors];
#pragma GCC unroll 6
  for (int r = 0; r < block_rows; ++r) {
    const int64_t own = row + std::min<int64_t>(r, rows - 1);
    starts[r] = p.left.transposed ? &left.at<float>(0, own) : &left.at<float>(own, 0);
#pragma GCC unroll 4
    for (int v = 0; v < block_vectors; ++v) sums[r][v] = hn::Zero(Floats{});
  }
  for (int64_t k = inner.begin; k < inner.end; ++k) {
    const op::Line line{reinterpret_cast<std::byte*>(&p.right.matrix.at<float>(k, 0)), DType::fp32};
    hn::Vec<Floats> right[block_vectors];
#pragma GCC unroll 4
    for (int v = 0; v < block_vectors; ++v) right[v] = cursor(v).load(line).raw;
#pragma GCC unroll 6
    for (int r = 0; r < block_rows; ++r) {
      const auto factor = hn::Set(Floats{}, starts[r][k * step]);
#pragma GCC unroll 4
      for (int v = 0; v < block_vectors; ++v) sums[r][v] = hn::MulAdd(factor, right[v], sums[r][v]);
    }
  }
  const bool adds = p.accumulate || inner.begin > 0;
#pragma GCC unroll 6
  for (int r = 0; r < block_rows; ++r) {
    if (r >= rows) break;
    const op::Line out{reinterpret_cast<std::byte*>(&p.out.at<float>(row + r, 0)), DType::fp32};
#pragma GCC unroll 4
    for (int v = 0; v < block_vectors; ++v) {
      const Value sum = Value(sums[r][v]) * p.scale;
      cursor(v).store(out, adds ? cursor(v).load(out) + sum : sum);
    }
  }
}

/// All in fp32, and the right factor not transposed.
[[gnu::flatten]] inline void multiply_tiles(const Product& given) {
  constexpr int64_t depth = 128;  // rows of the right factor that stay in the first-level cache
  constexpr int64_t width = block_vectors * lanes;
  const Product p = given;
  for (int64_t first = 0; first < p.left.cols(); first += depth) {
    const Range inner{first, std::min(first + depth, p.left.cols())};
    for (int64_t col = 0; col < p.out.cols; col += width) {
      for (int64_t row = 0; row < p.out.rows; row += block_rows) {
        col + width <= p.out.cols ? multiply_block<Fill::whole>(p, row, col, inner)
                                  : multiply_block<Fill::partial>(p, row, col, inner);
      }
    }
  }
}

}  // namespace trainer::cpu::TRAINER_ISA
