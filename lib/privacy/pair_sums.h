#pragma once

#include "device/arena.h"
#include "kernels/records.h"

namespace trainer {

/// Sums the squared norms of records' gradients left' * right, without forming them; see formulas/pairs.h.
class PairSums {
 public:
  struct Sizes {
    int64_t longest;  ///< rows that a record may have
    int64_t edge;     ///< of a tile
    int64_t tiles;    ///< that are multiplied at once
    /// Ranks that are given the same operands each sum a share of the tiles.
    int rank = 0;
    int ranks = 1;
  };

  /// The sums lie in `lease`. They and the boundaries outlive this.
  PairSums(const Kernels& kernels, Lease& lease, const Boundaries& records, Sizes sizes);

  /// `how` says what only the caller knows: the ids that stand for an absent `left`, or the lengths and the slack.
  void add(const Tensor& left, const Tensor& right, op::SumPairs how, Lease& scratch) const;
  /// Adds to each record's element of `squares`, fp64.
  void add_to(const Tensor& squares) const;

 private:
  Kernels kernels_;
  Tensor starts_;
  Sizes sizes_;
  std::vector<op::PairTile> on_host_;
  op::PairTiles tiles_;
  Tensor squares_;
};

}  // namespace trainer
