#include "model/sublayer.h"

#include <algorithm>
#include <utility>

namespace trainer {
namespace {

Tensor first_plane(const Pass& pass, const Tensor& planes) { return planes.row_range({0, pass.own_tokens()}); }

Tensor last_plane(const Pass& pass, const Tensor& planes) {
  return planes.row_range({planes.rows - pass.own_tokens(), planes.rows});
}

}  // namespace

/// Those that are not kept lie in scratch.
struct Sublayer::Activations {
  std::array<Tensor, 2> statistics, own_normed;  ///< of this rank's own tokens; the others have a row for every token
  Tensor gathered;
  std::array<Tensor, 2> normed;
  Tensor projected, mixed;  ///< the mixers' inputs side by side, and their outputs
  bool mixed_is_kept = false;
  std::vector<Mixer::Activations> of_mixers;
  std::vector<Range> inputs, outputs;  ///< each mixer's columns
  std::array<KeptInput, 2> of_entries;
  KeptInput of_exit;
  Tensor update, update_statistics;  ///< of the exit's norm, for this rank's own tokens
};

Sublayer::Activations Sublayer::carve(const Pass& pass, bool is_forward) const {
  const auto take = [&](bool kept, int64_t cols) {
    return (kept ? pass.saved : pass.scratch).take(pass.step.type, pass.batch.tokens, cols);
  };
  Activations a;
  const int64_t width = entries[0].norm.width;
  for (size_t i = 0; i < entries.size(); ++i) {
    // Not kept: they cost little to compute again, and would not shrink with the tensor degree.
    const Linear& projection = entries[i].projection;
    a.normed[i] = take(false, width + (pass.splits_tokens() ? 0 : projection.padding(pass))).col_range({0, width});
    a.of_entries[i] = projection.save(pass, !pass.splits_tokens(), is_forward);
  }
  a.gathered = shares_norm(pass) ? take(false, width) : a.normed[0];
  for (size_t i = 0; i < own_norms(pass).size(); ++i) {
    if (entries[i].norm) a.statistics[i] = entries[i].norm.take_statistics(pass.saved, pass.own_tokens(), width);
    a.own_normed[i] = pass.room_for_own(a.normed[i]);
  }
  const bool all_keep = std::ranges::all_of(mixers, &Mixer::keeps_output);
  a.projected = take(true, columns_of(entries.size() - 1).end);
  a.of_exit = exit.save(pass, !all_keep, is_forward);
  a.mixed_is_kept = all_keep || (pass.keep == Keep::all && exit.reads_input(pass.sink, a.of_exit));
  a.mixed = take(a.mixed_is_kept, exit.width());
  for (Range in, out; const auto& mixer : mixers) {
    a.inputs.push_back(in = {in.end, in.end + mixer->input_width()});
    a.outputs.push_back(out = {out.end, out.end + mixer->output_width()});
    const Tensor own = mixer->keeps_output() && !a.mixed_is_kept ? take(true, out.size()) : a.mixed.col_range(out);
    a.of_mixers.push_back({a.projected.col_range(in), own, mixer->carve(pass, a.projected.col_range(in))});
  }
  if (exit_norm) {
    a.update = pass.saved.take(pass.step.type, pass.own_tokens(), width);
    a.update_statistics = exit_norm.take_statistics(pass.saved, pass.own_tokens(), width);
  }
  return a;
}

std::vector<const Linear*> Sublayer::projections() const {
  std::vector all{&exit};
  for (const Entry& entry : entries) all.push_back(&entry.projection);
  return all;
}

Range Sublayer::columns_of(size_t entry) const {
  return Range{0, entries[entry].projection.width()}.shifted(entry == 0 ? 0 : entries[0].projection.width());
}

std::vector<Normalizer> Sublayer::own_norms(const Pass& pass) const {
  if (shares_norm(pass)) return {entries[0].norm.without_parameters()};
  if (entries.size() == 1) return {entries[0].norm};
  return {entries[0].norm, entries[1].norm};
}

/// The first norm also starts `sum`, if that has an output.
Pass::Arrivals Sublayer::start_norms(const Pass& pass, const Activations& a, const Tensor& input,
                                     const op::Combine& sum) const {
  for (size_t i = 0; const Normalizer& own : own_norms(pass)) {
    op::Normalize norm = own.forward(pass, input, a.statistics[i], a.own_normed[i]);
    if (!pass.splits_tokens()) norm.largest = a.of_entries[i].input_amax();
    if (i++ == 0) {
      norm.sum = sum.out;
      norm.residual = sum.residual;
      norm.sum_bias = sum.bias;
      norm.second_sum_bias = sum.second_bias;
    }
    pass.kernels.run(norm);
  }
  return pass.start_gather(a.gathered, a.own_normed[0]);
}

LinearInput Sublayer::finish_norm(const Pass& pass, const Activations& a, size_t entry, Range rows) const {
  const Tensor normed = a.normed[entry].row_range(rows);
  if (shares_norm(pass)) pass.kernels.run(entries[entry].norm.forward(pass, a.gathered.row_range(rows), {}, normed));
  return {a.normed[entry], rows, a.of_entries[entry], !pass.splits_tokens(), !pass.splits_tokens()};
}

/// Outputs that are kept are there already, or are copied. The others are computed now.
void Sublayer::fill_mixed(const Pass& pass, const Activations& a, float* amax) const {
  for (size_t i = 0; i < mixers.size(); ++i) {
    const Tensor& out = a.of_mixers[i].out;
    const Tensor place = a.mixed.col_range(a.outputs[i]);
    if (!mixers[i]->keeps_output()) {
      mixers[i]->forward(pass, a.of_mixers[i], amax);
    } else if (amax != nullptr) {
      pass.kernels.run(op::Amax{{}, out, amax, place.data != out.data ? place : Tensor{}});
    } else {
      pass.kernels.copy(place, out);
    }
  }
}

/// All that follows the last GEMM. In recomputation `finish` has no output.
void Sublayer::finish_update(const Pass& pass, const Activations& a, op::Combine finish) const {
  finish.x = finish.out;
  if (exit_norm) {
    if (finish.bias || finish.second_bias)
      pass.kernels.run(op::Combine{{}, a.update, a.update, finish.bias, finish.second_bias});
    finish.bias = finish.second_bias = {};
    if (!finish.x) finish.x = pass.scratch.take(a.update.type, a.update.rows, a.update.cols);
    pass.kernels.run(exit_norm.forward(pass, a.update, a.update_statistics, finish.x));
  }
  if (finish.out) pass.kernels.run(finish);
}

void Sublayer::forward(const Pass& pass, const Tensor& x, const Tensor& y) const {
  const Activations a = carve(pass, true);
  op::Combine finish{.out = last_plane(pass, y),
                     .bias = pass.weight(exit_biases[0]),
                     .second_bias = pass.weight(exit_biases[1]),
                     .residual = last_plane(pass, x),
                     .dropout = pass.dropout(dropout, dropout_site),
                     .scale = scale};
  // With nothing to do after the last GEMM, the norm starts the residual sum and the GEMM accumulates onto it.
  const bool direct = !pass.splits_tokens() && finish.dropout.rate == 0 && scale == 1 && !exit_norm;

  pass.on_arrival(start_norms(pass, a, first_plane(pass, x), direct ? finish : op::Combine{}), [&](Range rows) {
    for (size_t i = 0; i < entries.size(); ++i) {
      entries[i].projection.forward(pass, finish_norm(pass, a, i, rows), pass.batch.serials.col_range(rows),
                                    a.projected.row_range(rows).col_range(columns_of(i)));
    }
  });
  for (size_t i = 0; i < mixers.size(); ++i) {
    if (mixers[i]->keeps_output()) mixers[i]->forward(pass, a.of_mixers[i], nullptr);
  }
  if (!y && !exit_norm && !a.mixed_is_kept && !a.of_exit.codes) return;
  fill_mixed(pass, a, a.of_exit.input_amax());

  if (y && output_planes == 2) pass.kernels.copy(first_plane(pass, y), x);
  const Tensor update = exit_norm ? a.update : finish.out;
  const Tensor term = pass.room_for_all(update);
  pass.sum_terms(update, term, [&](Range rows) {
    exit.forward(pass, {a.mixed, rows, a.of_exit}, pass.batch.serials.col_range(rows), term.row_range(rows), direct);
  });
  if (!direct) finish_update(pass, a, finish);
}

Tensor Sublayer::backward_to_update(const Pass& pass, const Activations& a, const Tensor& d_result) const {
  Tensor d_update = d_result;
  if (const op::Dropout mask = pass.dropout(dropout, dropout_site); mask.rate > 0 || scale != 1) {
    d_update = pass.scratch.take(d_result.type, d_result.rows, d_result.cols);
    pass.kernels.run(op::Combine{.out = d_update, .x = d_result, .dropout = mask, .scale = scale});
  }
  pass.sink.cover(pass.batch.own_records);
  if (exit_norm) {
    const Tensor d_normed = std::exchange(d_update, pass.scratch.take(d_result.type, d_result.rows, d_result.cols));
    exit_norm.backward(pass, a.update, a.update_statistics, d_normed, {}, d_update);
  }
  const Range all{0, d_update.cols};
  pass.add_bias_gradients(d_update, {{exit_biases[0], all}, {exit_biases[1], all}});
  return d_update;
}

Tensor Sublayer::backward_to_projected(const Pass& pass, const Activations& a, const Tensor& d_mixed) const {
  const Tensor d_projected = pass.temporary(a.projected.cols);
  for (size_t i = 0; i < mixers.size(); ++i) {
    mixers[i]->backward(pass, a.of_mixers[i], d_mixed.col_range(a.outputs[i]), d_projected.col_range(a.inputs[i]),
                        a.of_entries[std::min(i, entries.size() - 1)].gradient_amax());
  }
  return d_projected;
}

std::array<Tensor, 2> Sublayer::backward_to_normed(const Pass& pass, const Activations& a, const Tensor& d_projected,
                                                   bool needed) const {
  std::array<Tensor, 2> d_normed;
  for (size_t i = 0; needed && i < entries.size(); ++i) d_normed[i] = pass.temporary(a.gathered.cols);
  const Tensor term = needed && shares_norm(pass) ? pass.temporary(a.gathered.cols) : d_normed[0];
  const Tensor d_own = pass.room_for_own(term);
  pass.sum_terms(d_own, term, [&](Range rows) {
    for (size_t i = 0; i < entries.size(); ++i) {
      const auto& [norm, projection] = entries[i];
      LinearInput normed{{}, rows, a.of_entries[i]};
      if (projection.reads_input(pass.sink, normed.kept)) normed = finish_norm(pass, a, i, rows);
      projection.backward(pass, normed, pass.batch.serials.col_range(rows),
                          {d_projected.col_range(columns_of(i)), rows}, d_normed[i].row_range(rows));
      if (!shares_norm(pass)) continue;
      const Tensor sum = term.row_range(rows);
      norm.backward(pass, a.gathered.row_range(rows), {}, d_normed[i].row_range(rows), i > 0 ? sum : Tensor{}, sum);
    }
  });
  return {d_own, d_normed[1]};
}

void Sublayer::backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const {
  const Activations a = carve(pass, false);
  const Tensor input = first_plane(pass, x);
  const Tensor d_result = last_plane(pass, d_y);
  const bool norms_train = std::ranges::any_of(entries, [&](const Entry& e) { return e.norm.is_trained(pass.sink); });
  bool reads_normed = norms_train && shares_norm(pass);
  for (size_t i = 0; i < entries.size(); ++i)
    reads_normed = reads_normed || entries[i].projection.reads_input(pass.sink, a.of_entries[i]);

  const Tensor d_own_update = backward_to_update(pass, a, d_result);
  const Tensor d_update = pass.room_for_all(d_own_update);
  const Pass::Arrivals arrivals = pass.start_gather(d_update, d_own_update);
  const Event normed = reads_normed ? start_norms(pass, a, input, {}).back() : Event{};
  if (!a.mixed_is_kept && exit.reads_input(pass.sink, a.of_exit)) fill_mixed(pass, a, nullptr);
  const Tensor d_mixed = pass.temporary(a.mixed.cols);
  pass.on_arrival(arrivals, [&](Range rows) {
    exit.backward(pass, {a.mixed, rows, a.of_exit}, pass.batch.serials.col_range(rows),
                  {.all = d_update, .rows = rows, .has_amax = false}, d_mixed.row_range(rows));
  });
  const Tensor d_projected = backward_to_projected(pass, a, d_mixed);
  pass.await(normed);
  const std::array<Tensor, 2> d_normed = backward_to_normed(pass, a, d_projected, d_x || norms_train);

  const Tensor d_input = first_plane(pass, d_x);
  Tensor d_residual = input_planes == 1 ? d_result : Tensor{};
  pass.sink.cover(pass.batch.own_records);
  for (size_t i = 0; const Normalizer& norm : own_norms(pass)) {
    norm.backward(pass, input, a.statistics[i], d_normed[i], std::exchange(d_residual, d_input), d_input);
    ++i;
  }
  if (d_x && input_planes == 2) pass.kernels.copy(last_plane(pass, d_x), d_result);
  if (d_x && output_planes == 2) pass.kernels.add(d_input, first_plane(pass, d_y));
}

}  // namespace trainer
