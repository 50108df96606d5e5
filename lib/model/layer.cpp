#include "model/layer.h"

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

op::Dropout Pass::dropout(float rate, uint64_t site) const {
  if (!step.dropout || rate == 0) return {};
  return {rate, step.dropout->fork(site), batch.own_serials};
}

}  // namespace trainer
