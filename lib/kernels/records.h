#pragma once

#include <span>

#include "kernels/kernels.h"

/// GEMMs over the records of a micro-batch, in a number of launches that is set by its tokens, not by its records.
namespace trainer {

std::vector<op::PairTile> pair_tiles(const Boundaries& records, int32_t edge);
/// The most tiles that records of at most `longest` rows can need.
int64_t most_pair_tiles(int64_t rows, int64_t longest, int64_t edge);

/// Fills `out`, fp32 [tiles * edge, edge], with the inner products of each tile's rows of `x` with its keys.
/// `addresses` is scratch, fp64 [3, tiles].
void multiply_tiles(const Kernels& kernels, const op::PairTiles& tiles, std::span<const op::PairTile> on_host,
                    const Tensor& x, const Tensor& out, const Tensor& addresses);

/// Does `all` for records of any length; this fills in its boundaries. A record gets a GEMM of its own only if that
/// takes much longer than its launch.
void multiply_records(const Kernels& kernels, op::MultiplyRecords all, const Boundaries& records,
                      const Boundaries* out_records = nullptr);

}  // namespace trainer
