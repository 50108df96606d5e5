#include "kernels/cpu/backend.h"

#include <omp.h>
#include <xmmintrin.h>

#include <array>

#include "base/error.h"

namespace trainer::cpu {
namespace {

template <class Word>
void look_up(const Tensor& to, const Tensor& codes, const std::array<float, 256>& values) {
  std::array<Word, 256> table;
  convert(values.data(), DType::fp32, table.data(), to.type, std::ssize(table));
#pragma omp parallel for if (codes.size() >= 1 << 15)
  for (int64_t row = 0; row < codes.rows; ++row) {
    const uint8_t* from = &codes.at<uint8_t>(row, 0);
    std::transform(from, from + codes.cols, &to.at<Word>(row, 0), [&](uint8_t code) { return table[code]; });
  }
}

/// The factor in a type that the library multiplies. A code times its unit, a power of two, is exact even in bf16.
Factor widened(Tile& tile, const Factor& factor) {
  const Tensor& matrix = factor.matrix;
  if (matrix.type != DType::e4m3) return {tile.copy_of(matrix), factor.transposed};
  std::array<float, 256> values;
  for (int code = 0; code < std::ssize(values); ++code) values[code] = op::fp8_value(code) * *factor.unit;
  Tensor wide = tile.shaped(matrix.rows, matrix.cols);
  if (library_multiplies(DType::bf16)) wide.type = DType::bf16;
  (wide.type == DType::bf16 ? look_up<uint16_t> : look_up<float>)(wide, matrix, values);
  return {wide, factor.transposed};
}

/// The CPU could do without these rules. It keeps them so that its tests find a product that a GPU would refuse.
void check_fp8_rules(const Product& product) {
  ensure(!product.left.transposed && product.right.transposed, "of two fp8 factors, only the right is transposed");
  for (const Tensor& matrix : {product.out, product.left.matrix, product.right.matrix}) {
    const int64_t places =
        reinterpret_cast<intptr_t>(matrix.data) | (matrix.stride | matrix.cols) * size_of(matrix.type);
    ensure(places % op::fp8_alignment == 0, "the matrices of an fp8 product are aligned");
  }
}

}  // namespace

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
  drivers().run(op::Combine{.out = copy, .x = source});
  return copy;
}

Tensor Tile::transpose_of(const Tensor& source) {
  const Tensor out = staggered(source.cols, source.rows);
  const int64_t rows = source.rows / 16 * 16;
  const int64_t cols = source.cols / 4 * 4;
  // Sixteen rows at a time, so that whole cache lines are written.
  for (int64_t band = 0; band < rows; band += 16) {
    for (int64_t col = 0; col < cols; col += 4) {
      for (int64_t row = band; row < band + 16; row += 4) {
        const auto load = [&](int i) { return _mm_loadu_ps(&source.at<float>(row + i, col)); };
        const auto store = [&](int i, __m128 values) { _mm_storeu_ps(&out.at<float>(col + i, row), values); };
        __m128 a = load(0), b = load(1), c = load(2), d = load(3);
        _MM_TRANSPOSE4_PS(a, b, c, d);
        store(0, a), store(1, b), store(2, c), store(3, d);
      }
    }
  }
  for (int64_t row = 0; row < source.rows; ++row) {
    for (int64_t col = row < rows ? cols : 0; col < source.cols; ++col)
      out.at<float>(col, row) = source.at<float>(row, col);
  }
  return out;
}

/// Whether it is x * x' for a few rows.
static bool is_small_square(const Product& p) {
  const Tensor& x = p.left.matrix;
  return x.data == p.right.matrix.data && x.stride == p.right.matrix.stride && x.type == DType::fp32 &&
         !p.left.transposed && p.right.transposed && !p.accumulate && p.out.rows == p.out.cols && x.rows <= 128;
}

// A type that the CPU cannot multiply is widened tile by tile, which costs a thousandth of the product's arithmetic.
void multiply(const Product& product) {
  if (is_small_square(product)) {
#pragma omp parallel
    drivers().multiply_by_transpose(product, omp_get_thread_num(), omp_get_num_threads());
    return;
  }
  if (library_multiplies(product.left.matrix.type)) return library_multiply(product);
  if (product.left.matrix.type == DType::e4m3) check_fp8_rules(product);

  constexpr int64_t edge = 1024;
  thread_local Tile left_tile;
  thread_local Tile right_tile;
  thread_local Tile sum_tile;
  const auto cut = [](int64_t begin, int64_t size) { return Range{begin, std::min(begin + edge, size)}; };
  for (int64_t row = 0; row < product.out.rows; row += edge) {
    for (int64_t col = 0; col < product.out.cols; col += edge) {
      const Range rows = cut(row, product.out.rows);
      const Range cols = cut(col, product.out.cols);
      const Tensor sum = sum_tile.shaped(rows.size(), cols.size());
      for (int64_t inner = 0; inner < product.left.cols(); inner += edge) {
        const Range inners = cut(inner, product.left.cols());
        library_multiply({sum, widened(left_tile, product.left.part(rows, inners)),
                          widened(right_tile, product.right.part(inners, cols)), inner > 0, product.scale});
      }
      const Tensor out = product.out.row_range(rows).col_range(cols);
      drivers().run(op::Combine{.out = out, .x = sum, .residual = product.accumulate ? out : Tensor{}});
    }
  }
}

}  // namespace trainer::cpu
