#include "state/store.h"

#include <algorithm>
#include <utility>

namespace trainer {
namespace {

constexpr std::array kinds{Part::trained, Part::frozen, Part::quantised};

}  // namespace

Slice Slice::narrowed(Range within) const {
  const auto cut = [&](const Tensor& tensor) { return tensor.col_range(within.shifted(-elements.begin)); };
  return {param, within, {cut(master.weight), cut(master.rest)}, cut(gradient), {cut(moments[0]), cut(moments[1])}};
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
  memory_ = device.allocate(carve(dry_address(0)), Tier::device);
  carve(memory_.get());
  for (const int unit : present_) {
    list_slices(unit);
    for (const Tensor& moment : states_[unit].moments) compute_.zero(moment);
  }
}

Range Store::shard_range(const Part& part) const {
  const int64_t size = round_up(ceil_div(part.size(), mesh_.shard->size()), 16);
  return Range{0, size}.shifted(size * mesh_.shard->rank());
}

int64_t Store::carve(std::byte* memory) {
  sizes_ = {};
  const auto total = [&] { return sizes_.weights + sizes_.gradients + sizes_.optimizer; };
  const auto take = [&](int64_t& account, DType type, int64_t count) {
    const Tensor tensor = Tensor::dense(memory + total(), type, 1, count);
    account += round_up(tensor.bytes(), 256);
    return tensor;
  };
  const auto hold = [&](int64_t& account, DType type, Range shard, bool sharded) -> Held {
    if (sharded) return {{}, take(account, type, shard.size())};
    const Tensor whole = take(account, type, shard.size() * mesh_.shard->size());
    return {whole, whole.col_range(shard)};
  };
  for (const int unit : present_) {
    State& state = states_[unit];
    for (const Part::Kind kind : kinds) {
      state.weights[kind] = hold(sizes_.weights, kind == Part::quantised ? DType::uint8 : setup_.type,
                                 shard_range(setup_.units[unit].parts[kind]), setup_.placement.shard_weights);
    }
    const Range shard = shard_range(setup_.units[unit].parts[Part::trained]);
    state.gradient = hold(sizes_.gradients, DType::fp32, shard, setup_.placement.shard_gradients);
    if (setup_.type != DType::fp32) {
      state.master_rest = take(sizes_.optimizer, setup_.type == DType::bf16 ? DType::int16 : DType::fp32, shard.size());
    }
    for (int i = 0; i < setup_.moments; ++i) state.moments[i] = take(sizes_.optimizer, DType::fp32, shard.size());
  }
  return total();
}

void Store::list_slices(int unit) {
  State& state = states_[unit];
  for (const Part::Kind kind : kinds) {
    const Part& part = setup_.units[unit].parts[kind];
    Slice shard{.master = {state.weights[kind].shard}};
    if (kind == Part::trained)
      shard = {0, {}, {shard.master.weight, state.master_rest}, state.gradient.shard, state.moments};
    shard.elements = shard_range(part);
    for (const auto& [param, span] : part.members) {
      if (span.overlap(shard.elements).empty()) continue;
      Slice slice = shard.narrowed(span.overlap(shard.elements));
      const int64_t first = kind == Part::quantised ? 0 : setup_.parameters[param].local_elements().begin;
      slice.param = param;
      slice.elements = slice.elements.shifted(first - span.begin);
      state.slices[kind].push_back(slice);
    }
  }
}

std::vector<Slice> Store::owned_slices(int unit) const {
  std::vector<Slice> owned;
  if (setup_.units[unit].layers.front() < setup_.layers.begin) return owned;
  for (const Slice& slice : slices(unit, Part::trained)) {
    if (setup_.parameters[slice.param].spread == Spread::replicated && mesh_.tensor->rank() > 0) continue;
    constexpr int64_t grain = 16;  // keeps the shares aligned
    const Range grains =
        even_part(ceil_div(slice.elements.size(), grain), mesh_.replica->size(), mesh_.replica->rank());
    const Range share =
        Range{grains.begin * grain, grains.end * grain}.shifted(slice.elements.begin).overlap(slice.elements);
    if (!share.empty()) owned.push_back(slice.narrowed(share));
  }
  return owned;
}

Tensor Store::shaped(const Tensor& flat, const Part::Member& member) const {
  const ParamSpec& spec = setup_.parameters[member.param];
  const Tensor elements = flat.col_range(member.span);
  return spec.is_vector() ? elements.flat() : elements.reshaped(spec.local.size(), spec.cols);
}

void Store::fetch(int unit) {
  State& state = states_[unit];
  state.weight_lease = arena_.open();
  if (!setup_.placement.shard_weights) return;
  device_.transfer().follow(device_.compute());
  for (auto& [whole, shard] : state.weights) {
    whole = state.weight_lease.take(shard.type, 1, shard.cols * mesh_.shard->size());
    if (shard.cols > 0) mesh_.shard->all_gather(device_.transfer(), whole, shard);
  }
  state.weights_ready = device_.transfer().record();
}

void Store::acquire(int unit) {
  State& state = states_[unit];
  if (std::exchange(state.acquired, true)) return;
  device_.compute().wait(std::exchange(state.weights_ready, {}));
  for (const Part::Kind kind : {Part::trained, Part::frozen}) {
    for (const Part::Member& member : setup_.units[unit].parts[kind].members) {
      views_.weights[member.param] = shaped(state.weights[kind].whole, member);
    }
  }
  widen(unit);
}

void Store::widen(int unit) {
  State& state = states_[unit];
  for (const auto& [param, span] : setup_.units[unit].parts[Part::quantised].members) {
    const Nf4Layout layout(setup_.parameters[param]);
    std::byte* start = state.weights[Part::quantised].whole.address(0, span.begin);
    views_.weights[param] = state.weight_lease.take(setup_.type, layout.rows, layout.cols);
    compute_.run(op::WidenNf4{{}, layout.codes(start), layout.scales(start), views_.weights[param]});
  }
}

void Store::release(int unit) {
  states_[unit].acquired = false;
  states_[unit].weight_lease.close();
}

void Store::open_gradient(int unit) {
  State& state = states_[unit];
  if (std::exchange(state.gradient_is_open, true)) return;
  if (setup_.placement.shard_gradients) {
    state.gradient_lease = arena_.open();
    state.gradient.whole = state.gradient_lease.take(DType::fp32, 1, state.gradient.shard.cols * mesh_.shard->size());
  }
  for (const Part::Member& member : setup_.units[unit].parts[Part::trained].members) {
    views_.gradients[member.param] = shaped(state.gradient.whole, member);
    views_.written[member.param] = false;
  }
}

void Store::reduce(int unit, bool last) {
  State& state = states_[unit];
  const Part& part = setup_.units[unit].parts[Part::trained];
  for (const Part::Member& member : part.members) {
    if (!views_.written[member.param]) compute_.zero(views_.gradients[member.param]);
  }
  mesh_.tensor->all_reduce(device_.compute(), state.gradient.whole.col_range(setup_.units[unit].replicated));
  state.gradient_is_open = false;
  state.reduction_leases.push_back(std::move(state.gradient_lease));

  Tensor whole = state.gradient.whole;
  if (mesh_.shard->size() > 1 && setup_.placement.reduce_type != whole.type) {
    whole = state.reduction_leases.emplace_back(arena_.open()).take(setup_.placement.reduce_type, 1, whole.cols);
    compute_.copy(whole, state.gradient.whole);
  }
  device_.transfer().follow(device_.compute());
  const Tensor& shard = state.gradient.shard;
  const bool adds = std::exchange(state.shard_has_gradient, !last);
  const Tensor sum = adds || whole.type != shard.type ? whole.col_range(shard_range(part)) : shard;
  mesh_.shard->reduce_scatter(device_.transfer(), sum, whole);
  adds ? transfer_.add(shard, sum) : transfer_.copy(shard, sum);
  if (last) sum_in_place(state, *mesh_.replica);
  state.gradient_ready = device_.transfer().record();
}

void Store::sum_in_place(State& state, Group& group) {
  Tensor sum = state.gradient.shard;
  if (group.size() > 1 && setup_.placement.reduce_type != sum.type) {
    sum = state.reduction_leases.emplace_back(arena_.open()).take(setup_.placement.reduce_type, 1, sum.cols);
  }
  transfer_.copy(sum, state.gradient.shard);
  group.all_reduce(device_.transfer(), sum);
  transfer_.copy(state.gradient.shard, sum);
}

void Store::tie(int unit) {
  device_.transfer().follow(device_.compute());
  sum_in_place(states_[unit], *mesh_.ends);
  states_[unit].gradient_ready = device_.transfer().record();
}

void Store::retire(int unit) {
  device_.compute().wait(std::exchange(states_[unit].gradient_ready, {}));
  states_[unit].reduction_leases.clear();
}

void Store::begin_change(int unit) {
  State& state = states_[unit];
  if (state.read.valid()) std::exchange(state.read, {}).wait();
  device_.compute().wait(std::exchange(state.weights_ready, {}));
}

void Store::publish(int unit, Part::Kind kind) {
  const auto& [whole, shard] = states_[unit].weights[kind];
  if (setup_.placement.shard_weights || mesh_.shard->size() == 1 || shard.cols == 0) return;
  device_.transfer().follow(device_.compute());
  mesh_.shard->all_gather(device_.transfer(), whole, shard);
  states_[unit].weights_ready = device_.transfer().record();
}

}  // namespace trainer
