#include "schedule/program.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "schedule/schedule.h"

namespace trainer {
namespace {

/// Instructions to put around the passes, by the passes' indices.
struct Insertions {
  explicit Insertions(size_t passes) : before(passes), after(passes) {}
  std::vector<Program> before, after;
};

/// A unit is fetched when the unit before it comes into use, and released after its run of uses. One that would be
/// fetched again straight away is kept.
void add_fetches(const StageMap& stage_map, const Program& passes, Insertions& insertions) {
  struct Loan {
    int unit;
    size_t fetch, last_use;  // indices into `uses`
  };
  std::vector<size_t> uses;
  std::vector<Loan> loans;
  std::map<int, size_t> latest;
  size_t previous_start = 0;
  for (size_t index = 0; index < passes.size(); ++index) {
    const auto& [action, layer, micro_batch] = passes[index];
    if (action != Action::forward && (action != Action::backward || layer == 0)) continue;
    const size_t now = uses.size();
    uses.push_back(index);
    const size_t fetch = previous_start;
    for (const int unit : stage_map.units_of[layer]) {
      Loan* loan = latest.contains(unit) ? &loans[latest[unit]] : nullptr;
      if (loan == nullptr || loan->last_use + 1 < now) previous_start = now;
      if (loan != nullptr && fetch <= loan->last_use + 1) {
        loan->last_use = now;
      } else {
        latest[unit] = loans.size();
        loans.push_back({unit, fetch, now});
      }
    }
  }
  for (const Loan& loan : loans) {
    insertions.before[uses[loan.fetch]].push_back({Action::fetch, loan.unit});
    insertions.after[uses[loan.last_use]].push_back({Action::release, loan.unit});
  }
}

bool is_tied(const StageMap& stage_map, int unit) {
  const auto uses = [&](int layer) { return std::ranges::count(stage_map.units_of[layer], unit) > 0; };
  return stage_map.stages.size() > 1 && uses(0) && uses(stage_map.head());
}

/// A gradient is reduced after its last contribution, and retired when the next reductions are due, which leaves it the
/// time of one unit's backward pass. Returns the retirements that are left for the end.
Program add_reductions(const StageMap& stage_map, const ScheduleOptions& schedule_options, const Program& passes,
                       Insertions& insertions) {
  const bool ends_step = schedule_options.goal == ScheduleOptions::Goal::train;
  const int wave = schedule_options.clips_records ? schedule_options.micro_batches : schedule_options.wave;
  std::map<std::pair<int, int>, size_t> last_of_wave;
  std::map<int, size_t> last_of_step;
  for (size_t index = 0; index < passes.size(); ++index) {
    if (passes[index].action != Action::weight_gradient) continue;
    for (const int unit : stage_map.units_of[passes[index].subject]) {
      const StageMap::UnitTraits& traits = stage_map.units[unit];
      if (!traits.trains || (!ends_step && !traits.reduces_each_wave)) continue;
      last_of_wave[{unit, traits.reduces_each_wave ? passes[index].micro_batch / wave : 0}] = index;
      last_of_step[unit] = index;
    }
  }
  std::map<size_t, std::vector<int>> due;
  for (const auto& [key, index] : last_of_wave) due[index].push_back(key.first);

  Program retirements;
  for (const auto& [index, units] : due) {
    Program& here = insertions.after[index];
    here.insert(here.end(), retirements.begin(), retirements.end());
    retirements.clear();
    for (const int unit : units) {
      const bool last = ends_step && last_of_step[unit] == index;
      here.push_back({last ? Action::reduce_last : Action::reduce, unit});
      if (!last || !is_tied(stage_map, unit)) retirements.push_back({Action::retire, unit});
    }
  }
  return retirements;
}

/// An input leaves during the pass after its own, and returns during the pass before its backward pass.
void add_input_offloads(const StageMap& stage_map, const Program& passes, Insertions& insertions) {
  std::vector<size_t> computing;
  std::map<std::pair<int, int>, size_t> forward_at;
  for (size_t index = 0; index < passes.size(); ++index) {
    const auto& [action, layer, micro_batch] = passes[index];
    if (action != Action::forward && action != Action::backward) continue;
    const size_t now = computing.size();
    computing.push_back(index);
    if (!stage_map.offloads_input[layer]) continue;
    const size_t then = forward_at.try_emplace({layer, micro_batch}, now).first->second;
    if (now < then + 4) continue;
    insertions.after[computing[then]].push_back({Action::stow_input, layer, micro_batch});
    insertions.after[computing[then + 1]].push_back({Action::drop_input, layer, micro_batch});
    insertions.before[computing[now - 1]].push_back({Action::restore_input, layer, micro_batch});
  }
}

std::vector<int> trained_units(const StageMap& stage_map, int stage) {
  std::vector<int> units;
  for (int64_t layer = stage_map.stages[stage].begin; layer < stage_map.stages[stage].end; ++layer) {
    for (const int unit : stage_map.units_of[layer]) {
      if (stage_map.units[unit].trains && std::ranges::count(units, unit) == 0) units.push_back(unit);
    }
  }
  return units;
}

void add_updates(const StageMap& stage_map, int stage, Program& program) {
  const std::vector<int> units = trained_units(stage_map, stage);
  for (const int unit : units) {
    if (is_tied(stage_map, unit)) program.insert(program.end(), {{Action::tie, unit}, {Action::retire, unit}});
  }
  program.push_back({Action::clip});
  for (const int unit : units) {
    if (!stage_map.units[unit].updates_late) program.push_back({Action::update, unit});
  }
}

/// Puts the previous step's update of each late unit before its first fetch. Two units' states are on the device at a
/// time: while one is updated and leaves, the next arrives.
Program with_late_updates(const StageMap& stage_map, const Program& plain) {
  std::vector<int> order;
  for (const auto& [action, unit, micro_batch] : plain) {
    if (action == Action::fetch && stage_map.units[unit].updates_late && std::ranges::count(order, unit) == 0)
      order.push_back(unit);
  }
  Program program;
  if (!order.empty()) program.push_back({Action::load, order.front()});
  size_t next = 0;
  bool leaving = false;
  for (const Instruction& instruction : plain) {
    const bool due = next < order.size() && instruction == Instruction{Action::fetch, order[next]};
    if (due) program.push_back({Action::update, order[next]});
    program.push_back(instruction);
    if (leaving && (due || instruction.action == Action::release)) {
      program.push_back({Action::unload, order[next - 1]});
      leaving = false;
    }
    if (!due) continue;
    leaving = true;
    if (++next < order.size()) program.push_back({Action::load, order[next]});
  }
  return program;
}

Program drain_program(const StageMap& stage_map, int stage) {
  Program program;
  for (const int unit : trained_units(stage_map, stage)) {
    if (!stage_map.units[unit].updates_late) continue;
    program.insert(program.end(), {{Action::load, unit}, {Action::update, unit}, {Action::unload, unit}});
  }
  return program;
}

}  // namespace

StageMap stage_map_of(const Decoder& decoder, std::span<const Unit> units, std::span<const Range> stages) {
  StageMap stage_map{.stages = {stages.begin(), stages.end()}, .first_trained = decoder.first_trained_layer()};
  stage_map.units_of.resize(decoder.layers.size());
  stage_map.offloads_input.resize(decoder.layers.size());
  for (const auto& layer : decoder.layers) stage_map.flushes_at_once.push_back(layer->flushes_at_once);
  for (int unit = 0; unit < std::ssize(units); ++unit) {
    for (const int layer : units[unit].layers) stage_map.units_of[layer].push_back(unit);
    const Unit& own = units[unit];
    stage_map.units.push_back({own.trains(), own.scatters_gradient, own.trains() && own.offload != Offload::none});
  }
  return stage_map;
}

std::vector<Range> balance_stages(const Decoder& decoder, int stages, double attention_flops_per_block) {
  // The embedding costs nothing, and stays with the first block. The head may have a stage to itself.
  std::vector<int64_t> starts{0};
  std::vector<double> cost_before{0};
  double cost = 0;
  for (int64_t layer = 1; layer < std::ssize(decoder.layers); ++layer) {
    if (layer > 1 && decoder.layers[layer]->block != decoder.layers[layer - 1]->block) {
      cost += attention_flops_per_block;
      starts.push_back(layer);
      cost_before.push_back(cost);
    }
    cost += decoder.layers[layer]->flops_per_token;
  }
  const int items = static_cast<int>(starts.size());
  starts.push_back(std::ssize(decoder.layers));
  cost_before.push_back(cost);
  if (stages > items) {
    throw SettingError("parallel.pipeline", "is {}, but {} blocks and the head fill at most {} stages", stages,
                       items - 1, items);
  }

  // best[s][i]: the first i items in s stages, judged by the costliest stage and then by evenness; and the last cut.
  using Choice = std::tuple<double, double, int>;
  std::vector best(stages + 1, std::vector<Choice>(items + 1, {INFINITY, INFINITY, 0}));
  best[0][0] = {0, 0, 0};
  for (int s = 1; s <= stages; ++s) {
    for (int end = s; end <= items; ++end) {
      for (int cut = s - 1; cut < end; ++cut) {
        const auto [worst, squares, ignored] = best[s - 1][cut];
        const double own = cost_before[end] - cost_before[cut];
        best[s][end] = std::min(best[s][end], {std::max(worst, own), squares + own * own, cut});
      }
    }
  }
  std::vector<Range> ranges(stages);
  for (int s = stages, end = items; s > 0; --s) {
    const int cut = std::get<2>(best[s][end]);
    ranges[s - 1] = {starts[cut], starts[end]};
    end = cut;
  }
  return ranges;
}

Program make_program(const StageMap& stage_map, const ScheduleOptions& schedule_options, int stage) {
  if (schedule_options.goal == ScheduleOptions::Goal::drain) return drain_program(stage_map, stage);
  const Program passes = schedule_passes(stage_map, schedule_options, stage);
  Insertions insertions(passes.size());
  add_fetches(stage_map, passes, insertions);
  add_input_offloads(stage_map, passes, insertions);
  const Program retirements = add_reductions(stage_map, schedule_options, passes, insertions);

  Program program;
  for (size_t index = 0; index < passes.size(); ++index) {
    program.insert(program.end(), insertions.before[index].begin(), insertions.before[index].end());
    program.push_back(passes[index]);
    program.insert(program.end(), insertions.after[index].begin(), insertions.after[index].end());
  }
  program.insert(program.end(), retirements.begin(), retirements.end());
  if (schedule_options.goal == ScheduleOptions::Goal::evaluate) {
    program.push_back({Action::sum_loss});
    return program;
  }
  if (schedule_options.goal == ScheduleOptions::Goal::train) add_updates(stage_map, stage, program);
  return with_late_updates(stage_map, program);
}

std::string to_text(const Program& program) {
  constexpr std::array names{
      "forward",       "backward",         "weight_gradient", "example_norms", "send_value",    "receive_value",
      "send_gradient", "receive_gradient", "stow_input",      "drop_input",    "restore_input", "finish_send",
      "fetch",         "release",          "reduce",          "reduce_last",   "tie",           "retire",
      "load",          "update",           "unload",          "sum_loss",      "clip",          "clip_records"};
  std::string text;
  for (const auto& [action, subject, micro_batch] : program) {
    text += names.at(static_cast<size_t>(action));
    if (action < Action::finish_send) text += format_text(" layer {} micro-batch {}", subject, micro_batch);
    if (action > Action::finish_send && action < Action::sum_loss) text += format_text(" unit {}", subject);
    text += '\n';
  }
  return text;
}

}  // namespace trainer
