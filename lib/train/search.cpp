#include "train/search.h"

#include <algorithm>

#include "base/error.h"
#include "train/plan_text.h"
#include "train/settling.h"

namespace trainer {
namespace {

template <class T>
std::vector<T> given_or(const std::optional<T>& given, std::vector<T> choices) {
  return given ? std::vector<T>{*given} : std::move(choices);
}

/// Estimates within this factor count as equal.
constexpr double as_fast = 1.01;

/// The fastest first, and of those that count as equal the smallest.
void rank(std::vector<Plan>& plans) {
  std::ranges::stable_sort(plans, {}, [](const Plan& plan) { return plan.forecast.seconds; });
  const auto slower = std::ranges::find_if(
      plans, [&](const Plan& plan) { return plan.forecast.seconds > as_fast * plans.front().forecast.seconds; });
  std::ranges::stable_sort(plans.begin(), slower, {}, [](const Plan& plan) { return plan.forecast.peak(); });
}

/// Recomputing or offloading more always costs time and saves memory, which bounds the search.
class Search {
 public:
  Search(const RunConfig& config, const Recipe& recipe, const Hardware& hardware)
      : given_(config), recipe_(recipe), hardware_(hardware), data_(data_ranks(config.parallel, hardware)) {
    RunConfig candidate = config;
    const Layout plain{.mesh = {.pipeline = static_cast<int>(config.parallel.pipeline)}, .unit = config.parallel.unit};
    Recipe one_sequence = recipe;
    one_sequence.batch_size = 1;
    const int64_t units = std::ssize(Blueprint(one_sequence, plain, 0).units);
    // Offloading depends on links and disks that the estimate knows little about, so it is a last resort.
    for (const Offload offload : offloads()) {
      candidate.memory.offload = offload;
      candidate.memory.offloaded_units = offload == Offload::none ? 0 : config.memory.offloaded_units.value_or(units);
      for (const auto& [sharding, group] : shardings()) {
        candidate.parallel.sharding = sharding;
        candidate.parallel.shard_group = group;
        for (const PipelineSchedule schedule : schedules()) {
          candidate.parallel.schedule = schedule;
          for (const Clipping method : clippings()) {
            if (recipe.privacy) candidate.privacy->method = method;
            try_batches(candidate);
          }
        }
      }
      if (!fitting_.empty()) break;
    }
  }

  /// Those that fit, the fastest first; else the smallest alone.
  std::vector<Plan> results(size_t most) {
    constexpr size_t refined = 3;
    rank(fitting_);
    for (size_t i = 0; i < std::min(refined, fitting_.size()); ++i) refine(fitting_[i]);
    rank(fitting_);
    std::vector<Plan> plans;
    for (const Plan& sampled : fitting_) {
      const auto alike = [&](const Plan& plan) {
        return plan.config.parallel.sharding == sampled.config.parallel.sharding;
      };
      if (plans.size() == most || std::ranges::any_of(plans, alike)) continue;
      if (const Plan plan = try_out(sampled.config, Detail::exact); plan.fits)
        plans.push_back(with_fp8_kept(lightened(plan)));
    }
    if (plans.empty()) plans.push_back(try_out(smallest_->config, Detail::exact));
    return plans;
  }

 private:
  using Group = std::optional<int64_t>;

  std::vector<std::pair<Sharding, Group>> shardings() const {
    const ParallelConfig& parallel = given_.parallel;
    if (parallel.sharding) return {{*parallel.sharding, parallel.shard_group}};
    if (data_ == 1 && !parallel.shard_group) return {{Sharding::none, {}}};
    std::vector<std::pair<Sharding, Group>> choices;
    for (const Sharding sharding : {Sharding::zero1, Sharding::zero2, Sharding::zero3})
      choices.emplace_back(sharding, parallel.shard_group);
    const int64_t on_host = hardware_.ranks_per_host / parallel.tensor;
    if (!parallel.shard_group && on_host > 1 && on_host < data_ && data_ % on_host == 0)
      choices.emplace_back(Sharding::zero3, on_host);
    return choices;
  }

  std::vector<Clipping> clippings() const {
    if (!recipe_.privacy) return {Clipping::defer};
    return given_or(given_.privacy->method, recipe_.type == DType::fp16 ? std::vector{Clipping::keep}
                                                                        : std::vector{Clipping::defer, Clipping::keep});
  }

  std::vector<int64_t> micro_batch_sizes(const RunConfig& config) const {
    if (recipe_.privacy && config.privacy->method == Clipping::keep) return {given_.train.micro_batch_size.value_or(1)};
    const int64_t enough_tokens = hardware_.kind == DeviceKind::cpu ? 2048 : 16384;
    const int64_t per_rank = ceil_div(recipe_.batch_size, data_);
    std::vector<int64_t> sizes;
    for (int64_t size = std::min(per_rank, ceil_div(enough_tokens, recipe_.sequence_length)); size > 0; size /= 2) {
      sizes.push_back(ceil_div(per_rank, ceil_div(per_rank, size)));
    }
    return given_or(given_.train.micro_batch_size, sizes);
  }

  std::vector<int64_t> waves(const RunConfig& config) const {
    const bool moves =
        config.memory.offload != Offload::none || (data_ > 1 && config.parallel.sharding >= Sharding::zero2);
    const int64_t micro_batches = ceil_div(recipe_.batch_size, data_ * *config.train.micro_batch_size);
    std::vector<int64_t> choices{1};
    // A private pipeline empties after each wave.
    const bool gains = config.parallel.pipeline == 1 ? moves : recipe_.privacy.has_value();
    while (gains && choices.back() < std::min<int64_t>(micro_batches, 64)) {
      choices.push_back(std::min(4 * choices.back(), micro_batches));
    }
    return given_or(given_.memory.wave, choices);
  }

  std::vector<PipelineSchedule> schedules() const {
    std::vector choices{PipelineSchedule::one_forward_one_backward};
    if (given_.parallel.pipeline > 1 && !recipe_.privacy) choices.push_back(PipelineSchedule::zero_bubble);
    return given_or(given_.parallel.schedule, choices);
  }

  std::vector<Offload> offloads() const {
    const bool helps = hardware_.kind == DeviceKind::cuda || given_.memory.offload_path;
    return given_or(given_.memory.offload,
                    helps ? std::vector{Offload::none, Offload::optimizer, Offload::all} : std::vector{Offload::none});
  }

  void try_batches(RunConfig config) {
    for (const int64_t size : micro_batch_sizes(config)) {
      config.train.micro_batch_size = size;
      for (const int64_t wave : waves(config)) {
        config.memory.wave = wave;
        if (!try_recomputation(config)) break;
      }
    }
  }

  /// Notes the plan that fits with the least recomputation, and returns whether there is one.
  bool try_recomputation(RunConfig config) {
    const std::vector<Recompute> recomputes = given_or(
        given_.memory.recompute, recipe_.tuning.trains ? std::vector{Recompute::none, Recompute::light, Recompute::full}
                                                       : std::vector{Recompute::none});
    const auto with = [&](Recompute recompute) {
      config.memory.recompute = recompute;
      config.memory.recomputed_blocks =
          recompute == Recompute::none ? 0 : given_.memory.recomputed_blocks.value_or(recipe_.architecture.layers);
      Plan plan = try_out(config, Detail::sampled);
      if (!smallest_ || plan.forecast.peak() < smallest_->forecast.peak()) smallest_ = plan;
      return plan;
    };
    const Plan heaviest = with(recomputes.back());
    if (!heaviest.fits) return false;
    for (const Recompute recompute : recomputes) {
      Plan plan = recompute == recomputes.back() ? heaviest : with(recompute);
      if (!plan.fits) continue;
      fitting_.push_back(std::move(plan));
      break;
    }
    return true;
  }

  /// Offloads, and then recomputes, no more than it must.
  void refine(Plan& plan) const {
    const auto lower = [&](std::optional<int64_t> MemoryConfig::* count) {
      for (int64_t too_few = 0; too_few + 1 < *(plan.config.memory.*count);) {
        RunConfig config = plan.config;
        config.memory.*count = (too_few + *(config.memory.*count)) / 2;
        if (Plan lighter = try_out(config, Detail::sampled); lighter.fits) {
          plan = std::move(lighter);
        } else {
          too_few = *(config.memory.*count);
        }
      }
    };
    if (!given_.memory.offload && !given_.memory.offloaded_units) lower(&MemoryConfig::offloaded_units);
    if (!given_.memory.recompute && !given_.memory.recomputed_blocks) lower(&MemoryConfig::recomputed_blocks);
  }

  /// Recomputes the activation functions although all fits, if that saves far more memory than it costs time.
  Plan lightened(const Plan& plan) const {
    if (!recipe_.tuning.trains || given_.memory.recompute || plan.config.memory.recompute != Recompute::none)
      return plan;
    RunConfig config = plan.config;
    config.memory.recompute = Recompute::light;
    config.memory.recomputed_blocks = given_.memory.recomputed_blocks.value_or(recipe_.architecture.layers);
    const Plan light = try_out(config, Detail::exact);
    const bool pays = light.forecast.seconds <= as_fast * plan.forecast.seconds &&
                      light.forecast.peak() < plan.forecast.peak() - plan.forecast.peak() / 25;
    return pays ? light : plan;
  }

  /// Spends memory that is left over on casting the weights once a step, which changes no bit of the result.
  Plan with_fp8_kept(const Plan& plan) const {
    if (!recipe_.fp8) return plan;
    const Plan kept = try_out(plan.config, Detail::exact, Fp8Weights::Lifetime::step);
    return kept.fits && as_fast * kept.forecast.seconds < plan.forecast.seconds ? kept : plan;
  }

  Plan try_out(const RunConfig& config, Detail detail, Fp8Weights::Lifetime fp8 = Fp8Weights::Lifetime::turn) const {
    Plan plan{config, layout_of(config, recipe_, hardware_)};
    plan.layout.fp8_weights = fp8;
    plan.forecast = forecast(recipe_, plan.layout, hardware_, detail);
    // A sampled forecast leaves room for the rest of the step's batches, and for packing that turns out less tight.
    const int64_t margin = detail == Detail::sampled ? plan.forecast.peak() / 200 : 0;
    plan.fits = plan.forecast.peak() + margin <= memory_limit(config, hardware_) &&
                plan.forecast.host_memory <= hardware_.host_memory;
    return plan;
  }

  const RunConfig& given_;
  const Recipe& recipe_;
  const Hardware& hardware_;
  int data_;
  std::vector<Plan> fitting_;
  std::optional<Plan> smallest_;
};

}  // namespace

int64_t memory_limit(const RunConfig& config, const Hardware& hardware) {
  return config.memory.limit.value_or(hardware.memory);
}

Plan best_plan(const RunConfig& config, const Recipe& recipe, const Hardware& hardware) {
  return Search(config, recipe, hardware).results(1).front();
}

Plan fitting_plan(const RunConfig& config, const Recipe& recipe, const Hardware& hardware) {
  Plan plan = best_plan(config, recipe, hardware);
  if (!plan.fits) {
    throw SettingError("memory.limit", "is {} a rank{}, but this run needs {}. {}",
                       format_bytes(memory_limit(config, hardware)), config.memory.limit ? "" : " (what is free)",
                       format_bytes(plan.forecast.peak()),
                       remedy_text(plan, alternative_plans(config, recipe, hardware), hardware));
  }
  return plan;
}

std::vector<Plan> alternative_plans(const RunConfig& config, const Recipe& recipe, const Hardware& hardware) {
  RunConfig open = config;
  open.parallel = {
      .unit = config.parallel.unit, .reduce_dtype = config.parallel.reduce_dtype, .timeout = config.parallel.timeout};
  open.memory = {.offload_path = config.memory.offload_path, .limit = config.memory.limit};
  open.train.micro_batch_size.reset();
  if (open.privacy) open.privacy->method.reset();

  std::vector<std::pair<int, int>> degrees{{1, 1}, {2, 1}, {1, 2}};
  if (hardware.ranks_per_host > 2) degrees.emplace_back(hardware.ranks_per_host, 1);
  std::vector<Plan> plans;
  for (const auto& [tensor, pipeline] : degrees) {
    open.parallel.tensor = tensor;
    open.parallel.pipeline = pipeline;
    try {
      const std::vector<Plan> found = Search(open, recipe, hardware).results(tensor * pipeline == 1 ? 3 : 1);
      std::ranges::copy_if(found, std::back_inserter(plans), &Plan::fits);
    } catch (const SettingError&) {
      continue;  // These degrees don't suit the model or the ranks.
    }
  }
  rank(plans);
  return plans;
}

}  // namespace trainer
