#pragma once

#include <type_traits>

#include "kernels/cuda/cast.h"

/// The GPU's drivers, written against a small block context so that host threads can run them too:
///   block.index(), block.count()      this block, and how many there are
///   block.thread(), block.threads()   likewise within the block; a multiple of the warp size
///   block.barrier()
///   block.shuffle(value, lane_mask)   the value of the thread whose lane differs by `lane_mask`; for whole warps
///   block.shared()                    `shared_floats` floats that the block's threads share
///   block.add(total, value)           an atomic addition of doubles
namespace trainer::cuda {

constexpr int warp = 32;
constexpr int most_threads = 512;

/// A block that sums columns takes this many packs side by side, and gives its other threads to the rows.
constexpr int band_packs = 4;
constexpr int shared_floats = most_threads / warp * band_packs * lanes;

struct Grid {
  int64_t blocks;
  int threads;
};

template <class Kernel>
Grid grid_for(op::Extent extent) {
  constexpr int threads = 256;
  const int64_t packs = ceil_div(extent.cols, lanes);
  if constexpr (std::is_same_v<op::CastFp8, Kernel>) {
    return {ceil_div(extent.rows, tile_edge) * ceil_div(extent.cols, tile_edge), tile_threads};
  } else if constexpr (std::is_base_of_v<op::PerRow, Kernel>) {
    return {extent.rows, static_cast<int>(std::min<int64_t>(round_up(ceil_div(packs, 2), warp), most_threads))};
  } else if constexpr (std::is_base_of_v<op::PerColumn, Kernel>) {
    return {ceil_div(packs, band_packs),
            static_cast<int>(std::min<int64_t>(round_up(extent.rows, warp), most_threads))};
  } else {
    // A block that ends in a reduction should have several packs for each thread.
    constexpr int64_t most_blocks = std::is_base_of_v<op::Total, Kernel> ? 2048 : op::Measures<Kernel> ? 8192 : 65536;
    return {std::min(ceil_div(extent.rows * packs, threads), most_blocks), threads};
  }
}

struct Plus {
  TRAINER_HD float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  TRAINER_HD float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Every thread gets the same result, joined in a fixed order.
template <class Block, class Join>
TRAINER_HD float reduce_block(const Block& block, float value, Join join) {
  for (int mask = warp / 2; mask > 0; mask /= 2) value = join(value, block.shuffle(value, mask));
  if (block.threads() == warp) return value;
  float* per_warp = block.shared();
  if (block.thread() % warp == 0) per_warp[block.thread() / warp] = value;
  block.barrier();
  value = per_warp[0];
  for (int i = 1; i < block.threads() / warp; ++i) value = join(value, per_warp[i]);
  block.barrier();
  return value;
}

/// Shares out the packs of all rows over the whole grid.
template <class Block, class Visit>
TRAINER_HD void visit_packs(const Block& block, op::Extent extent, Visit visit) {
  const int64_t packs = ceil_div(extent.cols, lanes);
  const int64_t all = extent.rows * packs;
  for (int64_t i = block.index() * block.threads() + block.thread(); i < all; i += block.count() * block.threads()) {
    // Dividing in 32 bits is several times cheaper.
    const int64_t row = all <= UINT32_MAX ? static_cast<uint32_t>(i) / static_cast<uint32_t>(packs) : i / packs;
    visit(row, Cursor::of_pack(i - row * packs, extent.cols));
  }
}

/// A block's view of its row. A thread always gets the same columns, so it may read what it wrote.
template <class Block>
struct Across {
  const Block& block;
  int64_t cols;

  TRAINER_HD bool leads() const { return block.thread() == 0; }
  static TRAINER_HD Cursor only(int64_t col) { return {col, 1}; }
  template <class Visit>
  TRAINER_HD void each(Visit visit) const {
    for (int64_t pack = block.thread(); pack * lanes < cols; pack += block.threads())
      visit(Cursor::of_pack(pack, cols));
  }
  template <class Term, class Join>
  TRAINER_HD float reduce(Term term, float total, Join join) const {
    each([&](const Cursor& at) { total = at.fold(total, term(at), join); });
    return reduce_block(block, total, join);
  }
  template <class Term>
  TRAINER_HD float sum(Term term) const {
    return reduce(term, 0.0F, Plus{});
  }
  template <class Term>
  TRAINER_HD float max(Term term) const {
    return reduce(term, -INFINITY, Larger{});
  }
};

template <class Block, class Kernel>
TRAINER_HD void sum_band(const Block& block, const Kernel& kernel, op::Extent extent) {
  const int column = block.thread() % band_packs;
  const Cursor at = Cursor::of_pack(block.index() * band_packs + column, extent.cols);
  Value sum = 0.0F;
  for (int64_t row = block.thread() / band_packs; at.count > 0 && row < extent.rows;
       row += block.threads() / band_packs) {
    sum = sum + kernel.term(row, at);
  }
  for (int mask = warp / 2; mask >= band_packs; mask /= 2) {
    sum = sum + by_lane([&](int i) { return block.shuffle(sum.lane[i], mask); });
  }
  const auto slot = [&](int of_warp) { return block.shared() + (of_warp * band_packs + column) * lanes; };
  if (block.thread() % warp < band_packs) {
    TRAINER_UNROLL
    for (int i = 0; i < lanes; ++i) slot(block.thread() / warp)[i] = sum.lane[i];
  }
  block.barrier();
  if (block.thread() >= band_packs || at.count <= 0) return;
  for (int other = 1; other < block.threads() / warp; ++other)
    sum = sum + by_lane([&](int i) { return slot(other)[i]; });
  at.store(op::line(kernel.out), kernel.accumulate ? sum + at.load(op::line(kernel.out)) : sum);
}

/// What one thread does, in a grid from `grid_for`.
template <class Block, class Kernel>
TRAINER_HD void drive(const Block& block, const Kernel& kernel, op::Extent extent) {
  if constexpr (std::is_same_v<op::CastFp8, Kernel>) {
    cast_tile(block, kernel, extent);
  } else if constexpr (op::Measures<Kernel>) {
    float largest = 0;
    visit_packs(block, extent,
                [&](int64_t row, const Cursor& at) { largest = at.fold(largest, kernel.apply(row, at), Larger{}); });
    if (kernel.largest == nullptr) return;
    largest = reduce_block(block, largest, Larger{});
    if (block.thread() == 0) op::raise_to(kernel.largest, largest);
  } else if constexpr (std::is_base_of_v<op::Map, Kernel>) {
    visit_packs(block, extent, [&](int64_t row, const Cursor& at) { kernel.apply(row, at); });
  } else if constexpr (std::is_base_of_v<op::PerRow, Kernel>) {
    kernel.apply(block.index(), Across<Block>{block, extent.cols});
  } else if constexpr (std::is_base_of_v<op::PerColumn, Kernel>) {
    sum_band(block, kernel, extent);
  } else {
    float sum = 0;
    visit_packs(block, extent,
                [&](int64_t row, const Cursor& at) { sum += at.fold(0.0F, kernel.term(row, at), Plus{}); });
    sum = reduce_block(block, sum, Plus{});
    if (block.thread() == 0) block.add(kernel.out, sum);
  }
}

}  // namespace trainer::cuda
