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

/// out[i, j] = x[i, the id of token j of row i's record, less `first`], or zero outside the record or `x`.
struct PickColumns : Map {
  Tensor out, x;
  Tensor row_starts;  ///< the records among the rows
  Tensor ids, id_starts;
  int64_t first = 0;

  Extent extent() const { return {out.size(), 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t element, const Cursor& at) const {
    const int64_t row = element / out.cols;
    const int64_t col = element - row * out.cols;
    const int64_t record = record_of(row_starts, row);
    const int64_t token = id_starts.at<int32_t>(0, record) + col;
    const int64_t index = token < id_starts.at<int32_t>(0, record + 1) ? ids.at<int32_t>(0, token) - first : -1;
    at.store(line(out, row, col),
             index >= 0 && index < x.cols ? at.load(line(x, row, index)) : typename Cursor::Value(0.0F));
  }
};

/// out[i] = row `ids[i] - first` of the table of row i's record, or zero outside it.
struct GatherFromRecords : Map {
  Tensor out;
  Tensor tables;  ///< [records, table rows * out.cols]
  Tensor ids, starts;
  int64_t first = 0;

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const int64_t record = record_of(starts, row);
    const int64_t col = (ids.at<int32_t>(0, row) - first) * out.cols;
    const bool inside = record < tables.rows && col >= 0 && col < tables.cols;
    at.store(line(out, row), inside ? at.load(line(tables, record, col)) : typename Cursor::Value(0.0F));
  }
};

/// For each record of at most `most_rows` rows, its result = scale * left' * right over those rows, or that is added to
/// it. Each back end has a driver for this kernel alone.
struct MultiplyRecords {
  Tensor left, right;
  RecordRows records;
  Tensor out;         ///< fp32 [records, left.cols * right.cols]; with `out_starts`, [rows, right.cols]
  Tensor out_starts;  ///< if present, a result has only its record's run of those rows, which may be fewer
  float scale = 1;
  bool accumulate = false;
  int64_t most_rows = 0;

  Extent extent() const { return {(records.starts.cols - 1) * left.cols, right.cols}; }
  TRAINER_HD Tensor result(int64_t record) const {
    const int64_t first = out_starts ? out_starts.at<int32_t>(0, record) : record;
    const int64_t rows = out_starts ? out_starts.at<int32_t>(0, record + 1) - first : left.cols;
    return {out.address(first), DType::fp32, rows, right.cols, out_starts ? out.stride : right.cols};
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
  bool averages = true;  ///< if not, the squares are those of the records' own losses already

  Extent extent() const { return {target_starts.cols - 1, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t record, const Cursor& /*at*/) const {
    const double square = squares.at<double>(0, record);
    const int32_t targets = target_starts.at<int32_t>(0, record + 1) - target_starts.at<int32_t>(0, record);
    const bool counts = targets > 0 && square > 0 && square < INFINITY;
    factors.at<float>(0, record) =
        counts ? static_cast<float>(share * ::fmin(averages ? 1.0 / targets : 1.0, clip_norm / ::sqrt(square))) : 0;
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
    auto sum = accumulate ? at.load(floats(out)) : typename Cursor::Value(0.0F);
    TRAINER_UNROLL_BY(4)
    for (int64_t record = 0; record < records.rows; ++record) {
      const float factor = factors.at<float>(0, record);
      const auto term = at.load(floats(records, record)) * factor;
      sum = factor != 0 ? sum + term : sum;
    }
    at.store(floats(out), sum);
  }
};

}  // namespace trainer::op
