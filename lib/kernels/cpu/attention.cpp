// Attention over the library's GEMM, one tile of queries at a time. A tile meets only the keys that it can see, so
// masked work is skipped and memory is linear in the length.

#include <omp.h>

#include <array>

#include "kernels/cpu/backend.h"

namespace trainer::cpu {
namespace {

constexpr int64_t tile_queries = 128;

/// A thread's working copies. They are dense and fp32, whatever the type and strides of the operands.
struct Workspace {
  Tile q, k, v, out, d_out, d_q, d_k, d_v, scores, gradients;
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
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    for (int64_t first = queries.begin; first < queries.end; first += tile_queries) {
      const Range rows{first, std::min(first + tile_queries, queries.end)};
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

void store(const Tensor& to, const Tensor& from) { drivers().run(op::Combine{.out = to, .x = from}); }

/// Rows begin on cache lines, and not a power of two apart.
Tensor scores_for(Tile& memory, const QueryTile& tile) {
  return memory.shaped(tile.rows.size(), round_up(tile.keys.size(), 32) + 16).col_range({0, tile.keys.size()});
}

}  // namespace

int64_t attention_bytes(const Attention& a) {
  const int64_t keys = a.keys.longest + 48;
  return size_of(DType::fp32) * (4 * (keys + tile_queries) * a.head_size + 2 * tile_queries * keys);
}

void attend(const Attention& a) {
  spread_heads(a, [&](int64_t sequence, int64_t kv_head) {
    Workspace& w = workspace();
    const auto keys_of = [&](Tile& memory, const Tensor& all) {
      const Tensor head = head_of(all, a, a.keys[sequence], kv_head);
      return head.type == DType::fp32 && a.queries[sequence].size() <= tile_queries ? head : memory.copy_of(head);
    };
    const Tensor k = keys_of(w.k, a.k);
    const Tensor v = keys_of(w.v, a.v);
    visit_tiles(a, sequence, kv_head, [&](const QueryTile& tile) {
      const Tensor q = w.q.copy_of(head_of(a.q, a, tile.rows, tile.head));
      const Tensor scores = scores_for(w.scores, tile);
      const Tensor out = w.out.shaped(q.rows, q.cols);
      multiply({scores, {q}, transposed(k.row_range(tile.keys)), false, a.scale()});
      drivers().softmax({{}, scores, tile.mask, &a.log_sums.at<float>(tile.head, tile.rows.begin), w.per_query.data()});
      multiply({out, {scores}, {v.row_range(tile.keys)}});
      for (int64_t row = 0; row < out.rows; ++row) {
        const float reciprocal = w.per_query[row];
#pragma omp simd
        for (int64_t col = 0; col < out.cols; ++col) out.at<float>(row, col) *= reciprocal;
      }
      store(head_of(a.out, a, tile.rows, tile.head), out);
    });
  });
}

void attend_backward(const AttentionBackward& backward) {
  const Attention& a = backward.forward;
  spread_heads(a, [&](int64_t sequence, int64_t kv_head) {
    Workspace& w = workspace();
    const Tensor k = w.k.copy_of(head_of(a.k, a, a.keys[sequence], kv_head));
    const Tensor v = w.v.copy_of(head_of(a.v, a, a.keys[sequence], kv_head));
    const Tensor d_k = w.d_k.shaped(k.rows, k.cols);
    const Tensor d_v = w.d_v.shaped(v.rows, v.cols);
    store(d_k, {});
    store(d_v, {});
    visit_tiles(a, sequence, kv_head, [&](const QueryTile& tile) {
      const Tensor q = w.q.copy_of(head_of(a.q, a, tile.rows, tile.head));
      const Tensor out = w.out.copy_of(head_of(a.out, a, tile.rows, tile.head));
      const Tensor d_out = w.d_out.copy_of(head_of(backward.d_out, a, tile.rows, tile.head));
      for (int64_t row = 0; row < out.rows; ++row) {
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t col = 0; col < out.cols; ++col) dot += out.at<float>(row, col) * d_out.at<float>(row, col);
        w.per_query[row] = dot;
      }
      const Tensor scores = scores_for(w.scores, tile);
      const Tensor gradients = scores_for(w.gradients, tile);
      const Tensor d_q = w.d_q.shaped(q.rows, q.cols);
      multiply({scores, {q}, transposed(k.row_range(tile.keys)), false, a.scale()});
      multiply({gradients, {d_out}, transposed(v.row_range(tile.keys))});
      const float* log_sums = &a.log_sums.at<float>(tile.head, tile.rows.begin);
      drivers().softmax_backward({{}, scores, gradients, tile.mask, log_sums, w.per_query.data()});
      multiply({d_v.row_range(tile.keys), transposed(scores), {d_out}, true});
      multiply({d_k.row_range(tile.keys), transposed(gradients), {q}, true, a.scale()});
      multiply({d_q, {gradients}, {k.row_range(tile.keys)}, false, a.scale()});
      store(head_of(backward.d_q, a, tile.rows, tile.head), d_q);
    });
    store(head_of(backward.d_k, a, a.keys[sequence], kv_head), d_k);
    store(head_of(backward.d_v, a, a.keys[sequence], kv_head), d_v);
  });
}

}  // namespace trainer::cpu
