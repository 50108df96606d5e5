#include "model/ends.h"

namespace trainer {
namespace {

constexpr uint64_t embedding_site = 0;

}  // namespace

void Embedding::forward(const Pass& pass, const Tensor& /*x*/, const Tensor& y) const {
  if (!y) return;
  const Tensor term = pass.term_for(y);
  pass.kernels.run(op::Gather{{}, term, pass.weight(tokens.weight), pass.batch.ids, tokens.first});
  if (positions.weight >= 0) {
    pass.kernels.run(op::Gather{{}, term, pass.weight(positions.weight), pass.batch.positions, positions.first, true});
  }
  pass.await(pass.start_sum(y, term));
  if (const op::Dropout mask = pass.dropout(dropout, embedding_site, pass.own_tokens()); mask.rate > 0) {
    pass.kernels.run(op::Combine{.out = y, .x = y, .dropout = mask});
  }
}

void Embedding::backward(const Pass& pass, const Tensor& /*x*/, const Tensor& d_y, const Tensor& /*d_x*/) const {
  Tensor d_sum = pass.all_tokens(d_y);
  if (const op::Dropout mask = pass.dropout(dropout, embedding_site, {0, pass.batch.tokens}); mask.rate > 0) {
    const Tensor d_dropped = d_sum;
    d_sum = pass.temporary(d_y.cols);
    pass.kernels.run(op::Combine{.out = d_sum, .x = d_dropped, .dropout = mask});
  }
  pass.sink.add(tokens.weight, op::Scatter{.x = d_sum, .groups = pass.batch.by_id, .first = tokens.first});
  pass.sink.add(positions.weight, op::Scatter{.x = d_sum, .groups = pass.batch.by_position, .first = positions.first});
}

/// Returns each token's log-sum and loss, and adds the losses to the step's.
Tensor Head::join(const Pass& pass, const op::Logits& logits) const {
  const int64_t rows = logits.values.rows;
  const int rank = pass.tensor_group.rank();
  const Tensor summaries = pass.scratch.take(DType::fp32, pass.tensor_group.size(), 2 * rows);
  const Tensor mine = summaries.row_range({rank, rank + 1}).reshaped(rows, 2);
  const Tensor joined = pass.scratch.take(DType::fp32, rows, 2);
  pass.kernels.run(op::SummarizeLogits{{}, logits, mine});
  pass.await(pass.start([&](Stream& stream) { pass.tensor_group.all_gather(stream, summaries, mine); }));
  pass.kernels.run(op::JoinSummaries{{}, summaries, joined});
  if (rank == 0) pass.kernels.run(op::Sum{.x = joined.col_range({1, 2}), .out = &pass.step.state->loss_sum});
  return joined;
}

void Head::score(const Pass& pass, const Tensor& normed, Goal goal, const Tensor& d_normed) const {
  const Batch& batch = pass.batch;
  const DType type = pass.step.type;
  const int64_t count = batch.scored.cols;
  const Tensor hidden = pass.scratch.take(type, count, norm.width);
  const Tensor d_hidden = d_normed ? pass.scratch.take(type, count, norm.width) : Tensor{};
  pass.kernels.run(op::Gather{{}, hidden, normed, batch.scored});

  // Rows begin on cache lines, which GEMM libraries need for their fastest kernels.
  const int64_t stride = round_up(ceil_div(vocabulary, pass.tensor_group.size()), 64);
  // Logits are fp32 in any precision. Pythia's lie near 1,000, where bf16 would round them to multiples of 8.
  const bool narrows = goal == Goal::gradients && type != DType::fp32;
  const int64_t each = size_of(DType::fp32) + (narrows ? size_of(type) : 0);
  const int64_t fitting = std::max<int64_t>(1, pass.step.logit_bytes / (stride * each));
  const int64_t size = fitting < 128 ? fitting : fitting / 128 * 128;
  const auto chunk = [&](DType of) {
    return pass.scratch.take(of, std::min(count, size), stride).col_range({0, projection.width()});
  };
  const Tensor buffer = chunk(DType::fp32);
  const Tensor d_buffer = narrows ? chunk(type) : buffer;
  const int64_t mark = pass.scratch.mark();
  for (int64_t begin = 0; begin < count; begin += size) {
    const Range rows{begin, std::min(begin + size, count)};
    const Tensor serials = batch.scored_serials.col_range(rows);
    const op::Logits logits{buffer.row_range({0, rows.size()}), pass.weight(bias), batch.targets.col_range(rows),
                            first};
    projection.forward(pass, hidden.row_range(rows), serials, logits.values);
    const Tensor joined = join(pass, logits);
    if (goal == Goal::gradients) {
      pass.kernels.run(
          op::CrossEntropyBackward{{}, logits, joined, pass.step.target_weight, &pass.step.state->loss_scale});
      const Tensor d_logits = d_buffer.row_range({0, rows.size()});
      pass.kernels.copy(d_logits, logits.values);
      projection.backward(pass, hidden.row_range(rows), serials, d_logits, d_hidden.row_range(rows));
      pass.sink.add(bias, op::SumColumns{.d_out = logits.values});
      pass.sink.settle(pass.kernels, pass.views);
    }
    pass.scratch.rewind(mark);
  }
  if (d_normed) pass.kernels.run(op::Gather{{}, d_normed, d_hidden, batch.score_of_row});
}

void Head::forward(const Pass& pass, const Tensor& x, const Tensor& /*y*/) const {
  const Tensor normed = pass.temporary(norm.width);
  const Tensor statistics = norm.take_statistics(pass.scratch, normed.rows, norm.width);
  pass.kernels.run(norm.forward(pass, pass.all_tokens(x), statistics, normed));
  if (pass.batch.decoding == nullptr) return score(pass, normed, Goal::loss, {});

  const Tensor logits = pass.scratch.take(DType::fp32, 1, vocabulary);
  projection.forward(pass, normed.row_range({normed.rows - 1, normed.rows}), {}, logits);
  pass.kernels.run(op::Combine{.out = pass.batch.decoding->logits, .x = logits, .bias = pass.weight(bias)});
}

void Head::backward(const Pass& pass, const Tensor& x, const Tensor& /*d_y*/, const Tensor& d_x) const {
  const Tensor input = pass.all_tokens(x);
  const Tensor normed = pass.temporary(norm.width);
  const Tensor statistics = norm.take_statistics(pass.scratch, normed.rows, norm.width);
  pass.kernels.run(norm.forward(pass, input, statistics, normed));

  // The scored rows are copied out first, so their gradients can take the place of the normed ones.
  const Tensor d_normed = d_x || norm.is_trained(pass.sink) ? normed : Tensor{};
  score(pass, normed, Goal::gradients, d_normed);
  const Tensor term = pass.term_for(d_x);
  norm.backward(pass, input, statistics, d_normed, {}, term);
  if (d_x) pass.d_x_ready = pass.start_sum(d_x, term);
}

}  // namespace trainer
