#include "model/layer.h"

namespace trainer {

Event Pass::start(const std::function<void(Stream&)>& collective) const {
  if (!splits_tokens()) return {};
  exchange.follow(kernels.stream());
  collective(exchange);
  return exchange.record();
}

std::pair<Tensor, Event> Pass::start_gather(const Tensor& own) const {
  const Tensor all = term_for(own);
  return {all, start([&](Stream& stream) { tensor_group.all_gather(stream, all, own); })};
}

Tensor Pass::all_tokens(const Tensor& own) const {
  const auto [all, arrival] = start_gather(own);
  await(arrival);
  return all;
}

Event Pass::start_sum(const Tensor& own, const Tensor& term) const {
  return start([&](Stream& stream) { tensor_group.reduce_scatter(stream, own, term); });
}

op::Dropout Pass::dropout(float rate, uint64_t site, Range tokens) const {
  if (!step.dropout || rate == 0) return {};
  return {rate, step.dropout->fork(site), batch.serials.col_range(tokens)};
}

}  // namespace trainer
