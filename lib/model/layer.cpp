#include "model/layer.h"

namespace trainer {

Tensor Pass::all_tokens(const Tensor& own) const {
  const Tensor all = term_for(own);
  tensor_group.all_gather(kernels.stream(), all, own);
  return all;
}

op::Dropout Pass::dropout(float rate, uint64_t site, Range tokens) const {
  if (!step.dropout || rate == 0) return {};
  return {rate, step.dropout->fork(site), batch.serials.col_range(tokens)};
}

}  // namespace trainer
