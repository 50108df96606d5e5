#pragma once

#include "kernels/formulas/formula.h"
#include "kernels/formulas/preference.h"

namespace trainer::op {

/// The scalars of training. They stay on the device, so that a step never waits for the host.
struct StepState {
  // Summed over all ranks, as one run of doubles.
  double loss_sum = 0;
  double gradient_squares = 0;
  double pair_sums[pair_figures]{};  ///< by PairFigure

  // Carried from step to step.
  int64_t updates = 0;
  int64_t updates_at_this_scale = 0;
  float loss_scale = 1;

  // Decided for this step.
  float gradient_norm = 0;
  float gradient_factor = 0;
  float first_correction = 0;
  float second_correction = 0;
  int32_t skipped = 0;
};

/// Turns the summed squares into the clipping factor, or into the decision to skip the step, and moves the loss scale.
struct Decide : Map {
  StepState* state = nullptr;
  float clip_norm = 0;
  double beta1 = 0;
  double beta2 = 0;
  bool dynamic_scale = false;

  static constexpr int64_t growth_interval = 2000;

  static Extent extent() { return {1, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t /*row*/, const Cursor& /*at*/) const {
    StepState& s = *state;
    s.gradient_norm = static_cast<float>(::sqrt(s.gradient_squares)) / s.loss_scale;
    s.skipped = s.gradient_norm < INFINITY && ::fabs(s.loss_sum) < INFINITY ? 0 : 1;
    if (s.skipped) {
      if (dynamic_scale) s.loss_scale = fmaxf(s.loss_scale / 2, 1.0F);
      s.updates_at_this_scale = 0;
      return;
    }
    const float clip = clip_norm > 0 ? fminf(1.0F, clip_norm / (s.gradient_norm + 1e-6F)) : 1.0F;
    s.gradient_factor = clip / s.loss_scale;
    const auto count = static_cast<double>(++s.updates);
    s.first_correction = static_cast<float>(1 / (1 - ::pow(beta1, count)));
    s.second_correction = static_cast<float>(1 / ::sqrt(1 - ::pow(beta2, count)));
    if (dynamic_scale && ++s.updates_at_this_scale == growth_interval) {
      s.loss_scale *= 2;
      s.updates_at_this_scale = 0;
    }
  }
};

/// The fp32 value of a trained weight. An fp32 weight is its own master, and an fp16 weight has a whole copy. A bf16
/// weight is the upper half of its master, rounded, so the lower 16 bits complete it exactly.
struct Master {
  Tensor weight;
  Tensor rest;  ///< absent, fp32 or int16

  template <class Cursor>
  TRAINER_HD auto load(const Cursor& at) const {
    if (rest.type != DType::int16) return at.load(line(rest ? rest : weight));
    const auto lower = at.load_bits(line(rest));
    return from_bits(((at.load_bits(line(weight)) - (lower >> 15)) << 16) | lower);
  }
  template <class Cursor, class Value>
  TRAINER_HD void store(const Cursor& at, Value value) const {
    if (rest.type == DType::int16) {
      at.store_bits(line(weight), (bits_of(value) + 0x8000U) >> 16);
      at.store_bits(line(rest), bits_of(value) & 0xFFFFU);
      return;
    }
    at.store(line(weight), value);
    if (rest) at.store(line(rest), value);
  }
};

/// Moves masters to or from plain fp32 values.
struct CopyMaster : Map {
  enum class Direction { read, write };
  Master master;
  Tensor values;
  Direction direction = Direction::read;

  Extent extent() const { return {1, values.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t /*row*/, const Cursor& at) const {
    if (direction == Direction::read) {
      at.store(line(values), master.load(at));
    } else {
      master.store(at, at.load(line(values)));
    }
  }
};

/// One optimizer step, as PyTorch defines it: AdamW where there is a second moment, else SGD.
struct Update : Map {
  Master master;
  Tensor gradient, first_moment, second_moment;
  const StepState* state = nullptr;
  float lr = 0;
  float weight_decay = 0;
  float momentum = 0;
  float first_share = 0;   ///< 1 - beta1, and
  float second_share = 0;  ///< 1 - beta2, each rounded once
  float eps = 0;

  // Where the moments are bf16 there is no master either. All three are then rounded up or down at random, in
  // proportion to their distance from each neighbour, so that changes too small for bf16 still add up.
  bool stochastic = false;
  uint64_t rounding_key = 0;
  uint32_t first_element = 0;

  template <class Value, class Cursor>
  TRAINER_HD Value rounded(Value value, uint64_t which, const Cursor& at) const {
    if (!stochastic) return value;
    const auto noise = hashed(at.columns() + first_element, rounding_key * (2 * which + 1)) >> 16;
    return from_bits((bits_of(value) + noise) & 0xFFFF0000U);
  }

  Extent extent() const { return {1, gradient.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t /*row*/, const Cursor& at) const {
    if (state->skipped) return;
    auto weight = master.load(at);
    const auto g = at.load(line(gradient)) * state->gradient_factor;
    auto m = load_or_zero(at, line(first_moment));
    if (second_moment) {
      auto v = at.load(line(second_moment));
      m = m + (g - m) * first_share;
      v = v + (g * g - v) * second_share;
      at.store(line(second_moment), rounded(v, 2, at));
      const auto step = m * (lr * state->first_correction) / (sqrt(v) * state->second_correction + eps);
      weight = weight * (1 - lr * weight_decay) - step;
    } else {
      m = m * momentum + g + weight * weight_decay;
      weight = weight - m * lr;
    }
    if (first_moment) at.store(line(first_moment), rounded(m, 1, at));
    master.store(at, rounded(weight, 0, at));
  }
};

}  // namespace trainer::op
