// How the store's arrays travel. Each side stream follows the compute stream before it touches a lease, and leaves an
// event for which the compute stream waits before that lease closes.

#include "state/store.h"

#include <utility>

namespace trainer {

void Store::bring(const State& state, const Tensor& to, const Array& array) {
  device_.inbound().follow(device_.compute());
  device_.inbound().wait(state.stored);
  offload_buffer_->get(device_.inbound(), to, array.home);
}

void Store::fetch(int unit) {
  State& state = states_[unit];
  state.weight_lease = arena_.open(Use::buffers);
  if (!setup_.units[unit].gathers_weights) return;
  device_.transfer().follow(device_.compute());
  for (const Part::Kind kind : Part::kinds) {
    Array& weights = state.weights[kind];
    weights.whole = state.weight_lease.take(weights.home.type, 1, weights.home.cols * shards(unit).size());
    if (weights.home.cols == 0) continue;
    Tensor shard = weights.here;
    if (weights.is_offloaded && !(kind == Part::trained && state.update_lease)) {
      shard = weights.whole.col_range(shard_range(unit, kind));
      bring(state, shard, weights);
      device_.transfer().follow(device_.inbound());
    }
    shards(unit).all_gather(device_.transfer(), weights.whole, shard);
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
    const int64_t stride = layout.cols + setup_.parameters[param].padding;
    views_.weights[param] = state.weight_lease.take(setup_.type, layout.rows, stride).col_range({0, layout.cols});
    compute_.run(op::WidenNf4{{}, {layout.codes(start), layout.scales(start), views_.weights[param]}});
  }
}

void Store::release(int unit) {
  states_[unit].acquired = false;
  states_[unit].weight_lease.close();
}

/// A gradient takes memory only from its first contribution to its update, so it can follow the activations in theirs.
Tensor Store::borrow_for_step(State& state, int count) {
  state.step_lease = arena_.open(Use::gradients);
  return state.step_lease.take(DType::fp32, 1, state.gradient.home.cols * count);
}

void Store::open_gradient(int unit) {
  State& state = states_[unit];
  if (std::exchange(state.gradient_is_open, true)) return;
  if (setup_.units[unit].scatters_gradient) {
    state.gradient_lease = arena_.open(Use::buffers);
    state.gradient.whole = state.gradient_lease.take(DType::fp32, 1, state.gradient.home.cols * shards(unit).size());
  } else if (!setup_.units[unit].gradient_outlasts_program) {
    state.gradient.whole = borrow_for_step(state, shards(unit).size());
    state.gradient.here = state.gradient.whole.col_range(shard_range(unit, Part::trained));
  }
  for (const Part::Member& member : setup_.units[unit].parts[Part::trained].members) {
    views_.gradients[member.param] = shaped(state.gradient.whole, member);
    views_.written[member.param] = false;
  }
}

void Store::reduce(int index, bool last) {
  const Unit& unit = setup_.units[index];
  State& state = states_[index];
  Array& gradient = state.gradient;
  for (const Part::Member& member : unit.parts[Part::trained].members) {
    if (!views_.written[member.param]) compute_.zero(views_.gradients[member.param]);
  }
  if (mesh_.tensor->size() > 1 && !unit.by_expert) {
    device_.exchange().follow(device_.compute());
    mesh_.tensor->all_reduce(device_.exchange(), gradient.whole.col_range(unit.replicated));
    device_.compute().follow(device_.exchange());
  }
  state.gradient_is_open = false;
  state.reduction_leases.push_back(std::move(state.gradient_lease));
  const auto borrow = [&](DType type, int64_t count) {
    return state.reduction_leases.emplace_back(arena_.open(Use::buffers)).take(type, 1, count);
  };

  const Range own = shard_range(index, Part::trained);
  Tensor whole = gradient.whole;
  if (shards(index).size() > 1 && setup_.placement.reduce_type != whole.type) {
    whole = borrow(setup_.placement.reduce_type, whole.cols);
    compute_.copy(whole, gradient.whole);
  }
  if (!unit.gradient_outlasts_program && !state.step_lease) gradient.here = borrow_for_step(state, 1);
  device_.transfer().follow(device_.compute());
  if (gradient.is_offloaded) gradient.here = gradient.whole.col_range(own);
  Tensor earlier = std::exchange(state.shard_has_gradient, !last) ? gradient.here : Tensor{};
  // A round of a private step borrows alike whether or not it is the first.
  const Tensor room =
      gradient.is_offloaded && (earlier || setup_.placement.has_rounds) ? borrow(DType::fp32, own.size()) : Tensor{};
  if (earlier && room) {
    earlier = room;
    bring(state, earlier, gradient);
    device_.transfer().follow(device_.inbound());
  }
  const Tensor sum = earlier || whole.type != DType::fp32 ? whole.col_range(own) : gradient.here;
  shards(index).reduce_scatter(device_.transfer(), sum, whole);
  if (earlier || sum.data != gradient.here.data)
    transfer_.run(op::Combine{.out = gradient.here, .x = sum, .residual = earlier});

  if (!last) return rest_gradient(state);
  sum_in_place(state, replicas(index));
  const bool tied = unit.layers.front() < setup_.layers.begin || unit.layers.back() >= setup_.layers.end;
  if (!tied) finish_gradient(index);
}

void Store::sum_in_place(State& state, Group& group) {
  Tensor sum = state.gradient.here;
  if (group.size() > 1 && setup_.placement.reduce_type != sum.type) {
    sum =
        state.reduction_leases.emplace_back(arena_.open(Use::buffers)).take(setup_.placement.reduce_type, 1, sum.cols);
  }
  transfer_.copy(sum, state.gradient.here);
  group.all_reduce(device_.transfer(), sum);
  transfer_.copy(state.gradient.here, sum);
}

void Store::tie(int unit) {
  device_.transfer().follow(device_.compute());
  sum_in_place(states_[unit], *mesh_.ends);
  finish_gradient(unit);
}

void Store::finish_gradient(int unit) {
  states_[unit].gradient_is_final = true;
  rest_gradient(states_[unit]);
}

void Store::rest_gradient(State& state) {
  state.gradient_ready = device_.transfer().record();
  if (!state.gradient.is_offloaded) return;
  device_.outbound().wait(state.gradient_ready);
  offload_buffer_->put(device_.outbound(), state.gradient.home, state.gradient.here);
  state.gradient_ready = state.stored = device_.outbound().record();
}

// The squares are summed here, since the CPU's transfer stream has one thread, and takes a core from the others.
void Store::retire(int unit) {
  State& state = states_[unit];
  device_.compute().wait(std::exchange(state.gradient_ready, {}));
  if (std::exchange(state.gradient_is_final, false) && setup_.gradient_squares != nullptr) {
    for (const Slice& slice : own_share(unit, list_slices(unit, Part::trained, &Array::here)))
      compute_.run(op::Sum{.x = slice.gradient, .squares = true, .out = setup_.gradient_squares});
  }
  state.reduction_leases.clear();
}

void Store::load(int unit) {
  State& state = states_[unit];
  state.update_lease = arena_.open(Use::buffers);
  const auto load_array = [&](Array& array) {
    if (!array.is_offloaded) return;
    array.here = state.update_lease.take(array.home.type, 1, array.home.cols);
    bring(state, array.here, array);
  };
  load_array(state.gradient);
  for (Array* array : state.updated()) load_array(*array);
  state.loaded = device_.inbound().record();
}

std::vector<Slice> Store::begin_change(int unit) {
  State& state = states_[unit];
  if (state.read.valid()) std::exchange(state.read, {}).wait();
  device_.compute().wait(std::exchange(state.weights_ready, {}));
  device_.compute().wait(std::exchange(state.loaded, {}));
  return list_slices(unit, Part::trained, &Array::here);
}

void Store::publish(int unit, Part::Kind kind) {
  State& state = states_[unit];
  state.step_lease.close();
  if (state.update_lease) {
    device_.outbound().follow(device_.compute());
    for (const Array* array : state.updated()) {
      if (array->is_offloaded) offload_buffer_->put(device_.outbound(), array->home, array->here);
    }
    state.stored = device_.outbound().record();
  }
  const Array& weights = state.weights[kind];
  if (setup_.units[unit].gathers_weights || shards(unit).size() == 1 || weights.home.cols == 0) return;
  device_.transfer().follow(device_.compute());
  shards(unit).all_gather(device_.transfer(), weights.whole, weights.home);
  state.weights_ready = device_.transfer().record();
}

void Store::unload(int unit) {
  State& state = states_[unit];
  if (!state.update_lease) return;
  device_.compute().wait(state.stored);
  // A gather may be reading the updated shard.
  if (state.weights[Part::trained].is_offloaded) device_.compute().wait(state.weights_ready);
  state.update_lease.close();
}

}  // namespace trainer
