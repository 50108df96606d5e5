#include "kernels/effort.h"

#include "kernels/traffic.h"

namespace trainer {
namespace {

/// The pairs of a query and a key that it sees. Without the host's boundaries, all sequences count as the longest.
double pairs_of(const Attention& a) {
  if (a.queries.on_host == nullptr)
    return static_cast<double>(a.q.rows * std::min((a.keys.longest + 1) / 2, a.window > 0 ? a.window : INT64_MAX));
  const auto among_first = [&](int64_t keys) {
    const int64_t seen = a.window > 0 ? std::min(keys, a.window) : keys;
    return seen * (seen + 1) / 2 + (keys - seen) * seen;
  };
  int64_t pairs = 0;
  for (int64_t i = 0; i < a.queries.count(); ++i)
    pairs += among_first(a.keys[i].size()) - among_first(a.keys[i].size() - a.queries[i].size());
  return static_cast<double>(pairs);
}

/// The forward pass is two GEMMs over the pairs, and the backward pass five.
Effort attention_effort(const Attention& a, bool is_backward) {
  constexpr int64_t tile = 128;
  const double each_pair = 2 * (is_backward ? 5 : 2) * static_cast<double>(a.q.cols);
  return {.attention_flops = each_pair * pairs_of(a),
          .masked_flops = each_pair * static_cast<double>(a.q.rows * std::min(tile, a.keys.longest)) / 2,
          .head_size = a.head_size,
          .query_bytes = a.q.bytes(),
          .is_backward = is_backward};
}

}  // namespace

Effort effort_of(const Op& op) { return {.memory_bytes = traffic_of(op)}; }

Effort effort_of(const Gemm& gemm) {
  const Tensor& out = gemm.out;
  const GemmOperand& left = gemm.left;
  // The CPU packs each operand before it multiplies, so the three edges count as one that is shorter than any of them.
  const auto inverse = [](int64_t edge) { return 1 / static_cast<double>(std::max<int64_t>(edge, 1)); };
  const int64_t accumulated = gemm.accumulate ? out.bytes() : 0;
  return {.gemm_flops = 2 * static_cast<double>(out.size()) * static_cast<double>(left.cols()),
          .shortest_edge = std::llround(1 / (inverse(out.rows) + inverse(out.cols) + inverse(left.cols()))),
          .memory_bytes = left.matrix.bytes() + gemm.right.matrix.bytes() + out.bytes() + accumulated,
          .in_fp8 = left.matrix.type == DType::e4m3,
          .accumulated_bytes = accumulated};
}

Effort effort_of(const GroupedGemm& grouped) {
  Effort effort = effort_of(grouped.usual());
  effort.gemm_flops *= static_cast<double>(grouped.groups());
  effort.memory_bytes *= grouped.groups();
  effort.accumulated_bytes *= grouped.groups();
  return effort;
}

Effort effort_of(const Attention& attention) { return attention_effort(attention, false); }

Effort effort_of(const AttentionBackward& attention) { return attention_effort(attention.forward, true); }

}  // namespace trainer
