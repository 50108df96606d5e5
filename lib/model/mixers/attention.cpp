#include "model/mixers/attention.h"

#include "model/mixers/context.h"
#include "model/mixers/shared_prompts.h"

namespace trainer {
namespace {

/// The saved tensors. All but the first may be absent.
enum { log_sums, saved_normed, saved_exchanged, q_statistics, k_statistics };

Tensor equal_part(const Tensor& all, int64_t parts, int64_t index) {
  return all.col_range(Range{0, all.cols / parts}.shifted(index * (all.cols / parts)));
}

/// A forward pass, unless the work has a `d_out`. The workspace is scratch that the next kernel may use again.
void attend(const Pass& pass, const AttentionBackward& given) {
  const auto launch = [&](AttentionBackward work) {
    const int64_t mark = pass.scratch.mark();
    work.forward.workspace = pass.scratch.take(DType::uint8, 1, pass.kernels.workspace_bytes(work));
    pass.scratch.rewind(mark);
    work.d_out ? pass.kernels.attend_backward(work) : pass.kernels.attend(work.forward);
  };
  over_whole_sequences(pass, given, [&](const AttentionBackward& whole) { with_shared_prompts(pass, whole, launch); });
}

}  // namespace

/// Where the values, or their gradients, lie on the way from the projection to the attention kernel. A whole norm
/// comes before the exchange, and a head's after it.
struct SelfAttention::Stages {
  std::array<Tensor, 2> before_norm, after_norm;          ///< Q and K
  std::array<Tensor, 2> before_exchange, after_exchange;  ///< K and V
  Tensor q, k, v;
};

Range SelfAttention::span(int which) const {
  if (which == 0) return {0, heads * head_size};
  const int64_t width = kv_heads * head_size / sharers;
  return Range{0, width}.shifted(heads * head_size + (which - 1) * width);
}

int64_t SelfAttention::normed_width() const { return norms_are_whole ? span(1).end : (heads + kv_heads) * head_size; }

SelfAttention::Stages SelfAttention::stages(const Tensor& projected, const Tensor& normed,
                                            const Tensor& exchanged) const {
  Stages s{.q = projected.col_range(span(0)), .k = projected.col_range(span(1)), .v = projected.col_range(span(2))};
  const auto through_norms = [&] {
    s.before_norm = {s.q, s.k};
    s.after_norm = {s.q = normed.col_range(span(0)), s.k = normed.col_range({span(0).end, normed.cols})};
  };
  if (normed && norms_are_whole) through_norms();
  if (exchanged) {
    s.before_exchange = {s.k, s.v};
    s.after_exchange = {s.k = equal_part(exchanged, 2, 0), s.v = equal_part(exchanged, 2, 1)};
  }
  if (normed && !norms_are_whole) through_norms();
  return s;
}

std::vector<Tensor> SelfAttention::carve(const Pass& pass, const Tensor& qkv) const {
  std::vector<Tensor> saved(k_statistics + 1);
  saved[log_sums] = pass.saved.take(DType::fp32, heads, qkv.rows);
  if (sharers > 1) saved[saved_exchanged] = pass.saved.take(qkv.type, qkv.rows, 2 * head_size);
  if (norms[0].empty()) return saved;
  saved[saved_normed] = pass.saved.take(qkv.type, qkv.rows, normed_width());
  saved[q_statistics] = norms[0].front().take_statistics(pass.saved, qkv.rows, span(0).size());
  saved[k_statistics] = norms[1].front().take_statistics(pass.saved, qkv.rows, normed_width() - span(0).size());
  return saved;
}

Attention SelfAttention::describe(const Pass& pass, const Activations& a, const Stages& values) const {
  return {.q = values.q,
          .k = values.k,
          .v = values.v,
          .out = a.out,
          .log_sums = a.saved[log_sums],
          .queries = pass.batch.sequences,
          .keys = pass.batch.keys,
          .head_size = head_size,
          .window = window,
          .query_scale = query_scale,
          .soft_cap = soft_cap};
}

/// The backward pass, given `gradients`.
void SelfAttention::normalize(const Pass& pass, const Activations& a, const Stages& values,
                              const Stages* gradients) const {
  std::array<float*, 2> row_means{};
  if (norms_are_whole && pass.splits_tokens()) {
    const Tensor both = pass.scratch.take(DType::fp32, 2, a.in.rows);
    for (int which = 0; which < 2; ++which) {
      const Normalizer& norm = norms[which].front();
      const Tensor& x = values.before_norm[which];
      row_means[which] = reinterpret_cast<float*>(both.address(which));
      pass.kernels.run(op::DotRows{.a = x,
                                   .b = gradients != nullptr ? gradients->after_norm[which] : x,
                                   .weight = gradients != nullptr ? pass.weight(norm.weight) : Tensor{},
                                   .out = row_means[which],
                                   .scale = 1 / static_cast<float>(x.cols * pass.tensor_group.size()),
                                   .weight_offset = norm.weight_offset});
    }
    pass.await(pass.start([&](Stream& stream) { pass.tensor_group.all_reduce(stream, both); }));
  }
  for (int which = 0; which < 2; ++which) {
    const int64_t count = std::ssize(norms[which]);
    const Tensor& all_statistics = a.saved[q_statistics + which];
    for (int64_t i = 0; i < count; ++i) {
      const auto own = [&](const std::array<Tensor, 2>& stage) { return equal_part(stage[which], count, i); };
      const Normalizer& norm = norms[which][i];
      const Tensor statistics = all_statistics.row_range(even_part(all_statistics.rows, count, i));
      if (gradients != nullptr) {
        norm.backward(pass, own(values.before_norm), statistics, own(gradients->after_norm), {},
                      own(gradients->before_norm), row_means[which]);
        continue;
      }
      op::Normalize kernel = norm.forward(pass, own(values.before_norm), statistics, own(values.after_norm));
      kernel.row_means = row_means[which];
      pass.kernels.run(kernel);
    }
  }
}

/// The whole tensor group takes part, which spares a group for each key head: K and V are narrow wherever this runs.
void SelfAttention::exchange(const Pass& pass, const Stages& stages, bool is_forward) const {
  Group& group = pass.tensor_group;
  const int64_t tokens = stages.q.rows;
  const int64_t mark = pass.scratch.mark();
  const Tensor all = pass.scratch.take(stages.q.type, group.size() * tokens, 2 * span(1).size());
  const auto of_rank = [&](int64_t rank) { return all.row_range(Range{0, tokens}.shifted(rank * tokens)); };
  const Tensor own = of_rank(group.rank());
  const auto copy = [&](const Tensor& later, const Tensor& earlier) {
    is_forward ? pass.kernels.copy(later, earlier) : pass.kernels.copy(earlier, later);
  };
  const auto copy_own = [&] {
    for (int which = 0; which < 2; ++which) copy(equal_part(own, 2, which), stages.before_exchange[which]);
  };
  const auto copy_sharers = [&] {
    for (int64_t i = 0; i < 2 * sharers; ++i) {
      copy(equal_part(stages.after_exchange[i % 2], sharers, i / 2),
           equal_part(of_rank(group.rank() / sharers * sharers + i / 2), 2, i % 2));
    }
  };
  if (is_forward) {
    copy_own();
    pass.await(pass.start([&](Stream& stream) { group.all_gather(stream, all, own); }));
    copy_sharers();
  } else {
    pass.kernels.zero(all);
    copy_sharers();
    pass.await(pass.start([&](Stream& stream) { group.reduce_scatter(stream, own, all); }));
    copy_own();
  }
  pass.scratch.rewind(mark);
}

void SelfAttention::rotate(const Pass& pass, const Stages& stages, float direction, const Tensor& k_bias) const {
  if (rotary.empty()) return;
  const auto run = [&](const Tensor& x, const Tensor& bias) {
    pass.kernels.run(
        op::Rotate{{},
                   x,
                   (pass.batch.rotary_table ? pass.batch.rotary_table : pass.step.rotary_table).col_range(rotary),
                   pass.batch.positions,
                   static_cast<int>(x.cols / head_size),
                   static_cast<int>(head_size),
                   direction,
                   bias});
  };
  if (Tensor both = stages.q; append_columns(both, stages.k)) return run(both, k_bias);
  run(stages.q, {});
  run(stages.k, k_bias);
}

void SelfAttention::forward(const Pass& pass, const Activations& a, float* /*amax*/) const {
  // Where K's bias is neither normed nor rotated, it adds the same to all of a query's scores, and is left out.
  // Training lets it drift: Pythia's is 50 times the keys' spread, which 16 bits cannot hold beside it.
  const bool spares_bias = norms[1].empty() && soft_cap == 0 && sharers == 1;
  for (int which = 0; which < 3; ++which) {
    if (biases[which] < 0 || (which == 1 && spares_bias)) continue;
    const Tensor part = a.in.col_range(span(which));
    pass.kernels.run(op::Combine{.out = part, .x = part, .bias = pass.weight(biases[which])});
  }
  const Stages values = stages(a.in, a.saved[saved_normed], a.saved[saved_exchanged]);
  if (norms_are_whole) normalize(pass, a, values, nullptr);
  if (sharers > 1) exchange(pass, values, true);
  if (!norms_are_whole) normalize(pass, a, values, nullptr);
  rotate(pass, values, 1, spares_bias ? pass.weight(biases[1]) : Tensor{});

  Attention attention = describe(pass, a, values);
  if (pass.batch.hooks != nullptr) pass.batch.hooks->on_attention(pass.batch, block, attention);
  attend(pass, {attention});
}

void SelfAttention::backward(const Pass& pass, const Activations& a, const Tensor& d_out, const Tensor& d_qkv,
                             float* amax) const {
  const auto like = [&](int saved) { return a.saved[saved] ? pass.temporary(a.saved[saved].cols) : Tensor{}; };
  const Tensor d_normed = like(saved_normed);
  const Stages values = stages(a.in, a.saved[saved_normed], a.saved[saved_exchanged]);
  const Stages gradients = stages(d_qkv, d_normed, like(saved_exchanged));
  attend(pass, {describe(pass, a, values), d_out, gradients.q, gradients.k, gradients.v});
  rotate(pass, gradients, -1);
  if (!norms_are_whole) normalize(pass, a, values, &gradients);
  if (sharers > 1) exchange(pass, gradients, false);
  if (norms_are_whole) normalize(pass, a, values, &gradients);
  pass.add_bias_gradients(d_qkv, {{biases[0], span(0)}, {biases[1], span(1)}, {biases[2], span(2)}});
  if (amax != nullptr) pass.kernels.run(op::Amax{{}, d_qkv, amax});
}

}  // namespace trainer
