#pragma once

#include "kernels/formulas/soft_cap.h"

namespace trainer::op {

/// A chunk of tokens' logits over this rank's part of the vocabulary.
struct Logits {
  Tensor values;   ///< [tokens, local vocabulary], without the bias
  Tensor bias;     ///< may be absent
  Tensor targets;  ///< int32 [1, tokens]
  int64_t first = 0;
  float scale = 1, cap = 0;  ///< of the SoftCap that the values have been through, for the gradient

  template <class Cursor>
  TRAINER_HD auto load(int64_t row, const Cursor& at) const {
    return at.load(line(values, row)) + load_or_zero(at, line(bias));
  }
  template <class Cursor>
  TRAINER_HD auto is_target(int64_t row, const Cursor& at) const {
    return at.columns() == static_cast<uint32_t>(targets.at<int32_t>(0, row) - first);
  }
};

/// For each token, the log of the sum of its logits' exponentials, and its target's logit (zero on other ranks).
struct SummarizeLogits : PerRow {
  Logits logits;
  Tensor summary;  ///< fp32 [tokens, 2]

  Extent extent() const { return {logits.values.rows, logits.values.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const float log_sum = across.log_sum_exp([&](const auto& at) { return logits.load(row, at); });
    if (!across.leads()) return;
    const int64_t target = logits.targets.at<int32_t>(0, row) - logits.first;
    const bool mine = target >= 0 && target < logits.values.cols;
    summary.at<float>(row, 0) = log_sum;
    summary.at<float>(row, 1) = mine ? first_lane(logits.load(row, across.only(target))) : 0.0F;
  }
};

/// Joins the tensor ranks' summaries into each token's log-sum and cross-entropy.
struct JoinSummaries : Map {
  Tensor summaries;  ///< fp32 [ranks, tokens * 2]
  Tensor joined;     ///< fp32 [tokens, 2]: log-sum, loss

  Extent extent() const { return {joined.rows, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& /*at*/) const {
    float largest = summaries.at<float>(0, 2 * row);
    for (int64_t rank = 1; rank < summaries.rows; ++rank) largest = fmaxf(largest, summaries.at<float>(rank, 2 * row));
    float sum = 0;
    float target = 0;
    for (int64_t rank = 0; rank < summaries.rows; ++rank) {
      sum += expf(summaries.at<float>(rank, 2 * row) - largest);
      target += summaries.at<float>(rank, 2 * row + 1);
    }
    joined.at<float>(row, 0) = largest + logf(sum);
    joined.at<float>(row, 1) = largest + logf(sum) - target;
  }
};

/// The gradient of weight * *loss_scale * cross-entropy.
struct CrossEntropyBackward : Map {
  Logits logits;
  Tensor joined;
  Tensor out;  ///< may be the logits
  float weight = 1;
  const float* loss_scale = nullptr;
  Tensor label_weights;  ///< fp32 [tokens, 1]: a further factor for each; may be absent

  Extent extent() const { return {logits.values.rows, logits.values.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const auto logit = logits.load(row, at);
    const auto probability = exp(logit - joined.at<float>(row, 0));
    const auto gradient = select(logits.is_target(row, at), probability - 1.0F, probability) *
                          slope_of_capped(logit, logits.cap) * logits.scale;
    const float own_weight = label_weights ? label_weights.at<float>(row, 0) : 1.0F;
    at.store(line(out, row), gradient * (weight * *loss_scale * own_weight));
  }
};

/// Adds the sum of `x`, or of its squares, to `*out`.
struct Sum : Total {
  Tensor x;
  bool squares = false;
  double* out = nullptr;
  bool by_row = false;

  Extent extent() const { return {x.rows, x.cols}; }
  template <class Cursor>
  TRAINER_HD auto term(int64_t row, const Cursor& at) const {
    const auto value = at.load(line(x, row));
    return squares ? value * value : value;
  }
};

}  // namespace trainer::op
