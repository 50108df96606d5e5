#include "state/units.h"

#include <algorithm>
#include <map>
#include <set>

namespace trainer {
namespace {

/// Numbers the layers so that those of one unit are alike.
std::vector<int> group_layers(const Decoder& decoder, const UnitSize& size, std::span<const Range> stages) {
  std::vector<int> groups{0};
  int64_t parameters = 0;
  const auto count = std::ssize(decoder.layers);
  for (int index = 1; index < count; ++index) {
    const Layer& layer = *decoder.layers[index];
    const bool forced = index == 1 || index == count - 1 || std::ranges::count(stages, index, &Range::begin) > 0;
    const bool new_block = layer.block != decoder.layers[index - 1]->block;
    const bool cut = forced || size.kind == UnitSize::Kind::sublayer ||
                     (new_block && (size.kind == UnitSize::Kind::block || parameters >= size.parameters));
    if (cut) parameters = 0;
    for (const int param : layer.parameters) parameters += decoder.parameters[param].size();
    groups.push_back(groups.back() + (cut ? 1 : 0));
  }
  return groups;
}

// Matrices come first, so that they stay aligned, with the segments of each projection side by side.
Unit lay_out(const Decoder& decoder, std::vector<int> params) {
  std::ranges::stable_sort(params, {}, [&](int param) {
    const ParamSpec& spec = decoder.parameters[param];
    return std::tuple(spec.spread == Spread::replicated, spec.is_vector(), spec.adapter, spec.input_down_rows);
  });
  Unit unit{.by_expert = decoder.parameters[params.front()].spread == Spread::by_expert};
  for (const int param : params) {
    const ParamSpec& spec = decoder.parameters[param];
    Part& part = unit.parts[spec.trained ? Part::trained : spec.quantised ? Part::quantised : Part::frozen];
    part.members.push_back({param, Range{0, resting_size(spec)}.shifted(part.size())});
    if (!spec.trained) continue;
    unit.replicated.end = part.size();
    if (spec.spread != Spread::replicated) unit.replicated.begin = part.size();
  }
  return unit;
}

}  // namespace

std::vector<Unit> form_units(const Decoder& decoder, const UnitSize& size, std::span<const Range> stages) {
  const std::vector<int> groups = group_layers(decoder, size, stages);
  std::vector<std::set<int>> groups_of(decoder.parameters.size());
  std::vector<std::set<int>> layers_of(decoder.parameters.size());
  for (int layer = 0; layer < std::ssize(groups); ++layer) {
    for (const int param : decoder.layers[layer]->parameters) {
      groups_of[param].insert(groups[layer]);
      layers_of[param].insert(layer);
    }
  }
  std::map<std::pair<std::set<int>, bool>, std::vector<int>> members;
  for (int param = 0; param < std::ssize(groups_of); ++param)
    members[{groups_of[param], decoder.parameters[param].spread == Spread::by_expert}].push_back(param);

  std::vector<Unit> units;
  for (const auto& [users, params] : members) {
    std::set<int> layers;
    for (const int param : params) layers.merge(layers_of[param]);
    units.push_back(lay_out(decoder, params));
    units.back().layers.assign(layers.begin(), layers.end());
  }
  return units;
}

void place_units(std::span<Unit> units, const Placement& placement, std::span<const Range> stages) {
  std::vector<int64_t> placed(stages.size());
  for (Unit& unit : units) {
    const auto stage = std::ranges::upper_bound(stages, unit.layers.front(), {}, &Range::end) - stages.begin();
    const bool chosen = placed[stage]++ < placement.offloaded_units;
    unit.offload = chosen ? placement.offload : placement.offload == Offload::all ? Offload::optimizer : Offload::none;
    if (unit.offload == Offload::optimizer && !unit.trains()) unit.offload = Offload::none;
    const bool has_shards = !unit.by_expert || placement.shards_experts;
    unit.gathers_weights = (has_shards && placement.shard_weights) || unit.offload == Offload::all;
    unit.scatters_gradient = (has_shards && placement.shard_gradients) || unit.offload == Offload::all;
    unit.gradient_outlasts_program = placement.has_rounds || unit.offload != Offload::none;
  }
}

int64_t resting_size(const ParamSpec& spec) {
  return spec.quantised ? Nf4Layout(spec).bytes() : spec.local.size() * (spec.cols + spec.padding);
}

Nf4Layout::Nf4Layout(const ParamSpec& spec)
    : rows(spec.local.size()),
      cols(spec.cols),
      scale_rows(spec.input_down_rows ? rows / op::nf4_block : rows),
      scale_cols(spec.input_down_rows ? cols : cols / op::nf4_block) {}

}  // namespace trainer
