#include "model/mixers/shared_prompts.h"

namespace trainer {

void with_shared_prompts(const Pass& pass, const AttentionBackward& work,
                         const std::function<void(const AttentionBackward&)>& attend) {
  const Batch::Pairs& pairs = pass.batch.pairs;
  if (pairs.count() == 0) return attend(work);
  const int64_t mark = pass.scratch.mark();
  const auto room_like = [&](const Tensor& of) {
    return of ? pass.scratch.take(of.type, pairs.row_of_key.cols, of.cols) : Tensor{};
  };
  AttentionBackward spread = work;
  for (Tensor* operand : {&spread.forward.k, &spread.forward.v}) {
    const Tensor copy = room_like(*operand);
    pass.kernels.run(op::Gather{{}, copy, *operand, pairs.row_of_key});
    *operand = copy;
  }
  spread.d_k = room_like(work.d_k);
  spread.d_v = room_like(work.d_v);
  attend(spread);
  for (const auto gradient : {&AttentionBackward::d_k, &AttentionBackward::d_v}) {
    pass.kernels.run(op::Gather{{}, work.*gradient, spread.*gradient, pairs.key_of_row});
    pass.kernels.run(op::Gather{{}, work.*gradient, spread.*gradient, pairs.second_key_of_row, 0, true});
  }
  pass.scratch.rewind(mark);
}

}  // namespace trainer
