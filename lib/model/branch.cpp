#include "model/branch.h"

namespace trainer {
namespace {

Tensor first_plane(const Pass& pass, const Tensor& planes) { return planes.row_range({0, pass.own_tokens().size()}); }

Tensor last_plane(const Pass& pass, const Tensor& planes) {
  return planes.row_range({planes.rows - pass.own_tokens().size(), planes.rows});
}

}  // namespace

/// Each has a row for every token of the batch. Those that are not kept lie in scratch.
struct Branch::Activations {
  std::array<Tensor, 2> statistics, normed;
  Tensor projected, qkv, mlp_input;  ///< the whole, and its two parts
  SelfAttention::Saved attention;
  Tensor attended;
  Tensor mixed;  ///< `attended` beside the MLP's output
  bool mixed_is_kept = false;
};

Branch::Activations Branch::carve(const Pass& pass) const {
  const auto take = [&](bool kept, int64_t cols) {
    return (kept ? pass.saved : pass.scratch).take(pass.step.type, pass.batch.tokens, cols);
  };
  Activations a;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Normalizer& norm = entries[i].norm;
    a.statistics[i] = norm.take_statistics(pass.saved, pass.batch.tokens, norm.width);
    // Never kept: it costs next to nothing to compute again, and would not shrink with the tensor degree.
    a.normed[i] = take(false, norm.width);
  }
  a.projected = take(true, attention.input_width() + mlp.input_width());
  a.qkv = a.projected.col_range({0, attention.input_width()});
  a.mlp_input = a.projected.col_range({attention.input_width(), a.projected.cols});
  a.attention = attention.carve(pass, a.qkv);
  a.mixed_is_kept = mlp.width == 0 || (pass.keep == Keep::all && exit.reads_input(pass.sink));
  a.mixed = take(a.mixed_is_kept, exit.width());
  a.attended =
      a.mixed_is_kept ? a.mixed.col_range({0, attention.output_width()}) : take(true, attention.output_width());
  return a;
}

Range Branch::columns_of(size_t entry) const {
  return Range{0, entries[entry].projection.width()}.shifted(entry == 0 ? 0 : entries[0].projection.width());
}

void Branch::fill_mixed(const Pass& pass, const Activations& a) const {
  pass.kernels.copy(a.mixed.col_range({0, a.attended.cols}), a.attended);
  mlp.forward(pass, a.mlp_input, a.mixed.col_range({a.attended.cols, a.mixed.cols}));
}

void Branch::forward(const Pass& pass, const Tensor& x, const Tensor& y) const {
  const Activations a = carve(pass);
  const Tensor input = pass.all_tokens(first_plane(pass, x));
  const op::Combine finish{.out = last_plane(pass, y),
                           .bias = pass.weight(exit_biases[0]),
                           .second_bias = pass.weight(exit_biases[1]),
                           .residual = last_plane(pass, x),
                           .dropout = pass.dropout(dropout, dropout_site, pass.own_tokens())};
  // With nothing to do after the last product, the norm starts the residual sum and the product accumulates onto it.
  const bool direct = !pass.splits_tokens() && finish.dropout.rate == 0;

  for (size_t i = 0; i < entries.size(); ++i) {
    op::Normalize norm = entries[i].norm.forward(pass, input, a.statistics[i], a.normed[i]);
    if (direct && i == 0) {
      norm.sum = finish.out;
      norm.residual = finish.residual;
      norm.sum_bias = finish.bias;
      norm.second_sum_bias = finish.second_bias;
    }
    pass.kernels.run(norm);
    entries[i].projection.forward(pass, a.normed[i], pass.batch.serials, a.projected.col_range(columns_of(i)));
  }
  if (attention.heads > 0) attention.forward(pass, a.attention, a.qkv, a.attended);
  if (y || a.mixed_is_kept) fill_mixed(pass, a);
  if (!y) return;

  if (output_planes == 2) pass.kernels.copy(first_plane(pass, y), x);
  if (direct) return exit.forward(pass, a.mixed, pass.batch.serials, finish.out, true);
  const Tensor term = pass.term_for(finish.out);
  exit.forward(pass, a.mixed, pass.batch.serials, term);
  pass.await(pass.start_sum(finish.out, term));
  op::Combine in_place = finish;
  in_place.x = finish.out;
  pass.kernels.run(in_place);
}

Tensor Branch::backward_to_update(const Pass& pass, const Tensor& d_result) const {
  Tensor d_update = d_result;
  if (const op::Dropout mask = pass.dropout(dropout, dropout_site, pass.own_tokens()); mask.rate > 0) {
    d_update = pass.scratch.take(d_result.type, d_result.rows, d_result.cols);
    pass.kernels.run(op::Combine{.out = d_update, .x = d_result, .dropout = mask});
  }
  for (const int bias : exit_biases) pass.sink.add(bias, op::SumColumns{.d_out = d_update});
  return pass.all_tokens(d_update);
}

Tensor Branch::backward_to_projected(const Pass& pass, const Activations& a, const Tensor& d_update) const {
  if (!a.mixed_is_kept && exit.reads_input(pass.sink)) fill_mixed(pass, a);
  const Tensor d_mixed = pass.temporary(a.mixed.cols);
  exit.backward(pass, a.mixed, pass.batch.serials, d_update, d_mixed);

  const Tensor d_projected = pass.temporary(a.projected.cols);
  if (attention.heads > 0) {
    attention.backward(pass, a.attention, a.qkv, a.attended, d_mixed.col_range({0, a.attended.cols}),
                       d_projected.col_range({0, a.qkv.cols}));
  }
  mlp.backward(pass, a.mlp_input, d_mixed.col_range({a.attended.cols, d_mixed.cols}),
               d_projected.col_range({a.qkv.cols, d_projected.cols}));
  return d_projected;
}

void Branch::backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const {
  const Activations a = carve(pass);
  const Tensor d_result = last_plane(pass, d_y);
  const Tensor d_update = backward_to_update(pass, d_result);
  const auto [input, arrival] = pass.start_gather(first_plane(pass, x));
  const Tensor d_projected = backward_to_projected(pass, a, d_update);
  pass.await(arrival);

  // A norm's backward pass is linear, so each tensor rank takes its own term through it, and they are summed once.
  const Tensor d_input = first_plane(pass, d_x);
  const Tensor term = pass.term_for(d_input);
  const bool direct = !pass.splits_tokens() && input_planes == 1;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto& [norm, projection] = entries[i];
    if (projection.reads_input(pass.sink)) {
      pass.kernels.run(norm.forward(pass, input, a.statistics[i], a.normed[i]));
    }
    const Tensor d_normed = d_x || norm.is_trained(pass.sink) ? pass.temporary(norm.width) : Tensor{};
    projection.backward(pass, a.normed[i], pass.batch.serials, d_projected.col_range(columns_of(i)), d_normed);
    norm.backward(pass, input, a.statistics[i], d_normed, i > 0 ? term : direct ? d_result : Tensor{}, term);
  }
  if (!d_x) return;

  const Tensor own_term = term.row_range(pass.own_tokens());
  if (input_planes == 2) {
    pass.kernels.copy(last_plane(pass, d_x), d_result);
  } else if (!direct) {
    pass.kernels.add(own_term, d_result);
  }
  if (output_planes == 2) pass.kernels.add(own_term, first_plane(pass, d_y));
  // The sum travels while the sink computes the weights' gradients.
  pass.d_x_ready = pass.start_sum(d_input, term);
}

}  // namespace trainer
