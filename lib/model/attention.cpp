#include "model/attention.h"

#include "model/shared_prompts.h"

namespace trainer {
namespace {

/// The saved tensors. `saved_qk` is Q and K as attention reads them: a part of the input, unless they are normed.
enum { log_sums, saved_qk, q_statistics, k_statistics };

/// A forward pass, unless the work has a `d_out`. The workspace is scratch that the next kernel may use again.
void attend(const Pass& pass, const AttentionBackward& given) {
  with_shared_prompts(pass, given, [&](AttentionBackward work) {
    const int64_t mark = pass.scratch.mark();
    work.forward.workspace = pass.scratch.take(DType::uint8, 1, pass.kernels.workspace_bytes(work));
    pass.scratch.rewind(mark);
    work.d_out ? pass.kernels.attend_backward(work) : pass.kernels.attend(work.forward);
  });
}

}  // namespace

Range SelfAttention::span(int which) const {
  if (which == 0) return {0, heads * head_size};
  return Range{0, kv_heads * head_size}.shifted((heads + (which - 1) * kv_heads) * head_size);
}

std::vector<Tensor> SelfAttention::carve(const Pass& pass, const Tensor& qkv) const {
  const Tensor sums = pass.saved.take(DType::fp32, heads, qkv.rows);
  if (!q_norm) return {sums, qkv.col_range({0, span(1).end})};
  return {sums, pass.saved.take(qkv.type, qkv.rows, span(1).end),
          q_norm.take_statistics(pass.saved, qkv.rows, span(0).size()),
          k_norm.take_statistics(pass.saved, qkv.rows, span(1).size())};
}

Attention SelfAttention::describe(const Pass& pass, const Activations& a) const {
  return {.q = a.saved[saved_qk].col_range(span(0)),
          .k = a.saved[saved_qk].col_range(span(1)),
          .v = a.in.col_range(span(2)),
          .out = a.out,
          .log_sums = a.saved[log_sums],
          .queries = pass.batch.sequences,
          .keys = pass.batch.keys,
          .head_size = head_size,
          .window = window};
}

void SelfAttention::rotate(const Pass& pass, const Tensor& qk, float direction, const Tensor& k_bias) const {
  if (!rotates) return;
  pass.kernels.run(op::Rotate{{},
                              qk,
                              pass.step.rotary_table,
                              pass.batch.positions,
                              static_cast<int>(heads + kv_heads),
                              static_cast<int>(head_size),
                              direction,
                              k_bias});
}

void SelfAttention::forward(const Pass& pass, const Activations& a, float* /*amax*/) const {
  // Where K's bias is neither normed nor rotated, it adds the same to all of a query's scores, and is left out.
  // Training lets it drift: Pythia's is 50 times the keys' spread, which 16 bits cannot hold beside it.
  const Tensor rotated_bias = k_norm ? Tensor{} : pass.weight(biases[1]);
  for (int which = 0; which < 3; ++which) {
    if (biases[which] < 0 || (which == 1 && rotated_bias)) continue;
    const Tensor part = a.in.col_range(span(which));
    pass.kernels.run(op::Combine{.out = part, .x = part, .bias = pass.weight(biases[which])});
  }
  if (q_norm) {
    pass.kernels.run(
        q_norm.forward(pass, a.in.col_range(span(0)), a.saved[q_statistics], a.saved[saved_qk].col_range(span(0))));
    pass.kernels.run(
        k_norm.forward(pass, a.in.col_range(span(1)), a.saved[k_statistics], a.saved[saved_qk].col_range(span(1))));
  }
  rotate(pass, a.saved[saved_qk], 1, rotated_bias);

  Attention attention = describe(pass, a);
  if (pass.batch.hooks != nullptr) pass.batch.hooks->on_attention(pass.batch, block, attention);
  attend(pass, {attention});
}

void SelfAttention::backward(const Pass& pass, const Activations& a, const Tensor& d_out, const Tensor& d_qkv,
                             float* amax) const {
  const Tensor d_qk = q_norm ? pass.temporary(span(1).end) : d_qkv.col_range({0, span(1).end});
  attend(pass, {describe(pass, a), d_out, d_qk.col_range(span(0)), d_qk.col_range(span(1)), d_qkv.col_range(span(2))});
  rotate(pass, d_qk, -1);
  if (q_norm) {
    const auto through = [&](const Normalizer& norm, const Tensor& statistics, Range cols) {
      norm.backward(pass, a.in.col_range(cols), statistics, d_qk.col_range(cols), {}, d_qkv.col_range(cols));
    };
    through(q_norm, a.saved[q_statistics], span(0));
    through(k_norm, a.saved[k_statistics], span(1));
  }
  pass.add_bias_gradients(d_qkv, {{biases[0], span(0)}, {biases[1], span(1)}, {biases[2], span(2)}});
  if (amax != nullptr) pass.kernels.run(op::Amax{{}, d_qkv, amax});
}

}  // namespace trainer
