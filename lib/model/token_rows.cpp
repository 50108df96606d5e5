#include "model/token_rows.h"

namespace trainer {

std::vector<TokenRun> runs_of(std::span<const int64_t> tokens, Range among) {
  std::vector<TokenRun> runs;
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    const int64_t id = tokens[row];
    if (id < among.begin || id >= among.end) continue;
    if (runs.empty() || runs.back().ids.end != id || runs.back().rows().end != row) runs.push_back({{id, id}, row});
    ++runs.back().ids.end;
  }
  return runs;
}

void TokenRows::put_in_table(const Pass& pass) const {
  for (const TokenRun& run : runs) {
    pass.kernels.copy(pass.weight(table).row_range(run.ids.shifted(-first)), pass.weight(rows).row_range(run.rows()));
  }
}

Tensor TokenRows::renumber(const Kernels& kernels, Lease& from, const Tensor& ids) const {
  op::Renumber renumber{.out = from.take(DType::int32, 1, ids.cols), .ids = ids};
  if (runs.empty()) kernels.run(renumber);
  for (const TokenRun& run : runs) {
    renumber.begin = static_cast<int32_t>(run.ids.begin);
    renumber.end = static_cast<int32_t>(run.ids.end);
    renumber.first = static_cast<int32_t>(run.first);
    kernels.run(renumber);
    renumber.keeps = true;
  }
  return renumber.out;
}

void TokenRows::add_lookups(const Pass& pass, const Tensor& d_embedded) const {
  if (!pass.sink.wants(rows)) return;
  op::Grouping groups = pass.batch.by_id;
  groups.indices = renumber(pass.kernels, pass.scratch, groups.indices);
  pass.sink.add(rows, op::Scatter{.x = d_embedded, .groups = groups});
}

void TokenRows::add_logits(const Pass& pass, const Tensor& d_logits, const Tensor& hidden) const {
  if (!pass.sink.wants(rows)) return;
  const Tensor picked = pass.scratch.take(d_logits.type, d_logits.rows, pass.weight(rows).rows);
  pass.kernels.zero(picked);
  for (const TokenRun& run : runs) {
    pass.kernels.copy(picked.col_range(run.rows()), d_logits.col_range(run.ids.shifted(-first)));
  }
  pass.sink.add(rows, GradientSink::Outer{picked, hidden});
}

}  // namespace trainer
