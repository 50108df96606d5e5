// Where the store's arrays rest, and how they divide into parameters.

#include <algorithm>

#include "state/store.h"

namespace trainer {

Slice Slice::narrowed(Range within) const {
  const auto cut = [&](const Tensor& tensor) { return tensor.col_range(within.shifted(-elements.begin)); };
  return {
      param,         within, {cut(master.weight), cut(master.rest)}, cut(gradient), {cut(moments[0]), cut(moments[1])},
      offload_buffer};
}

Store::Store(const Setup& setup, Device& device, const Mesh& mesh, const Kernels& kernels, Arena& arena)
    : setup_(setup),
      device_(device),
      mesh_(mesh),
      compute_(kernels),
      transfer_(kernels.on(device.transfer())),
      arena_(arena),
      states_(setup.units.size()) {
  const auto is_here = [&](int layer) { return layer >= setup.layers.begin && layer < setup.layers.end; };
  for (int unit = 0; unit < std::ssize(setup.units); ++unit) {
    if (std::ranges::any_of(setup.units[unit].layers, is_here)) present_.push_back(unit);
  }
  const size_t count = setup.parameters.size();
  views_ = {std::vector<Tensor>(count), std::vector<Tensor>(count), std::vector<bool>(count)};
  carve(dry_address(0), dry_address(0));
  offload_buffer_ = std::make_unique<OffloadBuffer>(device, sizes_.offloaded, setup.placement.offload_folder);
  memory_ = device.allocate(sizes_.weights + sizes_.gradients + sizes_.optimizer, Tier::device);
  carve(memory_.get(), offload_buffer_->base());
  for (const int unit : present_) {
    for (const Array& moment : states_[unit].moments) {
      if (!moment.is_offloaded) compute_.zero(moment.home);
    }
  }
}

Range Store::shard_range(int unit, Part::Kind kind) const {
  const int64_t size = round_up(ceil_div(setup_.units[unit].parts[kind].size(), shards(unit).size()), 16);
  return Range{0, size}.shifted(size * shards(unit).rank());
}

void Store::carve(std::byte* memory, std::byte* offload_buffer) {
  enum class Rest { whole, sharded, offloaded };
  sizes_ = {};
  const auto hold = [&](int index, int64_t& account, DType type, Range shard, Rest rest) -> Array {
    if (rest == Rest::offloaded) {
      const Tensor home = Tensor::dense(offload_buffer + sizes_.offloaded, type, 1, shard.size());
      sizes_.offloaded += round_up(home.bytes(), OffloadBuffer::block);
      return {.home = home, .is_offloaded = true};
    }
    std::byte* next = memory + sizes_.weights + sizes_.gradients + sizes_.optimizer;
    const Tensor taken = Tensor::dense(next, type, 1, shard.size() * (rest == Rest::whole ? shards(index).size() : 1));
    account += round_up(taken.bytes(), 256);
    return rest == Rest::whole ? Array{taken.col_range(shard), taken.col_range(shard), taken} : Array{taken, taken};
  };
  for (const int index : present_) {
    const Unit& unit = setup_.units[index];
    State& state = states_[index];
    const auto rest = [&](bool sharded, Offload level = Offload::all) {
      return unit.offload >= level ? Rest::offloaded : sharded ? Rest::sharded : Rest::whole;
    };
    for (const Part::Kind kind : Part::kinds) {
      state.weights[kind] = hold(index, sizes_.weights, kind == Part::quantised ? DType::uint8 : setup_.type,
                                 shard_range(index, kind), rest(unit.gathers_weights));
    }
    const Range shard = shard_range(index, Part::trained);
    const auto for_optimizer = [&](DType type) {
      return hold(index, sizes_.optimizer, type, shard, rest(true, Offload::optimizer));
    };
    const bool narrow = setup_.state_type == StateType::bf16;
    state.gradient = !unit.gradient_outlasts_program
                         ? Array{Tensor::dense(nullptr, DType::fp32, 1, shard.size())}
                         : hold(index, sizes_.gradients, DType::fp32, shard, rest(unit.scatters_gradient));
    if (setup_.type != DType::fp32 && !narrow)
      state.master_rest = for_optimizer(setup_.type == DType::bf16 ? DType::int16 : DType::fp32);
    for (int i = 0; i < setup_.moments; ++i) state.moments[i] = for_optimizer(narrow ? DType::bf16 : DType::fp32);
  }
}

std::vector<Slice> Store::list_slices(int unit, Part::Kind kind, Tensor Array::* where) const {
  const State& state = states_[unit];
  const Part& part = setup_.units[unit].parts[kind];
  Slice shard{.elements = shard_range(unit, kind),
              .master = {state.weights[kind].*where},
              .offload_buffer = offload_buffer_.get()};
  if (kind == Part::trained) {
    shard.master.rest = state.master_rest.*where;
    shard.gradient = state.gradient.*where;
    shard.moments = {state.moments[0].*where, state.moments[1].*where};
  }
  std::vector<Slice> slices;
  for (const auto& [param, span] : part.members) {
    if (span.overlap(shard.elements).empty()) continue;
    Slice& slice = slices.emplace_back(shard.narrowed(span.overlap(shard.elements)));
    const ParamSpec& spec = setup_.parameters[param];
    const int64_t first = spec.quantised ? 0 : spec.local.begin * (spec.cols + spec.padding);
    slice.param = param;
    slice.elements = slice.elements.shifted(first - span.begin);
  }
  return slices;
}

std::vector<Slice> Store::own_share(int unit, const std::vector<Slice>& slices) const {
  std::vector<Slice> owned;
  if (setup_.units[unit].layers.front() < setup_.layers.begin) return owned;
  for (const Slice& slice : slices) {
    if (setup_.parameters[slice.param].spread == Spread::replicated && mesh_.tensor->rank() > 0) continue;
    constexpr int64_t grain = 16;  // keeps the shares aligned
    const Range grains =
        even_part(ceil_div(slice.elements.size(), grain), replicas(unit).size(), replicas(unit).rank());
    const Range share =
        Range{grains.begin * grain, grains.end * grain}.shifted(slice.elements.begin).overlap(slice.elements);
    if (!share.empty()) owned.push_back(slice.narrowed(share));
  }
  return owned;
}

Tensor Store::shaped(const Tensor& flat, const Part::Member& member) const {
  const ParamSpec& spec = setup_.parameters[member.param];
  const Tensor elements = flat.col_range(member.span);
  if (spec.is_vector()) return elements.flat();
  return elements.reshaped(spec.local.size(), spec.cols + spec.padding).col_range({0, spec.cols});
}

}  // namespace trainer
