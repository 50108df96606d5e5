#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/sizes.h"

namespace trainer {

/// How one kind of block rotates Q and K.
struct Rotary {
  std::vector<float> frequencies;  ///< radians a position, scaling applied; one per rotated pair of a head
  float attention_factor = 1;      ///< on the cosines and the sines

  /// All positions of a sequence that is longer than this have other frequencies. 0: none is.
  int64_t longest_short = 0;
  std::vector<float> long_frequencies;  ///< longrope's
  /// Dynamic scaling raises the base with the length instead.
  double base = 0, dynamic_factor = 0;
  int64_t width = 0;

  /// Those of a sequence of `length` tokens.
  std::vector<float> frequencies_at(int64_t length) const;
};

/// `base` to the power of each pair's share of `width`, rounded as Transformers rounds it. A frequency is the inverse.
std::vector<float> rotary_periods(double base, int64_t width);

/// That of those among a model's rotaries which have one; else 0.
int64_t longest_short(std::span<const Rotary> rotaries);

/// Appends a row for each of these positions of a sequence of `length` tokens. It holds each rotary's cosines and
/// sines in turn, for op::Rotate.
void append_rotary_rows(std::vector<float>& table, std::span<const Rotary> rotaries, Range positions, int64_t length);

/// A table for sequences of up to `length` tokens has a row for each position. If some may be long, it has those of a
/// short one first, and then those of the longest.
std::vector<float> rotary_table(std::span<const Rotary> rotaries, int64_t length);
int64_t rotary_rows(std::span<const Rotary> rotaries, int64_t length);
int64_t rotary_columns(std::span<const Rotary> rotaries);

}  // namespace trainer
