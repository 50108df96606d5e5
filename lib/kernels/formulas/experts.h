#pragma once

#include "kernels/formulas/elementwise.h"

/// A mixture of experts: the router, the sort of its choices by expert, and what lies between the grouped GEMMs.
namespace trainer::op {

/// The experts that each token goes to, and their weights.
struct Choices {
  Tensor table;  ///< 32-bit [tokens, 2 * active]: the experts' numbers, or -1 in a row with no token; then the weights

  TRAINER_HD int64_t active() const { return table.cols / 2; }
  TRAINER_HD int32_t& expert(int64_t token, int64_t choice) const { return table.at<int32_t>(token, choice); }
  TRAINER_HD float& weight(int64_t token, int64_t choice) const { return table.at<float>(token, active() + choice); }
};

/// Turns the router's logits into probabilities, and picks the largest. Of equal ones the first expert wins. A token
/// whose logits are not finite gets weights that are NaN.
struct Route : PerRow {
  Tensor scores;  ///< fp32 [tokens, experts]
  Choices choices;
  bool renormalises = false;  ///< a token's weights sum to one

  Extent extent() const { return {scores.rows, scores.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const auto logit = [&](const auto& at) { return at.load(floats(scores, row)); };
    const auto number = [](const auto& at) { return from_bits(at.columns() | 0x4B000000U) - 0x1p23F; };
    const float zero_or_nan = across.sum([&](const auto& at) { return logit(at) * 0.0F; });
    const float log_sum = across.log_sum_exp(logit) + zero_or_nan;
    float ceiling = INFINITY;
    float latest = -1;
    float total = 0;
    for (int64_t choice = 0; choice < choices.active(); ++choice) {
      const auto if_open = [&](const auto& at) {
        const auto value = logit(at);
        const auto if_tied = select(latest < number(at), value, -INFINITY);
        return select(value < ceiling, value, select(ceiling < value, -INFINITY, if_tied));
      };
      const float best = across.max(if_open);
      latest = -across.max([&](const auto& at) { return select(if_open(at) < best, -INFINITY, 0.0F - number(at)); });
      ceiling = best;
      const float weight = expf(best - log_sum);
      total += weight;
      if (!across.leads()) continue;
      choices.expert(row, choice) = zero_or_nan == 0 ? static_cast<int32_t>(latest) : static_cast<int32_t>(choice);
      choices.weight(row, choice) = weight;
    }
    for (int64_t choice = 0; renormalises && across.leads() && choice < choices.active(); ++choice)
      choices.weight(row, choice) /= total;
    across.each([&](const auto& at) { at.store(floats(scores, row), exp(logit(at) - log_sum)); });
  }
};

/// The logits' gradient, from that of the weights and from the auxiliary loss, which is the sum over tokens and experts
/// of balance * counts[expert] * probability.
struct RouteBackward : PerRow {
  Tensor probabilities;
  Choices choices;
  Tensor d_weights;  ///< fp32 [tokens, active]
  Tensor d_logits;
  bool renormalises = false;
  Tensor counts;  ///< fp32 [1, experts]; absent without that loss
  float balance = 0;
  const float* loss_scale = nullptr;

  Extent extent() const { return {probabilities.rows, probabilities.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const auto probability = [&](const auto& at) { return at.load(floats(probabilities, row)); };
    const auto count = [&](const auto& at) { return load_or_zero(at, floats(counts)); };
    const float scale = counts ? balance * *loss_scale : 0.0F;
    const float mean_count = across.sum([&](const auto& at) { return probability(at) * count(at); });
    float along = 0;
    for (int64_t choice = 0; choice < choices.active(); ++choice)
      along += d_weights.at<float>(row, choice) * choices.weight(row, choice);
    across.each([&](const auto& at) {
      auto gradient = probability(at) * ((count(at) - mean_count) * scale - (renormalises ? 0.0F : along));
      for (int64_t choice = 0; choice < choices.active(); ++choice) {
        const float own = choices.weight(row, choice) * (d_weights.at<float>(row, choice) - (renormalises ? along : 0));
        const auto is_chosen = at.columns() == static_cast<uint32_t>(choices.expert(row, choice));
        gradient = select(is_chosen, gradient + own, gradient);
      }
      at.store(line(d_logits, row), gradient);
    });
  }
};

/// Row i of `out` counts how often run i of the tokens chose each expert from `first` on.
struct CountChoices : PerColumn {
  Choices choices;
  int64_t first = 0;
  int64_t run = 0;  ///< tokens
  Tensor out;
  bool accumulate = false;

  Extent extent() const { return {choices.table.rows, out.cols}; }
  TRAINER_HD Range part(int64_t index) const { return run_of_rows(choices.table.rows, run, index); }
  template <class Cursor>
  TRAINER_HD auto term(int64_t row, const Cursor& at) const {
    typename Cursor::Value count = 0.0F;
    for (int64_t choice = 0; choice < choices.active(); ++choice)
      count = select(at.columns() == static_cast<uint32_t>(choices.expert(row, choice) - first), count + 1.0F, count);
    return count;
  }
};

/// Replaces each row by the sum of those before it. The last row, which is not read, so gets the sum of all.
struct SumEarlierRows : Map {
  Tensor x;  ///< fp32

  Extent extent() const { return {1, x.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t /*row*/, const Cursor& at) const {
    typename Cursor::Value sum = 0.0F;
    for (int64_t row = 0; row + 1 < x.rows; ++row) {
      const auto own = at.load(floats(x, row));
      at.store(floats(x, row), sum);
      sum = sum + own;
    }
    at.store(floats(x, x.rows - 1), sum);
  }
};

/// The rows of a sorted matrix that hold anything. Only the device knows how many they are.
struct UsedRows {
  const int32_t* count = nullptr;  ///< null for all
  double usual_share = 1;          ///< for the forecast

  TRAINER_HD bool lack(int64_t row) const { return count != nullptr && row >= *count; }
};

/// The choices that go to a run of the experts, each as one row, in the order of experts and then of tokens.
struct Sorting {
  static constexpr int64_t run = 16;  ///< tokens that are counted together

  Choices choices;
  int64_t first = 0;  ///< expert
  Tensor counts;      ///< fp32 [runs + 1, experts]: of the runs before each
  Tensor starts;      ///< int32 [1, experts + 1]: each expert's first row
  Tensor places;      ///< int32 [tokens, active]: each choice's row, or -1 if it goes to another expert
  Tensor tokens;      ///< int32 [1, rows]: each row's token
  Tensor weights;     ///< fp32 [rows, 1]
};

/// Writes the starts.
struct StartExperts : Map {
  Sorting of;

  Extent extent() const { return {of.starts.cols, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t expert, const Cursor& /*at*/) const {
    int32_t start = 0;
    for (int64_t before = 0; before < expert; ++before)
      start += static_cast<int32_t>(of.counts.at<float>(of.counts.rows - 1, before));
    of.starts.at<int32_t>(0, expert) = start;
  }
};

/// Writes the places, the tokens and the weights, after the starts.
struct PlaceChoices : Map {
  Sorting of;

  Extent extent() const { return {of.places.size(), 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t index, const Cursor& /*at*/) const {
    const int64_t active = of.choices.active();
    const int64_t token = index / active;
    const int64_t choice = index - token * active;
    const int32_t expert = of.choices.expert(token, choice);
    const int64_t own = expert - of.first;
    int32_t row = -1;
    if (own >= 0 && own < of.counts.cols) {
      row = of.starts.at<int32_t>(0, own) + static_cast<int32_t>(of.counts.at<float>(token / Sorting::run, own));
      for (int64_t earlier = token - token % Sorting::run; earlier < token; ++earlier) {
        for (int64_t i = 0; i < active; ++i) row += of.choices.expert(earlier, i) == expert ? 1 : 0;
      }
      of.tokens.at<int32_t>(0, row) = static_cast<int32_t>(token);
      of.weights.at<float>(row, 0) = of.choices.weight(token, choice);
    }
    of.places.at<int32_t>(token, choice) = row;
  }
};

/// out[row] = x[the row's token]
struct Dispatch : Map {
  Tensor out, x, tokens;
  UsedRows used;

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    if (!used.lack(row)) at.store(line(out, row), at.load(line(x, tokens.at<int32_t>(0, row))));
  }
};

/// out[token] = the sum of the token's rows of `sorted`.
struct Collect : Map {
  Tensor out, sorted, places;
  double usual_share = 1;  ///< of the rows that are used, for the forecast

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t token, const Cursor& at) const {
    typename Cursor::Value sum = 0.0F;
    for (int64_t choice = 0; choice < places.cols; ++choice) {
      if (const int32_t row = places.at<int32_t>(token, choice); row >= 0) sum = sum + at.load(line(sorted, row));
    }
    at.store(line(out, token), sum);
  }
};

/// An expert's activation function times each row's weight. The projection after it is linear, so this weighs the
/// expert's result, which then need not be kept for the weight's gradient.
struct WeightedActivation {
  Activation activation;
  Tensor weights;        ///< fp32 [rows, 1]
  bool sigmoid = false;  ///< of which those are the inputs
  UsedRows used;

  TRAINER_HD float weight(int64_t row) const {
    const float given = weights.at<float>(row, 0);
    return sigmoid ? 1 / (1 + expf(-given)) : given;
  }
};

struct ActivateExperts : Map {
  WeightedActivation in;
  Tensor out;

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    if (in.used.lack(row)) return;
    const auto terms = in.activation.terms(row, at);
    at.store(line(out, row), terms.slope.value * terms.factor * in.weight(row));
  }
};

struct ActivateExpertsBackward : PerRow {
  WeightedActivation in;
  Tensor d_out, d_x, d_up;
  Tensor d_weights;  ///< fp32 [rows, 1]

  Extent extent() const { return {d_out.rows, d_out.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    if (in.used.lack(row)) return;
    const float weight = in.weight(row);
    const float d_weight = across.sum([&](const auto& at) {
      const auto gradient = at.load(line(d_out, row));
      const auto terms = in.activation.terms(row, at);
      at.store(line(d_x, row), gradient * weight * terms.slope.derivative * terms.factor);
      at.store(line(d_up, row), gradient * weight * terms.slope.value);
      return gradient * terms.slope.value * terms.factor;
    });
    if (across.leads()) d_weights.at<float>(row, 0) = in.sigmoid ? d_weight * weight * (1 - weight) : d_weight;
  }
};

}  // namespace trainer::op
