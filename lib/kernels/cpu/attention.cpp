// Attention as matrix products, one tile of queries at a time. A tile meets only the keys that it can see, so
// masked work is skipped and memory is linear in the length.

#include <omp.h>

#include <array>
#include <cstring>

#include "kernels/cpu/backend.h"

namespace trainer::cpu {
namespace {

constexpr int64_t tile_queries = 128;  ///< at most
constexpr int64_t block_keys = 512;    ///< whose scores stay in the second-level cache through the backward pass

/// Whether this thread has a head to itself. If not, the GEMM library's threads share each product.
bool works_alone() { return omp_in_parallel() != 0 || omp_get_max_threads() == 1; }

void multiply_tiles(const Product& product) {
  const bool suits = works_alone() && !product.right.transposed && product.out.rows > 1;
  (suits ? drivers().multiply_in_place : multiply)(product);
}

/// A thread's working copies. They are dense and fp32, whatever the type and strides of the operands.
struct Workspace {
  Tile q, k, v, out, d_out, d_q, d_k, d_v, k_transposed, v_transposed, scores, gradients;
  std::array<float, tile_queries> per_query{};
};

Workspace& workspace() {
  thread_local Workspace mine;
  return mine;
}

Tensor head_of(const Tensor& tensor, const Attention& attention, Range rows, int64_t head) {
  return tensor.row_range(rows).col_range(Range{0, attention.head_size}.shifted(head * attention.head_size));
}

/// Some queries of one head of one sequence, and the keys that they see.
struct QueryTile {
  int64_t head;
  Range rows;  ///< among all queries
  Range keys;  ///< within the sequence
  op::CausalMask mask;
};

template <class Visit>
void visit_tiles(const Attention& attention, int64_t sequence, int64_t kv_head, Visit visit) {
  const Range queries = attention.queries[sequence];
  const int64_t keys = attention.keys[sequence].size();
  const int64_t window = attention.window > 0 ? attention.window : keys;
  const int64_t group = attention.heads() / attention.kv_heads();
  // A smaller tile has less that is masked, and a larger one reads the keys less often.
  const int64_t size = !works_alone() ? tile_queries : keys > 1024 ? 96 : 48;
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    for (int64_t first = queries.begin; first < queries.end; first += size) {
      const Range rows{first, std::min(first + size, queries.end)};
      const int64_t position = keys - (queries.end - first);
      const Range seen{std::max<int64_t>(0, position + 1 - window), position + rows.size()};
      visit(QueryTile{head, rows, seen, {position - seen.begin, window}});
    }
  }
}

/// Gives each thread whole heads where that keeps all threads busy, and otherwise lets them share each product.
template <class Task>
void spread_heads(const Attention& attention, Task task) {
  const int64_t kv_heads = attention.kv_heads();
  const int64_t tasks = attention.queries.count() * kv_heads;
  const int threads = omp_get_max_threads();
  if (threads == 1 || (tasks % threads != 0 && tasks < 4 * threads)) {
    for (int64_t i = 0; i < tasks; ++i) task(i / kv_heads, i % kv_heads);
    return;
  }
#pragma omp parallel for schedule(dynamic)
  for (int64_t i = 0; i < tasks; ++i) task(i / kv_heads, i % kv_heads);
}

void store(const Tensor& head, const Tensor& copy) { drivers().step(op::StoreHead{{}, head, copy}); }

}  // namespace

int64_t attention_bytes(const Attention& a) {
  const int64_t keys = a.keys.longest + 48;
  return size_of(DType::fp32) * ((6 * keys + 4 * tile_queries) * a.head_size + tile_queries * (keys + block_keys));
}

void attend(const Attention& a) {
  spread_heads(a, [&](int64_t sequence, int64_t kv_head) {
    Workspace& w = workspace();
    // Generation has one query, for which copying the keys would cost more than it gains.
    const bool in_place = a.k.type == DType::fp32 && a.queries[sequence].size() == 1;
    const Tensor k = head_of(a.k, a, a.keys[sequence], kv_head);
    const Tensor own_v = head_of(a.v, a, a.keys[sequence], kv_head);
    const Factor k_transposed = in_place ? transposed(k) : Factor{w.k_transposed.transpose_of(k)};
    const Tensor v = in_place ? own_v : w.v.copy_of(own_v);
    visit_tiles(a, sequence, kv_head, [&](const QueryTile& tile) {
      const Tensor q = w.q.copy_of(head_of(a.q, a, tile.rows, tile.head));
      const Tensor scores = w.scores.staggered(q.rows, tile.keys.size());
      const Tensor out = w.out.shaped(q.rows, q.cols);
      multiply_tiles({scores, {q}, k_transposed.part({0, q.cols}, tile.keys), false, a.scale()});
      drivers().step(
          op::Softmax{{}, scores, tile.mask, &a.log_sums.at<float>(tile.head, tile.rows.begin), w.per_query.data()});
      multiply_tiles({out, {scores}, {v.row_range(tile.keys)}});
      drivers().step(op::StoreHead{{}, head_of(a.out, a, tile.rows, tile.head), out, w.per_query.data()});
    });
  });
}

void attend_backward(const AttentionBackward& backward) {
  const Attention& a = backward.forward;
  spread_heads(a, [&](int64_t sequence, int64_t kv_head) {
    Workspace& w = workspace();
    const Tensor k = w.k.copy_of(head_of(a.k, a, a.keys[sequence], kv_head));
    const Tensor k_transposed = w.k_transposed.transpose_of(k);
    const Tensor v_transposed = w.v_transposed.transpose_of(head_of(a.v, a, a.keys[sequence], kv_head));
    const Tensor d_k = w.d_k.shaped(k.rows, k.cols);
    const Tensor d_v = w.d_v.shaped(k.rows, k.cols);
    for (const Tensor& sum : {d_k, d_v}) std::memset(sum.data, 0, sum.bytes());
    visit_tiles(a, sequence, kv_head, [&](const QueryTile& tile) {
      const Tensor q = w.q.copy_of(head_of(a.q, a, tile.rows, tile.head));
      const Tensor out = w.out.copy_of(head_of(a.out, a, tile.rows, tile.head));
      const Tensor d_out = w.d_out.copy_of(head_of(backward.d_out, a, tile.rows, tile.head));
      drivers().step(op::ExpectGradients{{}, out, d_out, w.per_query.data()});
      const Tensor d_q = w.d_q.shaped(q.rows, q.cols);
      const float* log_sums = &a.log_sums.at<float>(tile.head, tile.rows.begin);
      for (int64_t done = 0; done < tile.keys.size(); done += block_keys) {
        const Range keys = Range{done, done + block_keys}.shifted(tile.keys.begin).overlap(tile.keys);
        const Tensor scores = w.scores.staggered(q.rows, keys.size());
        const Tensor gradients = w.gradients.staggered(q.rows, keys.size());
        multiply_tiles({scores, {q}, {k_transposed.col_range(keys)}, false, a.scale()});
        multiply_tiles({gradients, {d_out}, {v_transposed.col_range(keys)}});
        const op::CausalMask mask{tile.mask.diagonal - done, tile.mask.window};
        drivers().step(op::SoftmaxBackward{{}, scores, gradients, mask, log_sums, w.per_query.data()});
        multiply_tiles({d_v.row_range(keys), transposed(scores), {d_out}, true});
        multiply_tiles({d_k.row_range(keys), transposed(gradients), {q}, true, a.scale()});
        multiply_tiles({d_q, {gradients}, {k.row_range(keys)}, done > 0, a.scale()});
      }
      store(head_of(backward.d_q, a, tile.rows, tile.head), d_q);
    });
    store(head_of(backward.d_k, a, a.keys[sequence], kv_head), d_k);
    store(head_of(backward.d_v, a, a.keys[sequence], kv_head), d_v);
  });
}

}  // namespace trainer::cpu
