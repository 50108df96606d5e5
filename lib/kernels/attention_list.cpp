#include "kernels/attention_list.h"

#include "base/error.h"

namespace trainer {

void run_attention(const AttentionList& list, const AttentionBackward& work) {
  std::string refusals;
  for (const AttentionBackend& kernel : list) {
    if (kernel.state != AttentionBackend::State::on) continue;
    const Support support = kernel.supports(work);
    if (support) return work.d_out ? kernel.backward(work) : kernel.forward(work.forward);
    refusals.append("; ").append(kernel.name).append(": ").append(support.refusal);
  }
  throw Error("no attention kernel supports this input{}", refusals);
}

}  // namespace trainer
