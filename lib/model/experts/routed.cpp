#include "model/experts/routed.h"

#include "kernels/grouped_gemm.h"
#include "kernels/sorting.h"
#include "model/experts/rounds.h"

namespace trainer {

/// Some tokens' choices of this rank's experts, sorted, with room for the most that they can be.
class RoutedExperts::Round {
 public:
  Round(const RoutedExperts& of, const Pass& pass, const op::Choices& choices, const Tensor& kept)
      : of_(of), pass_(pass), is_kept_(kept) {
    const int64_t tokens = choices.table.rows;
    const int64_t experts = of.own.size();
    const int64_t most_each = std::min(of.active, experts);
    const auto take = [&](DType type, int64_t rows, int64_t cols) { return pass.scratch.take(type, rows, cols); };
    sorting_ = {.choices = choices,
                .first = of.own.begin,
                .counts = take(DType::fp32, ceil_div(tokens, op::Sorting::run) + 1, experts),
                .starts = take(DType::int32, 1, experts + 1),
                .places = take(DType::int32, tokens, of.active),
                .tokens = take(DType::int32, 1, tokens * most_each),
                .weights = take(DType::fp32, tokens * most_each, 1)};
    const double usual_share = static_cast<double>(of.active * experts) / static_cast<double>(of.experts * most_each);
    rows_ = {sorting_.starts,
             take(DType::uint8, experts, GroupedGemm::workspace_bytes_each),
             {&sorting_.starts.at<int32_t>(0, experts), usual_share}};
    hidden_ = room(pass.weight(of.gate_up.weight).cols);
    projected_ = kept ? kept : room(2 * of.width);
    mixed_ = room(of.width);
    sort_choices(pass.kernels, sorting_);
  }

  void forward(const Tensor& x, const Tensor& y) const {
    of_.gate_up.forward(pass_, rows_, dispatched(x), projected_);
    if (!y) return;
    pass_.kernels.run(op::ActivateExperts{{}, activation(), mixed_});
    of_.down.forward(pass_, rows_, mixed_, hidden_);
    collect(y);
  }

  void backward(const Tensor& x, const Tensor& d_y, const Tensor& d_x, const Tensor& d_weights) const {
    const Kernels& kernels = pass_.kernels;
    if (!is_kept_) forward(x, {});
    if (of_.down.reads_input(pass_.sink)) kernels.run(op::ActivateExperts{{}, activation(), mixed_});
    of_.down.backward(pass_, rows_, mixed_, dispatched(d_y), mixed_);

    const Tensor d_projected = room(projected_.cols);
    const op::Activation halves = gated(of_.curve, d_projected);
    const Tensor d_sorted_weights = pass_.scratch.take(DType::fp32, mixed_.rows, 1);
    kernels.run(op::ActivateExpertsBackward{{}, activation(), mixed_, halves.x, halves.up, d_sorted_weights});
    kernels.run(op::Gather{{}, d_weights.reshaped(d_weights.size(), 1), d_sorted_weights, sorting_.places.flat()});

    if (of_.gate_up.reads_input(pass_.sink)) dispatched(x);
    of_.gate_up.backward(pass_, rows_, hidden_, d_projected, d_x ? hidden_ : Tensor{});
    if (d_x) collect(d_x);
  }

 private:
  Tensor room(int64_t cols) const { return pass_.scratch.take(pass_.step.type, sorting_.weights.rows, cols); }
  op::WeightedActivation activation() const {
    return {.activation = gated(of_.curve, projected_), .weights = sorting_.weights, .used = rows_.used};
  }
  Tensor dispatched(const Tensor& of_tokens) const {
    pass_.kernels.run(op::Dispatch{{}, hidden_, of_tokens, sorting_.tokens, rows_.used});
    return hidden_;
  }
  void collect(const Tensor& of_tokens) const {
    pass_.kernels.run(op::Collect{{}, of_tokens, hidden_, sorting_.places, rows_.used.usual_share});
  }

  const RoutedExperts& of_;
  const Pass& pass_;
  bool is_kept_;
  op::Sorting sorting_;
  SortedRows rows_;
  Tensor hidden_;  ///< whatever has the hidden width, one after another
  Tensor projected_;
  Tensor mixed_;  ///< and then its gradient
};

int64_t RoutedExperts::rounds(const Pass& pass) const {
  const int64_t ranks = pass.step.experts.group->size();
  return ceil_div(ranks * std::min(active, ceil_div(experts, ranks)), active);
}

Tensor RoutedExperts::take_kept(const Pass& pass) const {
  if (own.size() < experts) return {};
  return pass.saved.take(pass.step.type, pass.own_tokens() * active, 2 * width);
}

void RoutedExperts::forward(const Pass& pass, const Tensor& x, const op::Choices& choices, const Tensor& kept,
                            const Tensor& y) const {
  if (!y && !kept) return;
  in_rounds(pass, rounds(pass), {x, choices.table}, {y},
            [&](auto all, auto terms) { Round(*this, pass, {all[1]}, kept).forward(all[0], terms[0]); });
}

void RoutedExperts::backward(const Pass& pass, const Tensor& x, const op::Choices& choices, const Tensor& kept,
                             const Tensor& d_y, const Tensor& d_x, const Tensor& d_weights) const {
  in_rounds(pass, rounds(pass), {x, choices.table, d_y}, {d_x, d_weights}, [&](auto all, auto terms) {
    Round(*this, pass, {all[1]}, kept).backward(all[0], all[2], terms[0], terms[1]);
  });
}

}  // namespace trainer
