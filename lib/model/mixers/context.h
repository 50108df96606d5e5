#pragma once

#include <functional>

#include "families/architecture.h"
#include "model/layer.h"

/// Context parallelism. Each rank of a context group has a run of the tokens, with all the heads. Around attention an
/// all-to-all trades that for all the tokens, with some of the heads.
namespace trainer {

/// The degrees that divide the query heads of a tensor rank, in order.
std::vector<int> context_degrees(const Architecture& model, int tensor_degree);

/// Some of a context rank's query heads, which travel and attend together.
struct HeadGroup {
  Range heads;
  int64_t kv_heads;  ///< a head that several groups or ranks read goes to each, and may come twice to one
};

/// Divides what one of `share.ranks` gets of `heads` into at most `share.head_groups` groups, the largest first.
std::vector<HeadGroup> head_groups(int64_t heads, int64_t kv_heads, const ContextShare& share);

/// Sums what each context rank found of its own rows, between two pieces of the compute stream's work.
void sum_over_context(const Pass& pass, const Tensor& terms);

/// Does `work`, whose tensors have this rank's rows, by calls of `attend` with all rows and a group of heads. One group
/// travels while another attends. `attend` gives back the scratch that it takes.
///
/// Nothing is saved in the other arrangement but `log_sums`, so the backward pass exchanges its inputs again.
void over_whole_sequences(const Pass& pass, const AttentionBackward& work,
                          const std::function<void(const AttentionBackward&)>& attend);

}  // namespace trainer
