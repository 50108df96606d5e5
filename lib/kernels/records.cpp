#include "kernels/records.h"

namespace trainer {
namespace {

Tensor on_host(const Boundaries& boundaries) {
  Tensor starts = boundaries.on_device;
  starts.data = reinterpret_cast<std::byte*>(const_cast<int32_t*>(boundaries.on_host));  // only read
  return starts;
}

bool has_aligned_rows(const Tensor& matrix) {
  return (reinterpret_cast<intptr_t>(matrix.data) | matrix.stride * size_of(matrix.type)) % 16 == 0;
}

}  // namespace

std::vector<op::PairTile> pair_tiles(const Boundaries& records, int32_t edge) {
  std::vector<op::PairTile> tiles;
  op::visit_pair_tiles(records.on_host, records.count(), edge, [&](op::PairTile tile) { tiles.push_back(tile); });
  return tiles;
}

// Two neighbouring tiles of short records hold more than an edge of rows. A long record of n edges, begun or whole,
// has more than n / 2 whole ones, and takes n (n + 1) / 2 tiles, besides ending the tile before it.
int64_t most_pair_tiles(int64_t rows, int64_t longest, int64_t edge) {
  return ceil_div(rows, edge) * (ceil_div(longest, edge) + 2) + 1;
}

void multiply_tiles(const Kernels& kernels, const op::PairTiles& tiles, std::span<const op::PairTile> on_host,
                    const Tensor& x, const Tensor& out, const Tensor& addresses) {
  const auto gemm = [&](int64_t index, const op::PairTile& tile) {
    const Range rows{tile.first_row, tile.end_row};
    const Range keys{tile.first_key, tile.end_key};
    return Gemm{out.row_range(rows.shifted(index * tiles.edge - tiles.origin(tile.first_row)))
                    .col_range(keys.shifted(-tiles.origin(tile.first_key))),
                {x.row_range(rows)},
                transposed(x.row_range(keys))};
  };
  if (kernels.backend().batched_gemm != nullptr && tiles.count > 1 && has_aligned_rows(x) && has_aligned_rows(out)) {
    kernels.run(op::ListTileAddresses{{}, tiles, x, out, addresses});
    kernels.multiply_batch({gemm(0, {0, tiles.edge, 0, tiles.edge}), addresses});
  } else {
    for (int64_t i = 0; i < tiles.count; ++i) kernels.multiply(gemm(i, on_host[i]));
  }
}

void multiply_records(const Kernels& kernels, op::MultiplyRecords all, const Boundaries& records,
                      const Boundaries* out_records) {
  // The kernel has no tensor cores. For a whole weight matrix it keeps up only while writing the result takes longest.
  const bool is_thin = out_records != nullptr || std::min(all.left.cols, all.right.cols) <= 128;
  all.most_rows = is_thin ? 512 : 32;
  all.records.starts = records.on_device;
  op::MultiplyRecords here = all;
  here.records.starts = on_host(records);
  if (out_records != nullptr) {
    all.out_starts = out_records->on_device;
    here.out_starts = on_host(*out_records);
  }
  bool any_short = false;
  for (int64_t record = 0; record < records.count(); ++record) {
    const Gemm gemm = gemm_of(here, record);
    const int64_t rows = gemm.left.cols();
    if (rows > all.most_rows) kernels.multiply(gemm);
    any_short = any_short || (rows <= all.most_rows && (rows > 0 || !all.accumulate));
  }
  if (any_short) kernels.run(all);
}

}  // namespace trainer
