#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace trainer {

/// A model's log-probabilities of a pair's chosen and rejected sides.
struct PairScores {
  /// A hash of the pair's tokens. It is cryptographic, so that no private record can choose another's scores.
  using Key = std::array<uint8_t, 16>;

  Key key{};
  std::array<float, 2> sides{};
};

std::string to_bytes(std::span<const PairScores> scores);
std::vector<PairScores> scores_in(std::string_view bytes);

/// Of each pair of the sequences, in order.
std::vector<PairScores::Key> pair_keys(std::span<const Sequence> sequences);

/// The scores of DPO's reference model. They go by the pairs' content, so no order, packing or split of the data
/// matters.
class ReferenceScores {
 public:
  /// A pair that has scores keeps them.
  void add(std::vector<PairScores> scores);
  /// Null for a pair that has not been scored.
  const PairScores* find(const PairScores::Key& key) const;
  std::span<const PairScores> all() const { return sorted_; }

 private:
  std::vector<PairScores> sorted_;
};

}  // namespace trainer
