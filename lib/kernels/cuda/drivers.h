#pragma once

#include <cfloat>
#include <type_traits>

#include "kernels/cuda/grids.h"

/// The GPU's drivers, written against a small block context so that host threads can run them too:
///   block.index(), block.count()      this block, and how many there are
///   block.thread(), block.threads()   likewise within the block; a multiple of the warp size
///   block.barrier()
///   block.shuffle(value, lane_mask)   the value of the thread whose lane differs by `lane_mask`; for whole warps
///   block.shared()                    `shared_floats` floats that the block's threads share
///   block.add(total, value)           an atomic addition of doubles
namespace trainer::cuda {

struct Plus {
  TRAINER_HD float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  TRAINER_HD float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Every thread of a team gets the same result, joined in a fixed order. A team is the block, or a power of two
/// within a warp.
template <class Block, class Join>
TRAINER_HD float reduce_team(const Block& block, int team, float value, Join join) {
  TRAINER_UNROLL
  for (int mask = warp / 2; mask > 0; mask /= 2) {
    if (mask < team) value = join(value, block.shuffle(value, mask));
  }
  if (team <= warp) return value;
  float* per_warp = block.shared();
  if (block.thread() % warp == 0) per_warp[block.thread() / warp] = value;
  block.barrier();
  value = per_warp[0];
  for (int i = 1; i < team / warp; ++i) value = join(value, per_warp[i]);
  block.barrier();
  return value;
}

/// Visits every `step`th of the packs of all rows.
template <class Visit>
TRAINER_HD void visit_packs(op::Extent extent, int64_t first, int64_t step, Visit visit) {
  const int64_t packs = ceil_div(extent.cols, lanes);
  const int64_t all = extent.rows * packs;
  for (int64_t i = first; i < all; i += step) {
    // Dividing in 32 bits is several times cheaper.
    const int64_t row = all <= UINT32_MAX ? static_cast<uint32_t>(i) / static_cast<uint32_t>(packs) : i / packs;
    visit(row, Cursor::of_pack(i - row * packs, extent.cols));
  }
}

/// A thread's part of op::ColumnSums.
struct SumsInRegisters {
  Value of[2][slots]{{0.0F, 0.0F}, {0.0F, 0.0F}};

  template <class Cursor>
  TRAINER_HD void add(int which, const Cursor& at, Value value) {
    of[which][at.slot] = of[which][at.slot] + value;
  }
  template <class Cursor>
  TRAINER_HD void store(const op::ColumnSums& sums, int64_t part, const Cursor& at) const {
    if (sums.of[0]) at.store(op::floats(sums.of[0], part), of[0][at.slot]);
    if (sums.of[1]) at.store(op::floats(sums.of[1], part), of[1][at.slot]);
  }
};

template <class Of>
using SumsOf = std::conditional_t<Of::sums_columns, SumsInRegisters, op::NoSums>;

template <class Of, class Block>
TRAINER_HD void drive_map(const Block& block, const typename Of::Kernel& kernel, const Grid& grid) {
  const int64_t thread = block.index() * block.threads() + block.thread();
  SumsOf<Of> sums;
  float largest = 0;
  const auto apply = [&](int64_t row, const typename Of::Cursor& at) {
    if constexpr (op::TracksAmax<typename Of::Kernel>) {
      largest = at.fold(largest, op::apply_to(kernel, row, at, sums), Larger{});
    } else {
      op::apply_to(kernel, row, at, sums);
    }
  };
  if constexpr (Of::walks_down) {
    const auto packs = static_cast<uint32_t>(ceil_div(grid.extent.cols, lanes));
    const uint32_t part = static_cast<uint32_t>(thread) / packs;
    const auto at = Of::Cursor::of_pack(static_cast<uint32_t>(thread) - part * packs, grid.extent.cols);
    const Range rows = op::run_of_rows(grid.extent.rows, grid.rows_each, part);
    TRAINER_UNROLL_BY(1)
    for (int64_t row = rows.begin; row < rows.end; ++row) apply(row, at);
    if constexpr (Of::sums_columns) {
      if (part < kernel.sums.parts()) sums.store(kernel.sums, part, at);
    }
  } else {
    visit_packs(grid.extent, thread, block.count() * block.threads(), apply);
  }
  if constexpr (op::TracksAmax<typename Of::Kernel>) {
    if (kernel.largest == nullptr) return;
    largest = reduce_team(block, block.threads(), largest, Larger{});
    if (block.thread() == 0) op::raise_to(kernel.largest, largest);
  }
}

/// A team's view of its row. A thread always gets the same columns, so it may read what it wrote. Under a typed cursor
/// those are at most `slots` packs, which it can hold. A team with no row has no columns, but joins the shuffles.
template <class Block, class Cursor>
struct Across {
  const Block& block;
  int64_t cols;
  int team;
  int member;

  TRAINER_HD bool leads() const { return member == 0 && cols > 0; }
  static TRAINER_HD Cursor only(int64_t col) { return {col, 1}; }
  template <class Visit>
  TRAINER_HD void each(Visit visit) const {
    if constexpr (op::Typed<Cursor>) {
      TRAINER_UNROLL
      for (int slot = 0; slot < slots; ++slot) {
        if (const int col = (member + slot * team) * lanes; col < cols) visit(Cursor{col, slot});
      }
    } else {
      for (int64_t pack = member; pack * lanes < cols; pack += team) visit(Cursor::of_pack(pack, cols));
    }
  }
  TRAINER_HD auto hold(op::Line line) const {
    if constexpr (op::Typed<Cursor>) {
      Held held{};
      each([&](const Cursor& at) { held.packs[at.slot] = at.read_or_zero(line); });
      return held;
    } else {
      return line;
    }
  }
  template <class Term, class Join>
  TRAINER_HD float reduce(Term term, float total, Join join) const {
    each([&](const Cursor& at) { total = at.fold(total, term(at), join); });
    return reduce_team(block, team, total, join);
  }
  template <class Term>
  TRAINER_HD float sum(Term term) const {
    return reduce(term, 0.0F, Plus{});
  }
  template <class Term>
  TRAINER_HD float max(Term term) const {
    return reduce(term, -INFINITY, Larger{});
  }
  /// In one pass: each thread's sum is relative to the largest value that it has seen.
  template <class Term>
  TRAINER_HD float log_sum_exp(Term term) const {
    float largest = -FLT_MAX;
    float total = 0;
    each([&](const Cursor& at) {
      const Value value = term(at);
      const float now = at.fold(largest, value, Larger{});
      total = at.fold(total * expf(largest - now), exp(value - now), Plus{});
      largest = now;
    });
    const float of_all = reduce_team(block, team, largest, Larger{});
    return of_all + logf(reduce_team(block, team, total * expf(largest - of_all), Plus{}));
  }
};

template <class Of, class Block>
TRAINER_HD void drive_rows(const Block& block, const typename Of::Kernel& kernel, const Grid& grid) {
  using Row = Across<Block, typename Of::Cursor>;
  if constexpr (Of::typed) {
    const int member = block.thread() % grid.team;
    const int64_t part = block.index() * (block.threads() / grid.team) + block.thread() / grid.team;
    SumsOf<Of> sums;
    const int64_t each = Of::sums_columns ? grid.rows_each : 1;
    TRAINER_UNROLL_BY(1)
    for (int64_t row = part * each; row < (part + 1) * each; ++row) {
      const bool exists = row < grid.extent.rows;
      op::apply_to(kernel, exists ? row : 0, Row{block, exists ? grid.extent.cols : 0, grid.team, member}, sums);
    }
    if constexpr (Of::sums_columns) {
      Row{block, part < kernel.sums.parts() ? grid.extent.cols : 0, grid.team, member}.each(
          [&](const auto& at) { sums.store(kernel.sums, part, at); });
    }
  } else if constexpr (Of::sums_columns) {
    const Row across{block, grid.extent.cols, block.threads(), block.thread()};
    const op::SumsInMemory sums{kernel.sums, block.index()};
    across.each([&](const Cursor& at) { sums.clear(at); });
    const Range rows = op::run_of_rows(grid.extent.rows, grid.rows_each, block.index());
    for (int64_t row = rows.begin; row < rows.end; ++row) op::apply_to(kernel, row, across, sums);
  } else {
    op::apply_to(kernel, block.index(), Row{block, grid.extent.cols, block.threads(), block.thread()});
  }
}

template <class Of, class Block>
TRAINER_HD void drive_columns(const Block& block, const typename Of::Kernel& kernel, const Grid& grid) {
  constexpr int band = band_packs<typename Of::Cursor>;
  const auto bands = static_cast<uint32_t>(ceil_div(grid.extent.cols, int64_t{band} * lanes));
  const uint32_t part = static_cast<uint32_t>(block.index()) / bands;
  const int column = block.thread() % band;
  const auto at = Of::Cursor::of_pack((block.index() - int64_t{part} * bands) * band + column, grid.extent.cols);
  const bool exists = at.col < grid.extent.cols;
  const Range rows = exists ? kernel.part(part) : Range{};
  Value sum = 0.0F;
  constexpr int unrolled = Of::typed ? 4 : 1;
  const int step = block.threads() / band;
  int64_t row = rows.begin + block.thread() / band;
  for (; row + int64_t{unrolled - 1} * step < rows.end; row += int64_t{unrolled} * step) {
    TRAINER_UNROLL
    for (int64_t i = 0; i < unrolled; ++i) sum = sum + kernel.term(row + i * step, at);
  }
  TRAINER_UNROLL_BY(1)
  for (; Of::typed && row < rows.end; row += step) sum = sum + kernel.term(row, at);
  for (int mask = warp / 2; mask >= band; mask /= 2) {
    sum = sum + by_lane([&](int i) { return block.shuffle(sum.lane[i], mask); });
  }
  const auto slot = [&](int64_t of_warp) { return block.shared() + (of_warp * band + column) * lanes; };
  if (block.thread() % warp < band) {
    TRAINER_UNROLL
    for (int i = 0; i < lanes; ++i) slot(block.thread() / warp)[i] = sum.lane[i];
  }
  block.barrier();
  if (block.thread() >= band || !exists) return;
  for (int other = 1; other < block.threads() / warp; ++other)
    sum = sum + by_lane([&](int i) { return slot(other)[i]; });
  const op::FloatLine out = op::floats(kernel.out, part);
  at.store(out, kernel.accumulate ? sum + at.load(out) : sum);
}

template <class Block, class Kernel>
TRAINER_HD void drive_total(const Block& block, const Kernel& kernel, const Grid& grid) {
  const int64_t totals = kernel.by_row ? grid.extent.rows : 1;
  const int64_t total = block.index() % totals;
  float sum = 0;
  visit_packs({grid.extent.rows / totals, grid.extent.cols}, block.index() / totals * block.threads() + block.thread(),
              block.count() / totals * block.threads(),
              [&](int64_t row, const Cursor& at) { sum += at.fold(0.0F, kernel.term(total + row, at), Plus{}); });
  sum = reduce_team(block, block.threads(), sum, Plus{});
  if (block.thread() == 0) block.add(kernel.out + total, sum);
}

/// A thread sums a square of 8 by 8 of one record's result. Where one side is as thin as an adapter's, the arithmetic
/// takes about as long as reading the other side does.
template <class Cursor, class Block>
TRAINER_HD void multiply_records(const Block& block, const op::MultiplyRecords& all) {
  const int64_t across = ceil_div(all.right.cols, lanes);
  const int64_t down = ceil_div(all.left.cols, lanes);
  const int64_t square = block.index() * block.threads() + block.thread();
  const int64_t record = square / (across * down);
  if (record >= all.records.starts.cols - 1) return;
  const Cursor on_left = Cursor::of_pack(square / across % down, all.left.cols);
  const Cursor on_right = Cursor::of_pack(square % across, all.right.cols);
  const Range rows = all.records.among(all.left.rows, record);
  const Tensor out = all.result(record);
  if (rows.end - rows.begin > all.most_rows || on_left.col >= out.rows || (all.accumulate && rows.end == rows.begin))
    return;
  Value sums[lanes];
  TRAINER_UNROLL
  for (Value& sum : sums) sum = 0.0F;
  TRAINER_UNROLL_BY(op::Typed<Cursor> ? 4 : 1)
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Value left = on_left.load(op::line(all.left, row));
    const Value right = on_right.load(op::line(all.right, row));
    TRAINER_UNROLL
    for (int i = 0; i < lanes; ++i) sums[i] = sums[i] + right * left.lane[i];
  }
  TRAINER_UNROLL
  for (int i = 0; i < lanes; ++i) {
    if (on_left.col + i >= out.rows) break;
    const op::FloatLine line = op::floats(out, on_left.col + i);
    on_right.store(line, sums[i] * all.scale + (all.accumulate ? on_right.load(line) : Value(0.0F)));
  }
}

/// What one thread does, in a grid from `choose_instance`.
template <class Of, class Block>
TRAINER_HD void drive(const Block& block, const typename Of::Kernel& kernel, const Grid& grid) {
  using Kernel = typename Of::Kernel;
  if constexpr (std::is_same_v<Kernel, op::CastFp8>) {
    cast_tile(block, kernel, grid.extent);
  } else if constexpr (std::is_same_v<Kernel, op::MultiplyRecords>) {
    multiply_records<typename Of::Cursor>(block, kernel);
  } else if constexpr (Of::is_map) {
    drive_map<Of>(block, kernel, grid);
  } else if constexpr (Of::is_per_row) {
    drive_rows<Of>(block, kernel, grid);
  } else if constexpr (std::is_base_of_v<op::PerColumn, Kernel>) {
    drive_columns<Of>(block, kernel, grid);
  } else {
    drive_total(block, kernel, grid);
  }
}

}  // namespace trainer::cuda
