// Compiled once for each instruction set, into the namespace that TRAINER_ISA names. Everything is inlined into the
// drivers, since a shared inline function left out of line here could be picked by the linker for older CPUs too.

#include <omp.h>

#include <array>
#include <concepts>
#include <cstring>

#include "kernels/cpu/backend.h"
#include "kernels/cpu/dot_product.h"
#include "kernels/cpu/packed_gemm.h"

namespace trainer::cpu::TRAINER_ISA {
namespace {

/// The columns that one task covers. Sums restart in fp32 after this many.
constexpr int64_t strip = 4096;
constexpr int64_t least_elements_for_threads = 1 << 15;

/// Runs `task(kernel, index)`, on a copy of the kernel that the compiler knows no store to change.
template <class Kernel, class Task>
[[gnu::flatten, gnu::noinline]] void run_share(const Kernel& shared, int64_t begin, int64_t end, Task task) {
  const Kernel kernel = shared;
  for (int64_t index = begin; index < end; ++index) task(kernel, index);
}

template <class Kernel, class Task>
void spread(const Kernel& kernel, int64_t tasks, Task task) {
  const op::Extent extent = kernel.extent();
  if (extent.rows * extent.cols < least_elements_for_threads || omp_in_parallel() || omp_get_max_threads() == 1) {
    return run_share(kernel, 0, tasks, task);
  }
#pragma omp parallel
  {
    const int64_t threads = omp_get_num_threads();
    const int64_t thread = omp_get_thread_num();
    run_share(kernel, tasks * thread / threads, tasks * (thread + 1) / threads, task);
  }
}

template <class Term>
TRAINER_HD float sum_columns(int64_t begin, int64_t end, Term term) {
  Value sum = 0.0F;
  visit_columns(begin, end, [&](const auto& at) { sum = sum + at.padded(term(at), 0); });
  return hn::ReduceSum(Floats{}, sum.raw);
}

template <class Term>
TRAINER_HD float max_columns(int64_t begin, int64_t end, Term term) {
  Value largest = -INFINITY;
  visit_columns(begin, end, [&](const auto& at) { largest = max(largest, at.padded(term(at), -INFINITY)); });
  return hn::ReduceMax(Floats{}, largest.raw);
}

struct Across {
  int64_t cols;

  static bool leads() { return true; }
  static Cursor<Fill::partial> only(int64_t col) { return {col, 1}; }
  template <class Visit>
  void each(Visit visit) const {
    visit_columns(0, cols, visit);
  }
  template <class Term>
  float sum(Term term) const {
    return sum_columns(0, cols, term);
  }
  template <class Term>
  float max(Term term) const {
    return max_columns(0, cols, term);
  }
  /// The second pass finds the row in the cache.
  template <class Term>
  float log_sum_exp(Term term) const {
    const float largest = max(term);
    return largest + logf(sum([&](const auto& at) { return exp(term(at) - largest); }));
  }
  static op::Line hold(op::Line line) { return line; }
};

/// Under this cursor a formula only prefetches what it would read and write.
struct Scout {
  using Value = TRAINER_ISA::Value;
  int64_t col;

  TRAINER_HD Bits columns() const { return Cursor<Fill::whole>{col}.columns(); }
  TRAINER_HD Value load(op::Line line) const {
    __builtin_prefetch(line.data + (line.offset + col) * size_of(line.type));
    return 0.0F;
  }
  TRAINER_HD void store(op::Line line, Value /*value*/) const { load(line); }
};

/// The maps that pass over rows of activations, and write through their cursor alone.
template <class Kernel>
concept Scouted = std::disjunction_v<std::is_same<Kernel, op::Combine>, std::is_same<Kernel, op::Activate>,
                                     std::is_same<Kernel, op::ActivateBackward>, std::is_same<Kernel, op::Rotate>,
                                     std::is_same<Kernel, op::StoreHead>>;

/// How many rows ahead the scout runs. The hardware prefetches only along a row.
constexpr int64_t scout_rows(int64_t cols) { return std::min<int64_t>(ceil_div(1024, cols), 24); }

template <class Kernel, class Sums>
TRAINER_HD void map_columns(const Kernel& kernel, int64_t row, int64_t scouted_row, Range cols, const Sums& sums) {
  const auto apply = [&](const auto& at) {
    if constexpr (Scouted<Kernel>) op::apply_to(kernel, scouted_row, Scout{at.col});
    return op::apply_to(kernel, row, at, sums);
  };
  if constexpr (op::TracksAmax<Kernel>) {
    const float largest = max_columns(cols.begin, cols.end, apply);
    if (kernel.largest != nullptr) op::raise_to(kernel.largest, largest);
  } else {
    visit_columns(cols.begin, cols.end, apply);
  }
}

/// If the kernel is to sum columns, calls `visit(kernel, row, sums)` for every row and returns true.
template <class Kernel, class Visit>
bool visit_rows_summing(const Kernel& shared, Visit visit) {
  if constexpr (op::SumsColumns<Kernel>) {
    const op::Extent extent = shared.extent();
    const int64_t parts = shared.sums.parts();
    if (parts == 0) return false;
    spread(shared, parts, [=](const Kernel& kernel, int64_t part) {
      const op::SumsInMemory sums{kernel.sums, part};
      visit_columns(0, extent.cols, [&](const auto& at) { sums.clear(at); });
      const Range rows = op::run_of_rows(extent.rows, ceil_div(extent.rows, parts), part);
      for (int64_t row = rows.begin; row < rows.end; ++row) visit(kernel, row, sums);
    });
  }
  return op::SumsColumns<Kernel>;
}

template <std::derived_from<op::Map> Kernel>
void drive(const Kernel& shared) {
  const op::Extent extent = shared.extent();
  const auto ahead = [=, lead = scout_rows(extent.cols)](int64_t row) { return std::min(row + lead, extent.rows - 1); };
  if (visit_rows_summing(shared, [=](const Kernel& kernel, int64_t row, const auto& sums) {
        map_columns(kernel, row, ahead(row), {0, extent.cols}, sums);
      })) {
    return;
  }
  const int64_t strips = ceil_div(extent.cols, strip);
  spread(shared, extent.rows * strips, [=](const Kernel& kernel, int64_t task) {
    const int64_t row = strips == 1 ? task : task / strips;
    map_columns(kernel, row, ahead(row), op::run_of_rows(extent.cols, strip, task - row * strips), op::NoSums{});
  });
}

void drive(const op::MultiplyRecords& all) {
  for (int64_t record = 0; record < all.records.starts.cols - 1; ++record) {
    const Gemm gemm = gemm_of(all, record);
    const int64_t rows = gemm.left.cols();
    if (rows > all.most_rows || gemm.out.rows == 0) continue;
    if (rows > 0) {
      multiply(gemm);
    } else if (!all.accumulate) {
      drive(op::Combine{.out = gemm.out});
    }
  }
}

void drive(const op::CastFp8& shared) {
  constexpr int64_t edge = 64;
  const op::Extent extent = shared.extent();
  const int64_t across = ceil_div(extent.cols, edge);
  shared.scale->unit = op::fp8_unit(shared.scale->largest);
  const float factor = 1 / shared.scale->unit;
  spread(shared, ceil_div(extent.rows, edge) * across, [=](const op::CastFp8& cast, int64_t tile) {
    const int64_t row = tile / across * edge;
    const int64_t col = tile % across * edge;
    const int64_t height = extent.rows - row < edge ? extent.rows - row : edge;
    const int64_t width = extent.cols - col < edge ? extent.cols - col : edge;
    std::byte codes[edge][edge]{};
    for (int64_t r = 0; r < height && row + r < cast.x.rows; ++r) {
      visit_columns(0, width, [&](const auto& at) {
        at.store_bytes({codes[r], DType::e4m3}, op::fp8_code(at.load(op::line(cast.x, row + r, col)) * factor));
      });
      if (cast.straight) std::memcpy(cast.straight.address(row + r, col), codes[r], width);
    }
    for (int64_t c = 0; cast.transposed && c < width; ++c) {
      std::byte* to = cast.transposed.address(col + c, row);
      for (int64_t r = 0; r < height; ++r) to[r] = codes[r][c];
    }
  });
}

template <std::derived_from<op::PerRow> Kernel>
void drive(const Kernel& shared) {
  const op::Extent extent = shared.extent();
  const auto apply = [=](const Kernel& kernel, int64_t row, const auto&... sums) {
    op::apply_to(kernel, row, Across{extent.cols}, sums...);
  };
  if (!visit_rows_summing(shared, apply)) spread(shared, extent.rows, apply);
}

template <std::derived_from<op::PerColumn> Kernel>
void drive(const Kernel& shared) {
  const op::Extent extent = shared.extent();
  const int64_t parts = shared.out.rows;
  // At most the columns whose sums stay in the first-level cache.
  const int64_t band = std::min(round_up(ceil_div(extent.cols, omp_get_max_threads()), lanes), strip / 2);
  spread(shared, ceil_div(extent.cols, band) * parts, [=](const Kernel& kernel, int64_t task) {
    const Range cols = op::run_of_rows(extent.cols, band, task / parts);
    const Range rows = kernel.part(task % parts);
    const op::FloatLine sums = op::floats(kernel.out, task % parts);
    if (!kernel.accumulate) visit_columns(cols.begin, cols.end, [&](const auto& at) { at.store(sums, 0.0F); });
    const int64_t lead = scout_rows(cols.end - cols.begin);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      visit_columns(cols.begin, cols.end, [&](const auto& at) {
        kernel.term(std::min(row + lead, extent.rows - 1), Scout{at.col});
        at.store(sums, at.load(sums) + kernel.term(row, at));
      });
    }
  });
}

template <class Kernel>
double total_of(const Kernel& shared, Range rows) {
  constexpr int64_t parts = 256;  // fixed, so that the sum does not depend on the number of threads
  const int64_t cols = shared.extent().cols;
  const int64_t strips = ceil_div(cols, strip);
  const int64_t tasks = (rows.end - rows.begin) * strips;
  std::array<double, parts> sums{};
  spread(shared, parts, [=, &sums](const Kernel& kernel, int64_t part) {
    for (int64_t task = tasks * part / parts; task < tasks * (part + 1) / parts; ++task) {
      const int64_t begin = task % strips * strip;
      const auto term = [&](const auto& at) { return kernel.term(rows.begin + task / strips, at); };
      sums[part] += sum_columns(begin, std::min(begin + strip, cols), term);
    }
  });
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

template <std::derived_from<op::Total> Kernel>
void drive(const Kernel& shared) {
  const int64_t rows = shared.extent().rows;
  const int64_t each = shared.by_row ? 1 : rows;
  for (int64_t first = 0; first < rows; first += each) shared.out[first] += total_of(shared, {first, first + each});
}

template <class Variant>
[[gnu::flatten]] void run(const Variant& op) {
  std::visit([](const auto& kernel) { drive(kernel); }, op);
}

}  // namespace

extern const Drivers table;
constinit const Drivers table{TRAINER_ISA_NAME,  run<Op>,         run<op::AttentionStep>, pack,
                              multiply_in_place, multiply_packed, multiply_few_rows,      multiply_by_transpose};

}  // namespace trainer::cpu::TRAINER_ISA
