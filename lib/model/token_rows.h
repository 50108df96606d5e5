#pragma once

#include "model/layer.h"

namespace trainer {

/// Consecutive ids in a list of tokens.
struct TokenRun {
  Range ids;
  int64_t first;  ///< its place among those

  Range rows() const { return ids.shifted(first - ids.begin); }
};

std::vector<TokenRun> runs_of(std::span<const int64_t> tokens, Range among);

/// Some rows of a frozen embedding or head that train all the same, as with PEFT's `trainable_token_indices`. They are
/// a parameter of their own, and are copied over the table's rows on the device before each use. So the layer computes
/// as it always does, and only these rows have a gradient and optimizer state.
struct TokenRows {
  /// After the module's name, as in PEFT.
  static constexpr const char* suffix = ".token_adapter.trainable_tokens_delta";

  int table = -1;
  int rows = -1;               ///< -1 if there are none, and then nothing below does anything
  int64_t first = 0;           ///< this tensor rank's first token
  std::vector<TokenRun> runs;  ///< this tensor rank's

  void put_in_table(const Pass& pass) const;

  /// Each token's row, or -1 if it has none on this tensor rank.
  Tensor renumber(const Kernels& kernels, Lease& from, const Tensor& ids) const;

  /// These hand the rows' gradient to the sink: the embedding's, and the head's.
  void add_lookups(const Pass& pass, const Tensor& d_embedded) const;
  void add_logits(const Pass& pass, const Tensor& d_logits, const Tensor& hidden) const;
};

}  // namespace trainer
