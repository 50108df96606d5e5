#pragma once

#include <bit>

#include "kernels/cuda/cast.h"
#include "kernels/cuda/common_type.h"

/// The host's part of a launch: which instance of a kernel runs, and on how many threads.
namespace trainer::cuda {

constexpr int warp = 32;
constexpr int most_threads = 512;
constexpr int map_threads = 256;

/// A block that sums columns takes 128 bytes of each row, and gives its other threads to the rows.
template <class Cursor>
constexpr int band_packs = op::Typed<Cursor> ? 8 : 4;
constexpr int shared_floats = most_threads / warp * 8 * lanes;

struct Grid {
  op::Extent extent;
  int64_t blocks = 0;
  int threads = 0;
  int64_t rows_each = 1;  ///< that a thread, or a team, takes one after another
  int team = 0;           ///< the threads that share a row
};

/// One compiled instance of a kernel.
template <class KernelType, class CursorType, bool summing>
struct Instance {
  using Kernel = KernelType;
  using Cursor = CursorType;
  static constexpr bool sums_columns = summing;
  static constexpr bool typed = op::Typed<Cursor>;
  static constexpr bool is_map = std::is_base_of_v<op::Map, Kernel>;
  static constexpr bool is_per_row = std::is_base_of_v<op::PerRow, Kernel>;
  /// A thread keeps to one pack of columns.
  static constexpr bool walks_down = is_map && (typed || summing);

  static constexpr int thread_limit =
      is_map || std::is_same_v<Kernel, op::MultiplyRecords> ? map_threads : most_threads;
  /// That a multiprocessor must have registers for; 0 leaves it to the compiler, which then spills the noise's state.
  /// Layers size the grid of a map that sums columns for three.
  static constexpr int least_blocks = [] {
    if (typed && is_map) return summing ? 3 : 4;
    if (typed) return std::is_base_of_v<op::PerColumn, Kernel> ? 2 : 1;
    return std::is_same_v<Kernel, op::AddNoise> ? 2 : 0;
  }();

  static Grid grid_for(const Kernel& kernel) {
    Grid grid{kernel.extent(), 0, map_threads};
    const auto [rows, cols] = grid.extent;
    const int64_t packs = ceil_div(cols, lanes);
    // Every block of a kernel that measures ends in an atomic operation.
    int64_t parts = rows;
    if constexpr (op::TracksAmax<Kernel>) parts = kernel.largest != nullptr ? ceil_div(rows, 8) : rows;
    if constexpr (summing) parts = kernel.sums.parts();
    grid.rows_each = ceil_div(rows, parts);

    if constexpr (std::is_same_v<Kernel, op::CastFp8>) {
      grid.blocks = ceil_div(rows, tile_edge) * ceil_div(cols, tile_edge);
      grid.threads = tile_threads;
    } else if constexpr (std::is_same_v<Kernel, op::MultiplyRecords>) {
      grid.threads = 128;
      grid.blocks = ceil_div(rows / kernel.left.cols * ceil_div(kernel.left.cols, lanes) * packs, grid.threads);
    } else if constexpr (is_per_row) {
      const int64_t wanted = ceil_div(packs, slots);
      const bool shares_warp = typed && wanted <= warp;
      grid.team = static_cast<int>(shares_warp ? std::bit_ceil(static_cast<uint64_t>(wanted))
                                               : std::min<int64_t>(round_up(wanted, warp), thread_limit));
      grid.threads = shares_warp ? 2 * warp : grid.team;
      grid.blocks = ceil_div(parts, grid.threads / grid.team);
    } else if constexpr (std::is_base_of_v<op::PerColumn, Kernel>) {
      constexpr int64_t rows_a_thread = 4;
      const int64_t wanted = ceil_div(rows, kernel.out.rows) * band_packs<Cursor> / rows_a_thread;
      grid.blocks = ceil_div(packs, band_packs<Cursor>) * kernel.out.rows;
      grid.threads = static_cast<int>(std::clamp<int64_t>(round_up(wanted, warp), warp, most_threads));
    } else if constexpr (walks_down) {
      grid.blocks = ceil_div(parts * packs, map_threads);
    } else if constexpr (is_map) {
      grid.blocks = std::min<int64_t>(ceil_div(rows * packs, map_threads), op::TracksAmax<Kernel> ? 8192 : 65536);
    } else {
      // A block that ends in a reduction should have several packs for each thread.
      const int64_t totals = kernel.by_row ? rows : 1;
      grid.blocks = totals * std::min(ceil_div(rows / totals * packs, map_threads), ceil_div(2048, totals));
    }
    return grid;
  }
};

enum class Cursors { typed, general };

/// Calls `launch(instance, grid)` with the fastest instance that suits the operands.
template <class Kernel, class Launch>
void choose_instance(const Kernel& kernel, Cursors allowed, Launch launch) {
  const auto with = [&]<class Cursor>(std::type_identity<Cursor>) {
    const auto start = [&](auto instance) { launch(instance, instance.grid_for(kernel)); };
    if constexpr (op::SumsColumns<Kernel>) {
      if (kernel.sums.parts() > 0) return start(Instance<Kernel, Cursor, true>{});
    }
    start(Instance<Kernel, Cursor, false>{});
  };
  if constexpr (MayBeTyped<Kernel>) {
    const bool too_wide =
        std::is_base_of_v<op::PerRow, Kernel> && kernel.extent().cols > int64_t{most_threads} * slots * lanes;
    const CommonType type = allowed == Cursors::typed && !too_wide ? common_type(kernel) : std::nullopt;
    if (type == DType::bf16) return with(std::type_identity<TypedCursor<DType::bf16>>{});
    if (type == DType::fp16) return with(std::type_identity<TypedCursor<DType::fp16>>{});
  }
  with(std::type_identity<Cursor>{});
}

}  // namespace trainer::cuda
