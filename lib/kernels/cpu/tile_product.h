#pragma once

#include "kernels/cpu/vectors.h"
#include "kernels/ops.h"

/// Products whose operands are so narrow that a GEMM library spends a third of its time rearranging them: attention's,
/// and the inner products of a record's rows.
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

/// On one thread, all in fp32, and the right factor not transposed.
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

constexpr int square_edge = lanes == 16 ? 5 : 3;

/// The inner products, over the columns `inner`, of the rows from `row` with the rows from `col`, and their mirror.
TRAINER_HD void multiply_square(const Product& p, int64_t row, int64_t col, Range inner) {
  const Tensor& x = p.left.matrix;
  const auto line = [&](int64_t of) {
    return op::Line{reinterpret_cast<std::byte*>(&x.at<float>(std::min(of, x.rows - 1), 0)), DType::fp32};
  };
  hn::Vec<Floats> sums[square_edge][square_edge] = {};
  visit_columns(inner.begin, inner.end, [&](const auto& at) {
    hn::Vec<Floats> right[square_edge];
#pragma GCC unroll 5
    for (int c = 0; c < square_edge; ++c) right[c] = at.load(line(col + c)).raw;
#pragma GCC unroll 5
    for (int r = 0; r < square_edge; ++r) {
      const auto left = at.load(line(row + r)).raw;
#pragma GCC unroll 5
      for (int c = 0; c < square_edge; ++c) sums[r][c] = hn::MulAdd(left, right[c], sums[r][c]);
    }
  });
#pragma GCC unroll 5
  for (int r = 0; r < square_edge; ++r) {
#pragma GCC unroll 5
    for (int c = 0; c < square_edge; ++c) {
      if (row + r >= x.rows || col + c > row + r) continue;
      float& out = p.out.at<float>(row + r, col + c);
      out = (inner.begin > 0 ? out : 0) + p.scale * hn::ReduceSum(Floats{}, sums[r][c]);
      if (inner.end == x.cols) p.out.at<float>(col + c, row + r) = out;
    }
  }
}

/// One thread's share of out = scale * x * x', in fp32, for half the arithmetic of a general product.
[[gnu::flatten]] inline void multiply_by_transpose(const Product& given, int thread, int threads) {
  constexpr int64_t depth = 1024;
  const Product p = given;
  for (int64_t first = 0; first < p.left.cols(); first += depth) {
    const Range inner{first, std::min(first + depth, p.left.cols())};
    for (int64_t row = int64_t{thread} * square_edge; row < p.out.rows; row += int64_t{threads} * square_edge) {
      for (int64_t col = 0; col <= row; col += square_edge) multiply_square(p, row, col, inner);
    }
  }
}

}  // namespace trainer::cpu::TRAINER_ISA
