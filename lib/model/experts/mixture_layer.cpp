#include "model/experts/mixture_layer.h"

namespace trainer {

struct MixtureLayer::Activations {
  Range own;  ///< rows; others follow where another rank that splits the experts has more
  Tensor statistics, normed;
  Router::Saved routing;
  Tensor of_routed;
  SharedExpert::Saved of_shared;

  Tensor room(const Pass& pass) const { return pass.scratch.take(normed.type, normed.rows, normed.cols); }
};

MixtureLayer::Activations MixtureLayer::begin(const Pass& pass, const Tensor& x) const {
  const int64_t rows = std::max(x.rows, pass.batch.most_own_tokens);
  const Activations a{{0, x.rows},
                      norm.take_statistics(pass.saved, x.rows, x.cols),
                      pass.scratch.take(x.type, rows, x.cols),
                      router.take_saved(pass, rows),
                      routed.take_kept(pass),
                      shared ? shared.take_saved(pass) : SharedExpert::Saved{}};
  pass.kernels.run(norm.forward(pass, x, a.statistics, a.normed.row_range(a.own)));
  return a;
}

void MixtureLayer::forward(const Pass& pass, const Tensor& x, const Tensor& y) const {
  const Activations a = begin(pass, x);
  router.forward(pass, a.normed, a.routing);
  if (y) router.count(pass, a.routing, block);
  const Tensor update = y ? a.room(pass) : Tensor{};
  const int64_t mark = pass.scratch.mark();
  routed.forward(pass, a.normed, a.routing.choices, a.of_routed, update);
  pass.scratch.rewind(mark);
  if (shared) shared.forward(pass, a.normed.row_range(a.own), a.of_shared, update.row_range(a.own));
  pass.kernels.run(op::Combine{
      .out = y, .x = update.row_range(a.own), .residual = x, .dropout = pass.dropout(dropout, dropout_site)});
}

void MixtureLayer::backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const {
  const Activations a = begin(pass, x);
  const Tensor d_update = a.room(pass);
  pass.kernels.run(
      op::Combine{.out = d_update.row_range(a.own), .x = d_y, .dropout = pass.dropout(dropout, dropout_site)});
  const Tensor d_normed = d_x || norm.is_trained(pass.sink) ? a.room(pass) : Tensor{};
  const Tensor d_weights = pass.scratch.take(DType::fp32, a.normed.rows, router.active);
  const int64_t mark = pass.scratch.mark();
  routed.backward(pass, a.normed, a.routing.choices, a.of_routed, d_update, d_normed, d_weights);
  pass.scratch.rewind(mark);

  pass.sink.cover(pass.batch.own_records);
  const Tensor d_own = d_normed.row_range(a.own);
  router.backward(pass, a.normed, a.routing, d_weights, d_normed);
  if (shared) shared.backward(pass, a.normed.row_range(a.own), a.of_shared, d_update.row_range(a.own), d_own);
  norm.backward(pass, x, a.statistics, d_own, d_y, d_x);
}

}  // namespace trainer
