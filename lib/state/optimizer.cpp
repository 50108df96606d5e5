#include "state/optimizer.h"

#include <numbers>

namespace trainer {

int moments_of(const OptimizerConfig& config) {
  return config.name == OptimizerKind::adamw ? 2 : config.momentum != 0 ? 1 : 0;
}

double learning_rate(const OptimizerConfig& config, int64_t step, int64_t steps) {
  const auto now = static_cast<double>(step);
  const auto end = static_cast<double>(steps);
  const double warmup = std::ceil(config.warmup < 1 ? config.warmup * end : config.warmup);
  if (now < warmup) return config.lr * now / warmup;
  if (config.schedule == Schedule::constant) return config.lr;
  const double progress = (now - warmup) / std::max(1.0, end - warmup);
  const double left =
      config.schedule == Schedule::linear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return config.min_lr + (config.lr - config.min_lr) * left;
}

Optimizer::Optimizer(const OptimizerConfig& config, double clip_norm, LossScale scale, Device& device,
                     const Kernels& kernels)
    : config_(config),
      clip_norm_(clip_norm),
      dynamic_scale_(scale == LossScale::dynamic),
      kernels_(kernels),
      memory_(device.allocate(sizeof(op::StepState), Tier::device)) {
  set_state({.loss_scale = dynamic_scale_ ? 65536.0F : 1.0F});
}

void Optimizer::set_state(const op::StepState& state) {
  kernels_.stream().copy(memory_.get(), &state, sizeof state);
  kernels_.stream().synchronize();
}

void Optimizer::begin_step() { kernels_.zero(sums()); }

void Optimizer::sum_loss(Group& all) { all.all_reduce(kernels_.stream(), sums()); }

void Optimizer::clip(Group& all) {
  sum_loss(all);
  kernels_.run(
      op::Decide{{}, state(), static_cast<float>(clip_norm_), config_.betas[0], config_.betas[1], dynamic_scale_});
}

void Optimizer::update(Store& store, std::span<const ParamSpec> parameters, int unit, double lr, Random rounding) {
  for (const Slice& slice : store.begin_change(unit)) {
    kernels_.run(
        op::Update{.master = slice.master,
                   .gradient = slice.gradient,
                   .first_moment = slice.moments[0],
                   .second_moment = slice.moments[1],
                   .state = state(),
                   .lr = static_cast<float>(lr),
                   .weight_decay = parameters[slice.param].decays ? static_cast<float>(config_.weight_decay) : 0,
                   .momentum = static_cast<float>(config_.momentum),
                   .first_share = static_cast<float>(1 - config_.betas[0]),
                   .second_share = static_cast<float>(1 - config_.betas[1]),
                   .eps = static_cast<float>(config_.eps),
                   .stochastic = config_.state == StateType::bf16,
                   .rounding_key = rounding.fork(parameters[slice.param].name()).bits(0),
                   .first_element = static_cast<uint32_t>(slice.elements.begin)});
  }
  store.publish(unit, Part::trained);
}

}  // namespace trainer
