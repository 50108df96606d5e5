#pragma once

#include "comm/mesh.h"
#include "model/fp8_weights.h"
#include "schedule/program.h"

namespace trainer {

/// All that decides what a step computes.
struct Recipe {
  Architecture architecture;
  Tuning tuning;
  DType type = DType::fp32;
  OptimizerConfig optimizer;
  double clip_norm = 1;
  uint64_t seed = 0;
  int64_t sequence_length = 0;
  int64_t batch_size = 1;  ///< with privacy, the expected size
  std::optional<PrivacyConfig> privacy;
  bool fp8 = false;  ///< training steps multiply the blocks' projections in it; `type` is bf16

  /// The most of a `Sequence`. Each side of a preference pair may have the whole sequence length.
  int64_t sequence_tokens() const { return (tuning.preference ? 2 : 1) * sequence_length; }
  bool has_reference() const { return tuning.preference && tuning.preference->has_reference(); }
};

/// All that decides how. It changes speed and memory, and the result only by rounding.
struct Layout {
  Axes mesh;
  Placement placement;
  UnitSize unit;
  Recompute recompute = Recompute::none;
  int64_t recomputed_blocks = INT64_MAX;  ///< the first ones; the others keep everything
  int64_t micro_batch_size = 1;
  int wave = 1;
  PipelineSchedule schedule = PipelineSchedule::zero_bubble;
  int64_t logit_bytes = int64_t{128} << 20;
  int64_t piece_tokens = 512;  ///< the fewest that are worth a GEMM of their own; see TokenShare
  Clipping clipping = Clipping::defer;
  int64_t clipping_tile = 128;  ///< the edge of a square of inner products; see PairSums
  int64_t clipping_tiles = 8;   ///< that are multiplied at once
  Fp8Weights::Lifetime fp8_weights = Fp8Weights::Lifetime::turn;
  int64_t mlp_chunk = 0;            ///< the most tokens that a fully recomputed MLP takes at once; 0 for all
  int64_t head_group_rows = 32768;  ///< the fewest tokens times heads that are worth an attention call of their own
};

/// The most tokens of a micro-batch that one context rank has.
int64_t context_tokens(const Recipe& recipe, const Layout& layout);
ContextShare context_share(const Recipe& recipe, const Layout& layout, int rank);
/// Into how many chunks they are cut for the MLPs that are recomputed, or that have no backward pass.
int mlp_chunks(const Recipe& recipe, const Layout& layout);

/// What one rank will do, worked out without a device.
struct RankPlan {
  RankPlan(Recipe recipe, const Layout& layout, int rank);

  Recipe recipe;
  Layout layout;
  int rank;
  Decoder decoder;
  std::vector<Unit> units;
  StageMap stage_map;
  Range layers;  ///< of this rank's stage

  /// For a whole batch. The same on every rank: one that runs out of data runs empty micro-batches.
  int micro_batches;
  int64_t micro_batch_tokens;  ///< at most, on this context rank
  TokenShare token_share;
  Program training;  ///< empty if nothing is trained
  Program evaluation, draining;
  Program accumulating;  ///< empty without privacy

  /// The int32 words of a micro-batch.
  int64_t micro_batch_words() const { return batch_words(micro_batch_tokens * layout.mesh.context); }
  const Program& program(ScheduleOptions::Goal goal) const;
  ScheduleOptions schedule_options(ScheduleOptions::Goal goal) const;
  /// The programs that a step of so many sequences takes. With privacy their number varies, and each runs one wave.
  int64_t rounds(int64_t sequences) const;
  Recompute recompute(int layer) const;
};

}  // namespace trainer
