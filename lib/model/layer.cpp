#include "model/layer.h"

#include <algorithm>

namespace trainer {

Event Pass::start(const std::function<void(Stream&)>& collective) const {
  if (!splits_tokens()) return {};
  exchange.follow(kernels.stream());
  collective(exchange);
  return exchange.record();
}

Pass::Arrivals Pass::start_gather(const Tensor& all, const Tensor& own) const {
  Arrivals arrivals(batch.share.pieces);
  for (int piece = 0; piece < batch.share.pieces; ++piece) {
    arrivals[piece] = start([&](Stream& stream) {
      tensor_group.all_gather(stream, all.row_range(batch.share.whole_piece(batch.tokens, piece)),
                              own.row_range(batch.share.own_piece(batch.tokens, piece)));
    });
  }
  return arrivals;
}

void Pass::on_arrival(const Arrivals& arrivals, const PieceWork& work) const {
  for (int piece = 0; piece < batch.share.pieces; ++piece) {
    const Range rows = batch.share.whole_piece(batch.tokens, piece);
    await(arrivals[piece]);
    sink.cover(batch.records, rows.begin);
    work(rows);
  }
  sink.cover(batch.records);
}

Tensor Pass::all_tokens(const Tensor& own) const {
  const Tensor all = room_for_all(own);
  await(start_gather(all, own).back());
  return all;
}

void Pass::sum_terms(const Tensor& own, const Tensor& term, const PieceWork& work) const {
  Event summed;
  int piece = 0;
  on_arrival(Arrivals(batch.share.pieces), [&](Range rows) {
    work(rows);
    if (!own) return;
    const Tensor part = own.row_range(batch.share.own_piece(batch.tokens, piece++));
    summed = start([&](Stream& stream) { tensor_group.reduce_scatter(stream, part, term.row_range(rows)); });
  });
  await(summed);
}

op::ColumnSums Pass::room_for_sums(std::array<int, 2> params, op::Extent extent, int64_t columns) const {
  constexpr int64_t least_rows = 8;
  constexpr int64_t most_parts = 4096;
  const int64_t wanted = std::ranges::count_if(params, [&](int param) { return sink.wants(param); });
  if (wanted == 0 || sink.keeps_records_apart()) return {};
  // A row takes whole warps, and a few parts too many would make a GPU run a second, nearly empty wave.
  const int64_t at_once =
      std::max<int64_t>(1, columns / (extent.cols > 512 ? round_up(extent.cols, 512) : extent.cols));
  const int64_t parts = std::min({ceil_div(extent.rows, least_rows), at_once, most_parts});
  const Tensor both = scratch.take(DType::fp32, parts, wanted * extent.cols);
  return {{sink.wants(params[0]) ? both.col_range({0, extent.cols}) : Tensor{},
           sink.wants(params[1]) ? both.col_range({both.cols - extent.cols, both.cols}) : Tensor{}}};
}

op::SumColumns Pass::first_stage(const op::SumColumns& sum) const {
  constexpr int64_t rows_each = 512;
  const op::Extent extent = sum.extent();
  if (extent.rows <= rows_each || sink.keeps_records_apart()) return sum;
  op::SumColumns first = sum;
  first.out = scratch.take(DType::fp32, ceil_div(extent.rows, rows_each), extent.cols);
  kernels.run(first);
  return {.d_out = first.out};
}

void Pass::add_bias_gradients(const Tensor& d_out, std::initializer_list<std::pair<int, Range>> biases) const {
  if (std::ranges::none_of(biases, [&](const auto& bias) { return sink.wants(bias.first); })) return;
  const Tensor rows = first_stage({.d_out = d_out}).d_out;
  for (const auto& [bias, cols] : biases) sink.add(bias, op::SumColumns{.d_out = rows.col_range(cols)});
}

op::Dropout Pass::dropout(float rate, uint64_t site) const {
  if (!step.dropout || rate == 0) return {};
  return {rate, step.dropout->fork(site), batch.own_serials};
}

}  // namespace trainer
