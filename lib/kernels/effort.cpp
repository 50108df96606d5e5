#include "kernels/effort.h"

#include "kernels/traffic.h"

namespace trainer {
namespace {

/// The pairs of a query and a key that it sees. A rehearsal knows only the longest sequence, and counts whole tiles.
double pairs_of(const Attention& a) {
  if (a.queries.on_host == nullptr) {
    return static_cast<double>(a.q.rows * std::min(a.keys.longest / 2 + 64, a.window > 0 ? a.window + 128 : INT64_MAX));
  }
  const auto among_first = [&](int64_t keys) {
    const int64_t seen = a.window > 0 ? std::min(keys, a.window) : keys;
    return seen * (seen + 1) / 2 + (keys - seen) * seen;
  };
  int64_t pairs = 0;
  for (int64_t i = 0; i < a.queries.count(); ++i)
    pairs += among_first(a.keys[i].size()) - among_first(a.keys[i].size() - a.queries[i].size());
  return static_cast<double>(pairs);
}

}  // namespace

Effort effort_of(const Op& op) { return {.memory_bytes = traffic_of(op)}; }

Effort effort_of(const Product& product) {
  const Tensor& out = product.out;
  const Factor& left = product.left;
  // Each operand's traffic slows a product down, so the three edges count as one that is shorter than any of them.
  const auto inverse = [](int64_t edge) { return 1 / static_cast<double>(std::max<int64_t>(edge, 1)); };
  return {.product_flops = 2 * static_cast<double>(out.size()) * static_cast<double>(left.cols()),
          .shortest_edge = std::llround(1 / (inverse(out.rows) + inverse(out.cols) + inverse(left.cols()))),
          .in_fp8 = left.matrix.type == DType::e4m3};
}

Effort effort_of(const Attention& attention) {
  return {.attention_flops = 4 * static_cast<double>(attention.q.cols) * pairs_of(attention)};
}

Effort effort_of(const AttentionBackward& attention) {
  return {.attention_flops = 2.5 * effort_of(attention.forward).attention_flops};
}

}  // namespace trainer
