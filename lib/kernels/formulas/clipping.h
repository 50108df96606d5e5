#pragma once

#include "kernels/formulas/formula.h"

/// The kernels that find the norms of records' gradients, and clip them. A record whose norm is not finite gets the
/// factor zero, and is then left out rather than multiplied, so its NaNs reach no sum.
namespace trainer::op {

/// The record that holds `row`, given the records' boundaries; their count for a row after the last.
TRAINER_HD int64_t record_of(const Tensor& starts, int64_t row) {
  int64_t low = 0;
  for (int64_t high = starts.cols - 1; low < high;) {
    const int64_t middle = (low + high) / 2;
    const bool later = starts.at<int32_t>(0, middle + 1) <= row;
    low = later ? middle + 1 : low;
    high = later ? high : middle;
  }
  return low;
}

/// The squared norm of a record's left' * right is the sum, over all pairs of its rows, of the products of the two
/// sides' inner products. This adds each row's pairs with itself and with the record's earlier rows to `squares`.
struct SumPairs : PerRow {
  Tensor left, right;  ///< fp32 [rows, keys]: inner products of the rows from `first_row` with those from `first_key`
  Tensor ids;          ///< in place of `left`, int32 [1, all rows]: that side is one-hot, and zero outside `id_range`
  Range id_range;
  Tensor starts;
  int64_t first_row = 0;
  int64_t first_key = 0;
  Tensor squares;  ///< fp32 [1, all rows]
  /// If present, twice each row's squared length on the right. Each pair then also adds `slack` times the size of its
  /// left product times the mean of its two squared lengths.
  Tensor lengths;
  float slack = 0;

  Extent extent() const { return {right.rows, right.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const int64_t self = first_row + row;
    const int32_t id = ids ? ids.at<int32_t>(0, self) : 0;
    if (ids && (id < id_range.begin || id >= id_range.end)) return;
    const auto begin = static_cast<uint32_t>(starts.at<int32_t>(0, record_of(starts, self)) - first_key);
    const auto diagonal = static_cast<uint32_t>(self - first_key);
    const float sum = across.sum([&](const auto& at) {
      auto pair = at.load(line(right, row));
      using Value = decltype(pair);
      const Value zero(0.0F);
      if (ids) {
        pair =
            select(bits_of(at.load({ids.address(0, first_key), DType::fp32})) == static_cast<uint32_t>(id), pair, zero);
      } else {
        const Value on_left = at.load(line(left, row));
        pair = pair * on_left;
        if (lengths) {
          pair =
              pair + abs(on_left) * (at.load(line(lengths, 0, first_key)) + lengths.at<float>(0, self)) * (slack / 4);
        }
      }
      const auto key = at.columns();
      return select(key < begin, zero, select(key < diagonal, pair + pair, select(key == diagonal, pair, zero)));
    });
    if (across.leads()) squares.at<float>(0, self) += sum;
  }
};

/// out[i, j] = x[i, ids[j] - first], or zero outside `x`.
struct PickColumns : Map {
  Tensor out, x, ids;
  int64_t first = 0;

  Extent extent() const { return {out.size(), 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t element, const Cursor& at) const {
    const int64_t row = element / out.cols;
    const int64_t col = element - row * out.cols;
    const int64_t index = ids.at<int32_t>(0, col) - first;
    at.store(line(out, row, col),
             index >= 0 && index < x.cols ? at.load(line(x, row, index)) : typename Cursor::Value(0.0F));
  }
};

/// squares[row] += 2 <a[row], b[row]>: what two parts of one gradient add to the square of their sum.
struct SumCrossTerms : PerRow {
  Tensor a, b, squares;

  Extent extent() const { return {a.rows, a.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const float sum = across.sum([&](const auto& at) { return at.load(line(a, row)) * at.load(line(b, row)); });
    if (across.leads()) squares.at<float>(0, row) += 2 * sum;
  }
};

/// Adds each record's rows of `of_rows`, fp32 [1, rows], to its element of `of_records`, fp64.
struct SumRecords : Map {
  Tensor of_records, of_rows, starts;

  Extent extent() const { return {starts.cols - 1, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t record, const Cursor& /*at*/) const {
    double sum = 0;
    for (int32_t row = starts.at<int32_t>(0, record); row < starts.at<int32_t>(0, record + 1); ++row)
      sum += of_rows.at<float>(0, row);
    of_records.at<double>(0, record) += sum;
  }
};

/// From the squared norm of the gradient of a record's summed loss, the factor that turns that gradient into the
/// clipped gradient of its mean loss, times `share`.
struct ChooseFactors : Map {
  Tensor factors;  ///< fp32 [1, records]
  Tensor squares;  ///< fp64
  Tensor target_starts;
  double clip_norm = 0;
  double share = 0;

  Extent extent() const { return {target_starts.cols - 1, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t record, const Cursor& /*at*/) const {
    const double square = squares.at<double>(0, record);
    const int32_t targets = target_starts.at<int32_t>(0, record + 1) - target_starts.at<int32_t>(0, record);
    const bool counts = targets > 0 && square > 0 && square < INFINITY;
    factors.at<float>(0, record) =
        counts ? static_cast<float>(share * ::fmin(1.0 / targets, clip_norm / ::sqrt(square))) : 0;
  }
};

/// out = x times its record's factor. With no `x`, it only clears the rows of `out` whose factor is zero.
struct ScaleRecords : PerRow {
  Tensor out, x, factors, starts;

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const int64_t record = record_of(starts, row);
    const float factor = record < starts.cols - 1 ? factors.at<float>(0, record) : 0.0F;
    if (factor == 0) {
      across.each([&](const auto& at) { at.store(line(out, row), 0.0F); });
    } else if (x) {
      across.each([&](const auto& at) { at.store(line(out, row), at.load(line(x, row)) * factor); });
    }
  }
};

/// out = the sum of the rows of `records`, each times its factor; added to `out` if `accumulate`.
struct AddClipped : Map {
  Tensor out, records, factors;
  bool accumulate = false;

  Extent extent() const { return {1, out.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t /*row*/, const Cursor& at) const {
    auto sum = accumulate ? at.load(line(out)) : typename Cursor::Value(0.0F);
    for (int64_t record = 0; record < records.rows; ++record) {
      const float factor = factors.at<float>(0, record);
      if (factor != 0) sum = sum + at.load(line(records, record)) * factor;
    }
    at.store(line(out), sum);
  }
};

}  // namespace trainer::op
