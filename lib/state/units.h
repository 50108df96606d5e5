#pragma once

#include <array>

#include "model/decoder.h"

namespace trainer {

/// Parameters laid end to end in one flat buffer, which is what gets sharded.
struct Part {
  enum Kind { trained, frozen, quantised };
  static constexpr std::array kinds{trained, frozen, quantised};

  struct Member {
    int param;
    Range span;  ///< in elements; in bytes for quantised ones
  };

  std::vector<Member> members;

  int64_t size() const { return members.empty() ? 0 : members.back().span.end; }
};

/// Parameters that are gathered and reduced together. Each kind has a part of its own, so any mix of them can be.
struct Unit {
  std::array<Part, 3> parts;
  std::vector<int> layers;  ///< those that use it, in order
  /// The end of the trained part: what every tensor rank holds whole, and must sum the gradient of.
  Range replicated;
  bool by_expert = false;  ///< it holds only what `parallel.expert` splits, and so has groups of its own

  // Where it rests; see `place_units`.
  bool gathers_weights = false;    ///< whole weights exist only while they are in use
  bool scatters_gradient = false;  ///< and so does the whole gradient
  Offload offload = Offload::none;
  bool gradient_outlasts_program = false;  ///< so it has a home, and is not borrowed from the arena

  bool trains() const { return !parts[Part::trained].members.empty(); }
};

/// Groups layers into units that stay within a pipeline stage; `stages` are ranges of layers. The embedding and the
/// head stand alone, and so do parameters that layers of two units share, such as a tied head, and those that
/// `parallel.expert` splits.
std::vector<Unit> form_units(const Decoder& decoder, const UnitSize& size, std::span<const Range> stages);

/// Where a quantised parameter's codes and scales lie in its bytes; see op::WidenNf4.
struct Nf4Layout {
  explicit Nf4Layout(const ParamSpec& spec);

  Tensor codes(std::byte* start) const { return Tensor::dense(start, DType::uint8, rows, cols / 2); }
  Tensor scales(std::byte* start) const {
    return Tensor::dense(start + code_bytes(), DType::fp32, scale_rows, scale_cols);
  }
  int64_t code_bytes() const { return rows * cols / 2; }
  int64_t bytes() const { return round_up(code_bytes() + 4 * scale_rows * scale_cols, 16); }

  int64_t rows, cols, scale_rows, scale_cols;
};

/// What a parameter takes of its Part: bytes if it is quantised, and otherwise elements, with their padding.
int64_t resting_size(const ParamSpec& spec);

/// Where the state rests. Optimizer state is always sharded over the mesh's shard group, so ZeRO-1 sets neither flag,
/// and no sharding at all is ZeRO-1 with shard groups of one.
struct Placement {
  bool shard_gradients = false;
  bool shard_weights = false;
  DType reduce_type = DType::fp32;
  /// Applies to the first `offloaded_units` of each stage. The others offload one level less.
  Offload offload = Offload::none;
  int64_t offloaded_units = INT64_MAX;
  std::optional<std::string> offload_folder;
  bool has_rounds = false;      ///< a step may run the same program several times
  bool shards_experts = false;  ///< a unit that is `by_expert` has more than one shard
};

void place_units(std::span<Unit> units, const Placement& placement, std::span<const Range> stages);

}  // namespace trainer
