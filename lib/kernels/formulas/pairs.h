#pragma once

#include "kernels/formulas/clipping.h"

/// The squared norm of a record's left' * right is the sum, over all pairs of its rows, of the products of the two
/// sides' inner products. Those come from GEMMs, in square tiles that cover only the pairs within records.
namespace trainer::op {

/// Some rows, and some of the same or earlier rows: the keys. Neither run is longer than the tiles' edge.
struct PairTile {
  int32_t first_row, end_row, first_key, end_key;
};

/// Covers each pair of a row with itself or an earlier row of its record, once. Short records share a tile, and a long
/// one takes several.
template <class Visit>
TRAINER_HD void visit_pair_tiles(const int32_t* starts, int64_t records, int32_t edge, Visit visit) {
  for (int64_t record = 0; record < records;) {
    const int32_t begin = starts[record++];
    while (record < records && starts[record + 1] - begin <= edge) ++record;
    const int32_t end = starts[record];
    for (int32_t row = begin; row < end; row += edge) {
      for (int32_t key = begin; key <= row; key += edge)
        visit(PairTile{row, std::min(row + edge, end), key, std::min(key + edge, end)});
    }
  }
}

/// A list of tiles on the device.
struct PairTiles {
  PairTile* list = nullptr;
  int64_t count = 0;
  int32_t edge = 0;  ///< at most `rows`
  int32_t rows = 0;

  /// A batched GEMM gives every tile the whole edge, so one near the end begins before its own rows or keys.
  TRAINER_HD int32_t origin(int32_t first) const { return std::min(first, rows - edge); }
};

struct ListPairTiles : Map {
  PairTiles tiles;
  Tensor starts;

  Extent extent() const { return {tiles.count > 0 ? 1 : 0, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t /*row*/, const Cursor& /*at*/) const {
    PairTile* next = tiles.list;
    visit_pair_tiles(&starts.at<int32_t>(0, 0), starts.cols - 1, tiles.edge, [&](PairTile tile) { *next++ = tile; });
  }
};

/// Where a batched GEMM finds each tile's rows and keys of `x`, and its place in `out`.
struct ListTileAddresses : Map {
  PairTiles tiles;
  Tensor x, out;
  Tensor addresses;  ///< [3, tiles] of 8 bytes

  Extent extent() const { return {tiles.count, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t tile, const Cursor& /*at*/) const {
    addresses.at<std::byte*>(0, tile) = x.address(tiles.origin(tiles.list[tile].first_row));
    addresses.at<std::byte*>(1, tile) = x.address(tiles.origin(tiles.list[tile].first_key));
    addresses.at<std::byte*>(2, tile) = out.address(tile * tiles.edge);
  }
};

/// Adds the pairs in each row of each tile to `squares`.
struct SumPairs : PerRow {
  PairTiles tiles;
  Tensor left, right;  ///< fp32 [tiles * edge, edge]: inner products, from each tile's origins
  Tensor ids;          ///< in place of `left`, int32 [1, all rows]: that side is one-hot, and zero outside `id_range`
  Range id_range;
  Tensor starts;
  Tensor squares;  ///< fp32 [tiles, edge]
  /// If present, twice each row's squared length on the right. Each pair then also adds `slack` times the size of its
  /// left product times the mean of its two squared lengths.
  Tensor lengths;
  float slack = 0;

  Extent extent() const { return {tiles.count * tiles.edge, tiles.edge}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const auto index = static_cast<int32_t>(row) / tiles.edge;
    const PairTile tile = tiles.list[index];
    const int32_t self = tiles.origin(tile.first_row) + static_cast<int32_t>(row) % tiles.edge;
    if (self < tile.first_row || self >= tile.end_row) return;
    const int32_t id = ids ? ids.at<int32_t>(0, self) : 0;
    if (ids && (id < id_range.begin || id >= id_range.end)) return;
    const int32_t origin = tiles.origin(tile.first_key);
    const int32_t first_key = std::max(starts.at<int32_t>(0, record_of(starts, self)), tile.first_key);
    const auto begin = static_cast<uint32_t>(first_key - origin);
    const auto diagonal = static_cast<uint32_t>(self - origin);
    const float sum = across.sum([&](const auto& at) {
      auto pair = at.load(line(right, row));
      using Value = decltype(pair);
      const Value zero(0.0F);
      if (ids) {
        pair = select(bits_of(at.load(floats(ids, 0, origin))) == static_cast<uint32_t>(id), pair, zero);
      } else {
        const Value on_left = at.load(line(left, row));
        pair = pair * on_left;
        if (lengths) {
          pair = pair + abs(on_left) * (at.load(line(lengths, 0, origin)) + lengths.at<float>(0, self)) * (slack / 4);
        }
      }
      const auto key = at.columns();
      return select(key < begin, zero, select(key < diagonal, pair + pair, select(key == diagonal, pair, zero)));
    });
    if (across.leads()) squares.at<float>(index, self - tile.first_row) += sum;
  }
};

/// Adds each record's rows of SumPairs' squares to its element of `of_records`, fp64.
struct SumPairTiles : PerRow {
  PairTiles tiles;
  Tensor squares, starts, of_records;

  Extent extent() const { return {starts.cols - 1, tiles.edge}; }
  template <class Across>
  TRAINER_HD void apply(int64_t record, const Across& across) const {
    double sum = 0;
    for (int64_t index = 0; index < tiles.count; ++index) {
      const PairTile tile = tiles.list[index];
      const Range own = RecordRows{starts, tile.first_row}.among(tile.end_row - tile.first_row, record);
      if (own.begin == own.end) continue;
      sum += across.sum([&](const auto& at) {
        const auto value = at.load(line(squares, index));
        // Unsigned, so a column before the first is very far on.
        const auto place = at.columns() - static_cast<uint32_t>(own.begin);
        return select(place < static_cast<uint32_t>(own.end - own.begin), value, decltype(value)(0.0F));
      });
    }
    if (across.leads()) of_records.at<double>(0, record) += sum;
  }
};

}  // namespace trainer::op
