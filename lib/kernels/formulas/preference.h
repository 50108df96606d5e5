#pragma once

#include "kernels/formulas/formula.h"

/// The losses of preference pairs. A pair's labels are three neighbouring spans of a micro-batch's.
namespace trainer::op {

/// Only ORPO has labels in the prompt.
enum PairSpan { prompt_span, chosen_span, rejected_span, spans_of_a_pair };

/// What is told of a pair, after its loss. Rewards are TRL's, and a pair is correct if the chosen side's is greater.
enum PairFigure {
  chosen_log_probability,
  rejected_log_probability,
  chosen_reward,
  rejected_reward,
  is_correct,
  pair_figures
};

/// Each span's log-probability, and its number of labels.
struct SumSpans : Map {
  Tensor losses;  ///< fp32 [labels, 1]: cross-entropies
  Tensor starts;  ///< int32 [1, spans + 1]
  Tensor sums;    ///< fp64 [spans, 2]

  Extent extent() const { return {sums.rows, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t span, const Cursor& /*at*/) const {
    const int32_t* ends = &starts.at<int32_t>(0, span);
    double sum = 0;
    for (int32_t label = ends[0]; label < ends[1]; ++label) sum -= losses.at<float>(label, 0);
    sums.at<double>(span, 0) = sum;
    sums.at<double>(span, 1) = ends[1] - ends[0];
  }
};

/// Each pair's loss and figures, and the derivative of that loss by each of its labels' cross-entropies.
struct WeighPairs : Map {
  Tensor sums, starts;  ///< see SumSpans
  Tensor reference;     ///< fp32 [pairs, 2]: the sides' log-probabilities, for DPO. Absent for ORPO
  double beta = 0;
  Tensor scores;   ///< like `reference`: gets this model's
  Tensor figures;  ///< fp32 [1 + pair_figures, pairs]: the loss, then the figures
  Tensor weights;  ///< fp32 [labels, 1], or absent

  struct Verdict {
    double loss;
    double rewards[2];
    double weights[spans_of_a_pair];
  };

  /// -log(sigmoid(z)), and its negated derivative.
  TRAINER_HD static double logistic_loss(double z) { return (z < 0 ? -z : 0) + ::log1p(::exp(-::fabs(z))); }
  TRAINER_HD static double logistic_pull(double z) { return 1 / (1 + ::exp(z)); }

  TRAINER_HD double sum(int64_t pair, int span) const { return sums.at<double>(spans_of_a_pair * pair + span, 0); }
  TRAINER_HD double count(int64_t pair, int span) const { return sums.at<double>(spans_of_a_pair * pair + span, 1); }

  /// Rafailov et al. (2023), equation 7. It reads the scores as rounded, so the reference itself has a margin of zero.
  TRAINER_HD Verdict dpo(int64_t pair) const {
    const double chosen = beta * (double{scores.at<float>(pair, 0)} - reference.at<float>(pair, 0));
    const double rejected = beta * (double{scores.at<float>(pair, 1)} - reference.at<float>(pair, 1));
    const double pull = beta * logistic_pull(chosen - rejected);
    return {logistic_loss(chosen - rejected), {chosen, rejected}, {0, pull, -pull}};
  }

  /// Hong et al. (2024), equations 6 and 7.
  TRAINER_HD Verdict orpo(int64_t pair) const {
    // A certain answer would have infinite odds. fp32 tells no probability this near to 1 from it.
    constexpr double nearly_certain = -1e-7;
    double mean[2];
    double miss[2];
    for (int side = 0; side < 2; ++side) {
      mean[side] = sum(pair, chosen_span + side) / count(pair, chosen_span + side);
      miss[side] = -::expm1(mean[side] > nearly_certain ? nearly_certain : mean[side]);
    }
    const double log_odds_ratio = mean[0] - mean[1] - ::log(miss[0] / miss[1]);
    const double pull = beta * logistic_pull(log_odds_ratio);
    const double each = 1 / (count(pair, prompt_span) + count(pair, chosen_span));
    return {beta * logistic_loss(log_odds_ratio) - each * (sum(pair, prompt_span) + sum(pair, chosen_span)),
            {beta * mean[0], beta * mean[1]},
            {each, each + pull / (miss[0] * count(pair, chosen_span)), -pull / (miss[1] * count(pair, rejected_span))}};
  }

  Extent extent() const { return {scores.rows, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t pair, const Cursor& /*at*/) const {
    for (int side = 0; side < 2; ++side)
      scores.at<float>(pair, side) = static_cast<float>(sum(pair, chosen_span + side));
    const Verdict verdict = reference ? dpo(pair) : orpo(pair);
    figures.at<float>(0, pair) = static_cast<float>(verdict.loss);
    for (int side = 0; side < 2; ++side) {
      figures.at<float>(1 + chosen_log_probability + side, pair) = scores.at<float>(pair, side);
      figures.at<float>(1 + chosen_reward + side, pair) = static_cast<float>(verdict.rewards[side]);
    }
    figures.at<float>(1 + is_correct, pair) = verdict.rewards[0] > verdict.rewards[1] ? 1.0F : 0.0F;
    if (!weights) return;
    const int32_t* ends = &starts.at<int32_t>(0, spans_of_a_pair * pair);
    for (int span = 0; span < spans_of_a_pair; ++span) {
      for (int32_t label = ends[span]; label < ends[span + 1]; ++label)
        weights.at<float>(label, 0) = static_cast<float>(verdict.weights[span]);
    }
  }
};

/// Multiplies each row by its factor, in place.
struct ScaleRows : Map {
  Tensor x;
  Tensor factors;  ///< fp32 [rows, 1]

  Extent extent() const { return {x.rows, x.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    at.store(line(x, row), at.load(line(x, row)) * factors.at<float>(row, 0));
  }
};

}  // namespace trainer::op
