#include "model/sublayer.h"

#include <algorithm>
#include <utility>

namespace trainer {
namespace {

Tensor first_plane(const Pass& pass, const Tensor& planes) { return planes.row_range({0, pass.own_tokens()}); }

Tensor last_plane(const Pass& pass, const Tensor& planes) {
  return planes.row_range({planes.rows - pass.own_tokens(), planes.rows});
}

/// Those of the GEMMs' operands, all null without fp8. They are saved, and the forward pass sets them to zero.
struct Scales {
  Scales() = default;
  explicit Scales(Lease& saved) : memory(saved.take(DType::uint8, 6, sizeof(op::Fp8Scale))) {
    auto* next = reinterpret_cast<op::Fp8Scale*>(memory.data);
    for (op::Fp8Scale** scale : {&normed[0], &normed[1], &mixed, &d_update, &d_projected[0], &d_projected[1]})
      *scale = next++;
  }

  Tensor memory;
  std::array<op::Fp8Scale*, 2> normed{}, d_projected{};
  op::Fp8Scale* mixed = nullptr;
  op::Fp8Scale* d_update = nullptr;
};

float* largest_of(op::Fp8Scale* scale) { return scale != nullptr ? &scale->largest : nullptr; }

/// For what attention wrote, which on a GPU is a library's kernel.
void measure(const Pass& pass, const Tensor& tensor, op::Fp8Scale* scale) {
  if (scale != nullptr) pass.kernels.run(op::Amax{{}, tensor, &scale->largest});
}

}  // namespace

/// Those that are not kept lie in scratch.
struct Sublayer::Activations {
  std::array<Tensor, 2> statistics, own_normed;  ///< of this rank's own tokens; the others have a row for every token
  Tensor gathered;
  std::array<Tensor, 2> normed;
  Tensor projected, qkv, mlp_input;  ///< the whole, and its two parts
  SelfAttention::Saved attention;
  Tensor attended;
  Tensor mixed;  ///< `attended` beside the MLP's output
  bool mixed_is_kept = false;
  Scales scales;
  std::array<KeptInput, 2> of_entries;
  KeptInput of_exit;

  LinearInput exit_input(Range rows) const {
    LinearInput input(mixed, rows, scales.mixed);
    input.kept = of_exit;
    return input;
  }
};

Sublayer::Activations Sublayer::carve(const Pass& pass) const {
  const auto take = [&](bool kept, int64_t cols) {
    return (kept ? pass.saved : pass.scratch).take(pass.step.type, pass.batch.tokens, cols);
  };
  Activations a;
  const int64_t width = entries[0].norm.width;
  // In fp8 the weights' gradients want only codes, which take half the memory, and come from the forward pass's cast.
  const bool keeps_codes = pass.step.fp8 != nullptr && pass.keep == Keep::all;
  for (size_t i = 0; i < entries.size(); ++i) {
    // Not kept: they cost little to compute again, and would not shrink with the tensor degree.
    const Linear& projection = entries[i].projection;
    a.normed[i] = take(false, width + (pass.splits_tokens() ? 0 : projection.padding(pass))).col_range({0, width});
    a.of_entries[i] = projection.take_kept(pass, pass.saved, pass.batch.tokens, keeps_codes && !pass.splits_tokens());
  }
  a.gathered = shares_norm(pass) ? take(false, width) : a.normed[0];
  for (size_t i = 0; i < own_norms(pass).size(); ++i) {
    a.statistics[i] = entries[i].norm.take_statistics(pass.saved, pass.own_tokens(), width);
    a.own_normed[i] = pass.room_for_own(a.normed[i]);
  }
  a.projected = take(true, attention.input_width() + mlp.input_width());
  a.qkv = a.projected.col_range({0, attention.input_width()});
  a.mlp_input = a.projected.col_range({attention.input_width(), a.projected.cols});
  a.attention = attention.carve(pass, a.qkv);
  a.of_exit = exit.take_kept(pass, pass.saved, pass.batch.tokens, keeps_codes && mlp.width > 0);
  a.mixed_is_kept = mlp.width == 0 || (pass.keep == Keep::all && exit.reads_input(pass.sink, a.of_exit));
  a.mixed = take(a.mixed_is_kept, exit.width());
  a.attended =
      a.mixed_is_kept ? a.mixed.col_range({0, attention.output_width()}) : take(true, attention.output_width());
  if (pass.step.fp8 != nullptr) a.scales = Scales(pass.saved);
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
    if (!pass.splits_tokens()) norm.largest = largest_of(a.scales.normed[i]);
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
  using enum LinearInput::AmaxState;
  LinearInput input(a.normed[entry], rows, a.scales.normed[entry], pass.splits_tokens() ? not_yet : already);
  input.kept = a.of_entries[entry];
  input.has_padding = !pass.splits_tokens();
  return input;
}

/// Raises the scale's maximum, unless that is null.
void Sublayer::fill_mixed(const Pass& pass, const Activations& a, op::Fp8Scale* scale) const {
  const Tensor own = a.mixed.col_range({0, a.attended.cols});
  if (scale != nullptr) {
    pass.kernels.run(op::Amax{{}, a.attended, &scale->largest, own.data != a.attended.data ? own : Tensor{}});
  } else {
    pass.kernels.copy(own, a.attended);
  }
  mlp.forward(pass, a.mlp_input, a.mixed.col_range({a.attended.cols, a.mixed.cols}), largest_of(scale));
}

void Sublayer::forward(const Pass& pass, const Tensor& x, const Tensor& y) const {
  const Activations a = carve(pass);
  if (a.scales.memory) pass.kernels.zero(a.scales.memory);
  op::Combine finish{.out = last_plane(pass, y),
                     .bias = pass.weight(exit_biases[0]),
                     .second_bias = pass.weight(exit_biases[1]),
                     .residual = last_plane(pass, x),
                     .dropout = pass.dropout(dropout, dropout_site)};
  // With nothing to do after the last GEMM, the norm starts the residual sum and the GEMM accumulates onto it.
  const bool direct = !pass.splits_tokens() && finish.dropout.rate == 0;

  pass.on_arrival(start_norms(pass, a, first_plane(pass, x), direct ? finish : op::Combine{}), [&](Range rows) {
    for (size_t i = 0; i < entries.size(); ++i) {
      entries[i].projection.forward(pass, finish_norm(pass, a, i, rows), pass.batch.serials.col_range(rows),
                                    a.projected.row_range(rows).col_range(columns_of(i)));
    }
  });
  if (attention.heads > 0) attention.forward(pass, a.attention, a.qkv, a.attended);
  if (!y && !a.mixed_is_kept && !a.of_exit.codes) return;
  fill_mixed(pass, a, a.scales.mixed);

  if (y && output_planes == 2) pass.kernels.copy(first_plane(pass, y), x);
  const Tensor term = pass.room_for_all(finish.out);
  pass.sum_terms(finish.out, term, [&](Range rows) {
    exit.forward(pass, a.exit_input(rows), pass.batch.serials.col_range(rows), term.row_range(rows), direct);
  });
  finish.x = finish.out;
  if (y && !direct) pass.kernels.run(finish);
}

Tensor Sublayer::backward_to_update(const Pass& pass, const Tensor& d_result) const {
  Tensor d_update = d_result;
  if (const op::Dropout mask = pass.dropout(dropout, dropout_site); mask.rate > 0) {
    d_update = pass.scratch.take(d_result.type, d_result.rows, d_result.cols);
    pass.kernels.run(op::Combine{.out = d_update, .x = d_result, .dropout = mask});
  }
  pass.sink.cover(pass.batch.own_records);
  const Range all{0, d_update.cols};
  pass.add_bias_gradients(d_update, {{exit_biases[0], all}, {exit_biases[1], all}});
  return d_update;
}

Tensor Sublayer::backward_to_projected(const Pass& pass, const Activations& a, const Tensor& d_mixed) const {
  const Tensor d_projected = pass.temporary(a.projected.cols);
  if (attention.heads > 0) {
    attention.backward(pass, a.attention, a.qkv, a.attended, d_mixed.col_range({0, a.attended.cols}),
                       d_projected.col_range({0, a.qkv.cols}));
    measure(pass, d_projected.col_range({0, a.qkv.cols}), a.scales.d_projected[0]);
  }
  mlp.backward(pass, a.mlp_input, d_mixed.col_range({a.attended.cols, d_mixed.cols}),
               d_projected.col_range({a.qkv.cols, d_projected.cols}),
               largest_of(a.scales.d_projected[entries.size() - 1]));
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
      LinearInput normed({}, rows, a.scales.normed[i]);
      normed.kept = a.of_entries[i];
      if (projection.reads_input(pass.sink, normed.kept)) normed = finish_norm(pass, a, i, rows);
      projection.backward(pass, normed, pass.batch.serials.col_range(rows),
                          {d_projected.col_range(columns_of(i)), rows, a.scales.d_projected[i]},
                          d_normed[i].row_range(rows));
      if (!shares_norm(pass)) continue;
      const Tensor sum = term.row_range(rows);
      norm.backward(pass, a.gathered.row_range(rows), {}, d_normed[i].row_range(rows), i > 0 ? sum : Tensor{}, sum);
    }
  });
  return {d_own, d_normed[1]};
}

void Sublayer::backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const {
  const Activations a = carve(pass);
  const Tensor input = first_plane(pass, x);
  const Tensor d_result = last_plane(pass, d_y);
  const bool norms_train = std::ranges::any_of(entries, [&](const Entry& e) { return e.norm.is_trained(pass.sink); });
  bool reads_normed = norms_train && shares_norm(pass);
  for (size_t i = 0; i < entries.size(); ++i)
    reads_normed = reads_normed || entries[i].projection.reads_input(pass.sink, a.of_entries[i]);

  const Tensor d_own_update = backward_to_update(pass, d_result);
  const Tensor d_update = pass.room_for_all(d_own_update);
  const Pass::Arrivals arrivals = pass.start_gather(d_update, d_own_update);
  const Event normed = reads_normed ? start_norms(pass, a, input, {}).back() : Event{};
  if (!a.mixed_is_kept && exit.reads_input(pass.sink, a.of_exit)) fill_mixed(pass, a, nullptr);
  const Tensor d_mixed = pass.temporary(a.mixed.cols);
  pass.on_arrival(arrivals, [&](Range rows) {
    exit.backward(pass, a.exit_input(rows), pass.batch.serials.col_range(rows),
                  {d_update, rows, a.scales.d_update, LinearInput::AmaxState::not_yet}, d_mixed.row_range(rows));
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
