#include "planner/search.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "planner/plan_text.h"
#include "planner/recipe.h"

namespace trainer {
namespace {

template <class T>
std::vector<T> given_or(const std::optional<T>& given, std::vector<T> choices) {
  return given ? std::vector<T>{*given} : std::move(choices);
}

/// Estimates within this factor count as equal. Memory that a GPU's run leaves free serves nobody else.
double as_fast_on(const Hardware& hardware) { return hardware.kind == DeviceKind::cuda ? 1.002 : 1.01; }

/// The fastest first, and of those that count as equal the smallest.
void rank(std::vector<Plan>& plans, double as_fast) {
  std::ranges::stable_sort(plans, {}, [](const Plan& plan) { return plan.forecast.seconds; });
  const auto slower = std::ranges::find_if(
      plans, [&](const Plan& plan) { return plan.forecast.seconds > as_fast * plans.front().forecast.seconds; });
  std::ranges::stable_sort(plans.begin(), slower, {}, [](const Plan& plan) { return plan.forecast.peak(); });
}

/// Whether the config spells out its layout, as the one that a run has recorded does.
bool is_spelled_out(const RunConfig& config) {
  const MemoryConfig& memory = config.memory;
  return config.parallel.sharding && config.parallel.schedule && config.train.micro_batch_size && memory.wave &&
         memory.recompute && memory.recomputed_blocks && memory.offload && memory.offloaded_units;
}

/// Recomputing or offloading more always costs time and saves memory, which bounds the search.
class Search {
 public:
  Search(const RunConfig& config, const Recipe& recipe, const Hardware& hardware, int64_t limit)
      : given_(config),
        recipe_(recipe),
        hardware_(hardware),
        limit_(limit),
        as_fast_(as_fast_on(hardware)),
        data_(data_ranks(config.parallel, hardware)),
        groups_(data_groups(config.parallel, recipe.architecture, hardware)) {
    RunConfig candidate = config;
    candidate.memory.logits = config.memory.logits.value_or(least_logit_bytes(hardware.kind));
    const int64_t chunk = usual_mlp_chunk(recipe.sequence_tokens() / config.parallel.context, hardware.kind);
    candidate.memory.mlp_chunk = config.memory.mlp_chunk.value_or(is_spelled_out(config) ? 0 : chunk);
    const Layout plain{.mesh = {.pipeline = static_cast<int>(config.parallel.pipeline),
                                .expert = static_cast<int>(config.parallel.expert)},
                       .unit = config.parallel.unit};
    Recipe one_sequence = recipe;
    one_sequence.batch_size = 1;
    units_ = std::ssize(RankPlan(one_sequence, plain, 0).units);
    // Offloading takes host memory or disk from others, and links that they may be using, so it is a last resort.
    for (const Offload offload : offloads()) {
      candidate.memory.offload = offload;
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

  /// Those that fit, each with another sharding, the fastest first; else the nearest to fitting alone.
  std::vector<Plan> results(size_t most) {
    constexpr size_t finalists = 3;
    rank(fitting_, as_fast_);
    std::set<Sharding> seen;
    for (size_t i = 0; i < fitting_.size(); ++i) {
      const bool leads_its_sharding = seen.insert(*fitting_[i].config.parallel.sharding).second;
      if (i < finalists || (most > 1 && leads_its_sharding)) enlarge_logits(fitting_[i]);
    }
    rank(fitting_, as_fast_);
    std::vector<Plan> plans;
    for (const Plan& sampled : fitting_) {
      const auto alike = [&](const Plan& plan) {
        return plan.config.parallel.sharding == sampled.config.parallel.sharding;
      };
      if (plans.size() == most || std::ranges::any_of(plans, alike)) continue;
      if (const Plan plan = try_out(sampled.config, Detail::exact); plan.fits)
        plans.push_back(with_fp8_kept(lightened(plan)));
    }
    if (plans.empty()) plans.push_back(try_out((short_of_host_ ? short_of_host_ : smallest_)->config, Detail::exact));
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
    // On a GPU each micro-batch reads and writes all the fp32 gradients, so the sizes between halves are worth a try.
    const bool on_gpu = hardware_.kind == DeviceKind::cuda;
    const int64_t per_rank = ceil_div(recipe_.batch_size, groups_);
    const int64_t most_tokens = (on_gpu ? 32768 : 2048) * given_.parallel.context;
    std::vector<int64_t> sizes;
    for (int64_t size = std::min(per_rank, ceil_div(most_tokens, recipe_.sequence_tokens())); size > 0;) {
      sizes.push_back(ceil_div(per_rank, ceil_div(per_rank, size)));
      size = on_gpu ? 3 * sizes.back() / 4 : sizes.back() / 2;
    }
    return given_or(given_.train.micro_batch_size, sizes);
  }

  std::vector<int64_t> waves(const RunConfig& config) const {
    const bool moves =
        config.memory.offload != Offload::none || (data_ > 1 && config.parallel.sharding >= Sharding::zero2);
    const int64_t micro_batches = ceil_div(recipe_.batch_size, groups_ * *config.train.micro_batch_size);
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

  /// From the largest micro-batch down, until a smaller one frees memory that nothing needs and only costs time.
  void try_batches(RunConfig config) {
    double best = INFINITY;
    for (const int64_t size : micro_batch_sizes(config)) {
      config.train.micro_batch_size = size;
      double own_best = INFINITY;
      bool is_cramped = config.memory.offload != Offload::none;
      for (const int64_t wave : waves(config)) {
        config.memory.wave = wave;
        std::optional<Plan> plan = fastest(config, as_fast_ * best);
        is_cramped = is_cramped || !plan || plan->config.memory.recompute != Recompute::none;
        if (!plan) break;
        if (!plan->fits) continue;
        own_best = std::min(own_best, plan->forecast.seconds);
        best = std::min(best, own_best);
        fitting_.push_back(std::move(*plan));
      }
      if (!is_cramped && own_best > as_fast_ * best && given_.parallel.pipeline == 1) return;
    }
  }

  /// The best share of recomputation and offloading for these batches. Absent if none fits the device. One that cannot
  /// come under `to_beat` seconds may recompute more than it must.
  std::optional<Plan> fastest(RunConfig config, double to_beat = INFINITY) {
    const MemoryConfig& given = given_.memory;
    const bool offloads = config.memory.offload != Offload::none;
    const bool chooses_units = offloads && !given.offload && !given.offloaded_units;
    const std::vector<Recompute> recomputes = given_or(
        given.recompute, recipe_.tuning.trains ? std::vector{Recompute::none, Recompute::light, Recompute::full}
                                               : std::vector{Recompute::none});
    config.memory.offloaded_units = offloads ? given.offloaded_units.value_or(units_) : 0;
    const auto with = [&](Recompute recompute) {
      config.memory.recompute = recompute;
      config.memory.recomputed_blocks =
          recompute == Recompute::none ? 0 : given.recomputed_blocks.value_or(recipe_.architecture.layers);
      Plan plan = try_out(config, Detail::sampled);
      if (!smallest_ || plan.forecast.peak() < smallest_->forecast.peak()) smallest_ = plan;
      return plan;
    };
    const Plan heaviest = with(recomputes.back());
    if (room_of(heaviest, Detail::sampled) < 0) return {};
    std::optional<Plan> best;
    double least_seconds = 0;  // of the plans still to come
    for (const Recompute recompute : recomputes) {
      Plan plan = recompute == recomputes.back() ? heaviest : with(recompute);
      if (room_of(plan, Detail::sampled) < 0) {
        if (!chooses_units) least_seconds = plan.forecast.seconds;
        continue;
      }
      if (chooses_units) lower(plan, &MemoryConfig::offloaded_units);
      if (!given.recompute && !given.recomputed_blocks && least_seconds < to_beat)
        lower(plan, &MemoryConfig::recomputed_blocks);
      if (!plan.fits && (!short_of_host_ || plan.forecast.host_memory < short_of_host_->forecast.host_memory))
        short_of_host_ = plan;
      if (!best || !best->fits || (plan.fits && plan.forecast.seconds < best->forecast.seconds)) best = plan;
      // More recomputation can pay only by offloading less.
      if (!chooses_units) break;
    }
    return best;
  }

  /// Finds the fewest blocks or units with which the plan fits the device. Each saves about as much as the next, so a
  /// line through the last two tries points near the answer.
  void lower(Plan& plan, std::optional<int64_t> MemoryConfig::* count) const {
    constexpr int aimed_tries = 4;
    int64_t too_few = 0;
    int64_t last = *(plan.config.memory.*count);
    int64_t last_room = room_of(plan, Detail::sampled);
    int64_t next = last / 2;
    for (int tries = 1; too_few + 1 < *(plan.config.memory.*count); ++tries) {
      RunConfig config = plan.config;
      next = std::clamp(next, too_few + 1, *(config.memory.*count) - 1);
      config.memory.*count = next;
      Plan lighter = try_out(config, Detail::sampled);
      const int64_t room = room_of(lighter, Detail::sampled);
      if (room >= 0) {
        plan = std::move(lighter);
      } else {
        too_few = next;
      }
      const int64_t each = (room - std::exchange(last_room, room)) / (next - std::exchange(last, next));
      next = each > 0 && tries < aimed_tries ? next - (room >= 0 ? room / each : -ceil_div(-room, each))
                                             : (too_few + *(plan.config.memory.*count)) / 2;
    }
  }

  /// Doubles the head's chunk while that gains more than making room for it costs. Each chunk reads and writes the
  /// head's whole gradient.
  void enlarge_logits(Plan& plan) {
    if (given_.memory.logits || !recipe_.tuning.trains || is_spelled_out(given_)) return;
    constexpr int64_t most_times = 8;  // A GPU's chunk then still has fewer than 2^31 logits.
    for (RunConfig config = plan.config; *config.memory.logits < most_times * least_logit_bytes(hardware_.kind);) {
      *config.memory.logits *= 2;
      std::optional<Plan> larger = fastest(config, plan.forecast.seconds);
      if (!larger || !larger->fits || as_fast_ * larger->forecast.seconds >= plan.forecast.seconds) return;
      plan = std::move(*larger);
    }
  }

  /// Recomputes the activation functions although all fits, if that saves far more memory than it costs time.
  Plan lightened(const Plan& plan) const {
    if (!recipe_.tuning.trains || given_.memory.recompute || plan.config.memory.recompute != Recompute::none)
      return plan;
    RunConfig config = plan.config;
    config.memory.recompute = Recompute::light;
    config.memory.recomputed_blocks = given_.memory.recomputed_blocks.value_or(recipe_.architecture.layers);
    const Plan light = try_out(config, Detail::exact);
    const bool pays = light.forecast.seconds <= as_fast_ * plan.forecast.seconds &&
                      light.forecast.peak() < plan.forecast.peak() - plan.forecast.peak() / 25;
    return pays && light.fits ? light : plan;
  }

  /// Spends memory that is left over on casting the weights once a step, which changes no bit of the result.
  Plan with_fp8_kept(const Plan& plan) const {
    if (!recipe_.fp8) return plan;
    const Plan kept = try_out(plan.config, Detail::exact, Fp8Weights::Lifetime::step);
    return kept.fits && as_fast_ * kept.forecast.seconds < plan.forecast.seconds ? kept : plan;
  }

  Plan try_out(const RunConfig& config, Detail detail, Fp8Weights::Lifetime fp8 = Fp8Weights::Lifetime::turn) const {
    Plan plan{config, layout_of(config, recipe_, hardware_)};
    plan.layout.fp8_weights = fp8;
    plan.forecast = forecast(recipe_, plan.layout, hardware_, detail);
    plan.fits = room_of(plan, detail) >= 0 && plan.forecast.host_memory <= hardware_.host_memory;
    return plan;
  }

  /// The device's memory that the plan leaves.
  int64_t room_of(const Plan& plan, Detail detail) const {
    // A sampled forecast leaves room for the rest of the step's batches, and for packing that turns out less tight.
    const int64_t margin = detail == Detail::sampled ? plan.forecast.peak() / 200 : 0;
    return limit_ - plan.forecast.peak() - margin;
  }

  const RunConfig& given_;
  const Recipe& recipe_;
  const Hardware& hardware_;
  int64_t limit_;
  double as_fast_;
  int data_;    ///< the ranks that weights may be sharded over
  int groups_;  ///< of those, which see different sequences
  int64_t units_ = 0;
  std::vector<Plan> fitting_;
  std::optional<Plan> smallest_;
  std::optional<Plan> short_of_host_;  ///< of those that fit only the device, the one that offloads least
};

/// NCCL allocates as it first uses each connection, and how much depends on the links and on its version.
int64_t nccl_margin(const RunConfig& config, const Hardware& hardware) {
  const bool applies = hardware.kind == DeviceKind::cuda && hardware.ranks > 1;
  if (!applies || config.memory.limit || is_spelled_out(config)) return 0;
  return std::max(int64_t{1} << 30, hardware.memory / 25);
}

std::vector<Plan> search(const RunConfig& config, const Recipe& recipe, const Hardware& hardware, size_t most) {
  const int64_t limit = memory_limit(config, hardware);
  if (const int64_t margin = nccl_margin(config, hardware); margin > 0) {
    std::vector<Plan> plans = Search(config, recipe, hardware, limit - margin).results(most);
    if (plans.front().fits) return plans;
  }
  return Search(config, recipe, hardware, limit).results(most);
}

}  // namespace

int64_t memory_limit(const RunConfig& config, const Hardware& hardware) {
  return config.memory.limit.value_or(hardware.memory);
}

Plan best_plan(const RunConfig& config, const Recipe& recipe, const Hardware& hardware) {
  return search(config, recipe, hardware, 1).front();
}

void require_fit(const Plan& plan, const Recipe& recipe, const Hardware& hardware) {
  if (plan.fits) return;
  const RunConfig& config = plan.config;
  const int64_t limit = memory_limit(config, hardware);
  const std::string remedy = remedy_text(plan, alternative_plans(config, recipe, hardware), hardware);
  if (plan.forecast.peak() <= limit) {
    throw SettingError("memory.offload", "needs {} of host memory a rank, but only {} is free. {}",
                       format_bytes(plan.forecast.host_memory), format_bytes(hardware.host_memory), remedy);
  }
  throw SettingError("memory.limit", "is {} a rank{}, but this run needs {}. {}", format_bytes(limit),
                     config.memory.limit ? "" : " (what is free)", format_bytes(plan.forecast.peak()), remedy);
}

bool lacks_memory(const SettingError& error) {
  return error.key() == "memory.limit" || error.key() == "memory.offload";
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
  const auto add_plans = [&](int tensor, int pipeline, int context) {
    open.parallel.tensor = tensor;
    open.parallel.pipeline = pipeline;
    open.parallel.context = context;
    try {
      const std::vector<Plan> found = search(open, recipe, hardware, tensor * pipeline * context == 1 ? 3 : 1);
      std::ranges::copy_if(found, std::back_inserter(plans), &Plan::fits);
    } catch (const SettingError&) {
      return;  // These degrees don't suit the model or the ranks.
    }
  };
  for (const auto& [tensor, pipeline] : degrees) add_plans(tensor, pipeline, 1);
  // Gathering tokens for the experts pays within a host.
  open.parallel.expert = std::min<int64_t>(hardware.ranks_per_host, recipe.architecture.mixture.experts);
  if (open.parallel.expert > 1) add_plans(1, 1, 1);
  open.parallel.expert = 1;
  // Splitting sequences pays where they are long, or fewer than the ranks.
  constexpr int64_t long_sequence = 8192;
  const bool may_pay = recipe.sequence_tokens() >= long_sequence || recipe.batch_size < hardware.ranks;
  if (may_pay || plans.empty() || config.parallel.context > 1) {
    for (const int context : context_choices({}, recipe.architecture, hardware)) {
      if (context > 1) add_plans(1, 1, context);
    }
  }
  rank(plans, as_fast_on(hardware));
  return plans;
}

}  // namespace trainer
