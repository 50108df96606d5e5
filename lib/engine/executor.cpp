#include "engine/executor.h"

#include <utility>

namespace trainer {
namespace {

/// Where a layer's input lies on the offload buffer. Micro-batches that are never in flight together share a place.
int64_t input_place(const RankPlan& rank_plan, int layer, int micro_batch) {
  const Layout& layout = rank_plan.layout;
  const Recipe& recipe = rank_plan.recipe;
  const int places = std::min(rank_plan.micro_batches, layout.wave * layout.mesh.pipeline);
  const int64_t plane =
      rank_plan.micro_batch_tokens / layout.mesh.tensor * recipe.architecture.hidden * size_of(recipe.type);
  int64_t offset = 0;
  for (auto index = static_cast<int>(rank_plan.layers.begin); index <= layer && index < rank_plan.layers.end; ++index) {
    if (!recipe.tuning.trains || !rank_plan.stage_map.offloads_input[index]) continue;
    const int64_t bytes = round_up(plane * rank_plan.decoder.layers[index - 1]->output_planes, OffloadBuffer::block);
    offset += bytes * (index < layer ? places : micro_batch % places);
  }
  return offset;
}

Optimizer optimizer_of(const Recipe& recipe, const GradientRule& rule, Device& device, const Kernels& kernels) {
  const LossScale scale = rule.sums() && recipe.type == DType::fp16 ? LossScale::dynamic : LossScale::none;
  return {recipe.optimizer, rule.sums() ? recipe.clip_norm : 0, scale, device, kernels};
}

Store::Setup store_setup(const RankPlan& rank_plan, const GradientRule& rule, op::StepState& state) {
  const Recipe& recipe = rank_plan.recipe;
  return {.parameters = rank_plan.decoder.parameters,
          .units = rank_plan.units,
          .layers = rank_plan.layers,
          .placement = rank_plan.layout.placement,
          .type = recipe.type,
          .moments = moments_of(recipe.optimizer),
          .state_type = recipe.optimizer.state,
          .gradient_squares = rule.sums() ? &state.gradient_squares : nullptr};
}

}  // namespace

Executor::Executor(const RankPlan& rank_plan, Device& device, const Mesh& mesh, const Kernels& kernels,
                   const SecretKey& secret)
    : rank_plan_(rank_plan),
      device_(device),
      mesh_(mesh),
      kernels_(kernels),
      arena_(device),
      rule_(make_gradient_rule(rank_plan, device, mesh, kernels, arena_, secret)),
      optimizer_(optimizer_of(rank_plan.recipe, *rule_, device, kernels)),
      store_(store_setup(rank_plan, *rule_, *optimizer_.state()), device, mesh, kernels, arena_),
      inputs_(device, input_place(rank_plan, static_cast<int>(rank_plan.layers.end), 0),
              rank_plan.layout.placement.offload_folder),
      expert_load_(rank_plan, device, mesh, kernels),
      step_{.type = rank_plan.recipe.type, .state = optimizer_.state(), .logit_bytes = rank_plan.layout.logit_bytes} {
  const Recipe& recipe = rank_plan.recipe;
  const std::vector<Rotary>& rotaries = recipe.architecture.rotaries;
  const int64_t rows = rotary_rows(rotaries, recipe.sequence_length);
  const int64_t width = rotary_columns(rotaries);
  rotary_memory_ = device.allocate(rows * width * size_of(DType::fp32), Tier::device);
  step_.rotary_table = Tensor::dense(rotary_memory_.get(), DType::fp32, rows, width);
  if (device.is_dry()) return;
  const std::vector<float> table = rotary_table(rotaries, recipe.sequence_length);
  device.compute().copy(rotary_memory_.get(), table.data(), step_.rotary_table.bytes());
  device.compute().synchronize();
}

void Executor::run(const Work& work) {
  work_ = work;
  const bool trains = ScheduleOptions::trains(work.goal);
  step_.target_weight = 1 / static_cast<float>(std::max<int64_t>(work.targets, 1));
  step_.dropout.reset();
  if (trains || work.only_counts) step_.dropout = Random(rank_plan_.recipe.seed, Purpose::dropout).fork(work.step);
  if (trains) rule_->begin_round(step_, work.step, work.batches);
  step_.fp8 =
      trains && rank_plan_.recipe.fp8 ? &fp8_.emplace(arena_, kernels_, rank_plan_.layout.fp8_weights) : nullptr;
  step_.experts =
      expert_load_.begin(work.only_counts || (trains && !ExpertLoad::needs_counting_pass(rank_plan_)), work.tokens);
  if (work.goal != ScheduleOptions::Goal::drain) optimizer_.begin_step();
  for (const Instruction& instruction : rank_plan_.program(work.goal))
    device_.compute().perform([&] { return to_text({instruction}); }, [&] { execute(instruction); });
  expert_load_.sum();
  frames_.clear();
  fp8_.reset();
  rule_->end_round();
}

void Executor::execute(const Instruction& instruction) {
  const auto [action, subject, micro_batch] = instruction;
  switch (action) {
    case Action::forward:
      return forward(subject, micro_batch);
    case Action::backward:
      return backward(subject, micro_batch);
    case Action::weight_gradient:
      return weight_gradient(subject, micro_batch);
    case Action::example_norms:
      if (!rule_->take_norms(subject, micro_batch)) drop_operands(subject, micro_batch);
      frame(subject, micro_batch).input = {};
      return;
    case Action::send_value:
      return send(frame(subject, micro_batch).input, 1);
    case Action::receive_value:
      return receive(frame(subject, micro_batch).input, subject, micro_batch, -1);
    case Action::send_gradient:
      return send(frame(subject, micro_batch).input_gradient, -1);
    case Action::receive_gradient:
      return receive(frame(subject, micro_batch).input_gradient, subject, micro_batch, 1);
    case Action::stow_input:
      return stow_input(subject, micro_batch);
    case Action::drop_input:
      await(frame(subject, micro_batch).input);
      return frame(subject, micro_batch).input.lease.close();
    case Action::restore_input:
      return restore_input(subject, micro_batch);
    case Action::finish_send:
      await(sending_.front());
      return sending_.pop_front();
    case Action::fetch:
      return store_.fetch(subject);
    case Action::release:
      return store_.release(subject);
    case Action::reduce:
    case Action::reduce_last:
      return store_.reduce(subject, action == Action::reduce_last);
    case Action::tie:
      return store_.tie(subject);
    case Action::retire:
      return store_.retire(subject);
    case Action::load:
      return work_.late ? store_.load(subject) : arena_.open().close();  // The arena counts leases.
    case Action::update:
      return update(subject);
    case Action::unload:
      return store_.unload(subject);
    case Action::sum_loss:
      return optimizer_.sum_loss(*mesh_.all);
    case Action::clip:
      if (!rule_->sums()) optimizer_.begin_step();  // Forgets the loss, which must not decide to skip the step.
      return optimizer_.clip(*mesh_.all);
    case Action::clip_records:
      return rule_->join_norms();
  }
}

bool Executor::has_backward(int layer) const {
  return ScheduleOptions::trains(work_.goal) && layer >= rank_plan_.stage_map.first_trained;
}

/// Makes room for the input of `layer`, or for its gradient.
Tensor Executor::make(Carried& carried, int layer, int micro_batch) {
  const int64_t rows = work_.batches[micro_batch].tokens / mesh_.tensor->size();
  const int planes = rank_plan_.decoder.layers[layer - 1]->output_planes;
  carried.lease = arena_.open();
  return carried.tensor = carried.lease.take(step_.type, planes * rows, rank_plan_.recipe.architecture.hidden);
}

Tensor Executor::await(Carried& carried) {
  device_.compute().wait(std::exchange(carried.arrival, {}));
  return carried.tensor;
}

Pass Executor::begin_pass(int layer, int micro_batch, bool is_backward) {
  Frame& own = frame(layer, micro_batch);
  if (!own.saved) own.saved = arena_.open();
  own.saved.rewind();
  own.scratch.close();
  own.scratch = arena_.open();
  own.sink.emplace(rank_plan_.decoder.parameters);
  const Keep keep = rank_plan_.recompute(layer) == Recompute::light ? Keep::gemms : Keep::all;
  return {step_,          work_.batches[micro_batch],
          kernels_,       *mesh_.tensor,
          *mesh_.context, device_.exchange(),
          store_.views(), is_backward ? rule_->sink(*own.sink, micro_batch) : *own.sink,
          keep,           own.saved,
          own.scratch};
}

void Executor::forward(int layer, int micro_batch) {
  for (const int unit : rank_plan_.stage_map.units_of[layer]) store_.acquire(unit);
  if (fp8_) fp8_->prepare(*rank_plan_.decoder.layers[layer], store_.views(), {.forward = true});
  Frame& own = frame(layer, micro_batch);
  const Tensor y = layer < rank_plan_.stage_map.head()
                       ? make(frame(layer + 1, micro_batch).input, layer + 1, micro_batch)
                       : Tensor{};
  const Pass pass = begin_pass(layer, micro_batch);
  const Tensor x = await(own.input);
  if (y || !work_.only_counts) rank_plan_.decoder.layers[layer]->forward(pass, x, y);
  own.scratch.close();
  if (!has_backward(layer) || rank_plan_.recompute(layer) == Recompute::full) own.saved.close();
  if (!has_backward(layer)) own.input = {};
}

void Executor::open_gradients(int layer) {
  for (const int unit : rank_plan_.stage_map.units_of[layer]) {
    if (rank_plan_.stage_map.units[unit].trains) store_.open_gradient(unit);
  }
}

void Executor::backward(int layer, int micro_batch) {
  for (const int unit : rank_plan_.stage_map.units_of[layer]) {
    if (layer > 0) store_.acquire(unit);
  }
  const Layer& code = *rank_plan_.decoder.layers[layer];
  if (rank_plan_.stage_map.never_defers(layer) && rule_->sums()) open_gradients(layer);
  expert_load_.before_backward();
  Frame& own = frame(layer, micro_batch);
  const Tensor x = await(own.input);
  const bool recomputes = rank_plan_.recompute(layer) == Recompute::full;
  if (fp8_) fp8_->prepare(code, store_.views(), {.forward = recomputes, .backward = true});
  if (recomputes) code.forward(begin_pass(layer, micro_batch), x, {});
  const Tensor d_x = has_backward(layer - 1) ? make(own.input_gradient, layer, micro_batch) : Tensor{};
  code.backward(begin_pass(layer, micro_batch, true), x, await(frame(layer + 1, micro_batch).input_gradient), d_x);
}

void Executor::weight_gradient(int layer, int micro_batch) {
  open_gradients(layer);
  rule_->flush(*frame(layer, micro_batch).sink, layer, micro_batch, kernels_, store_.views());
  drop_operands(layer, micro_batch);
}

void Executor::drop_operands(int layer, int micro_batch) {
  Frame& own = frame(layer, micro_batch);
  own.saved.close();
  own.scratch.close();
  own.input = {};
  frame(layer + 1, micro_batch).input_gradient = {};
}

void Executor::update(int unit) {
  const auto of = rank_plan_.stage_map.units[unit].updates_late ? work_.late : Work::Late{work_.step, work_.lr};
  if (!of) return;
  rule_->before_update(store_, unit, of->step);
  const Random rounding = Random(rank_plan_.recipe.seed, Purpose::rounding).fork(of->step);
  optimizer_.update(store_, rank_plan_.decoder.parameters, unit, of->lr, rounding);
}

Tensor Executor::offloaded_input(int layer, int micro_batch) {
  Tensor offloaded = frame(layer, micro_batch).input.tensor;
  offloaded.data = inputs_.base() + input_place(rank_plan_, layer, micro_batch);
  return offloaded;
}

void Executor::stow_input(int layer, int micro_batch) {
  Carried& input = frame(layer, micro_batch).input;
  device_.outbound().follow(device_.compute());
  inputs_.put(device_.outbound(), offloaded_input(layer, micro_batch), input.tensor);
  input.arrival = device_.outbound().record();
}

void Executor::restore_input(int layer, int micro_batch) {
  Carried& input = frame(layer, micro_batch).input;
  make(input, layer, micro_batch);
  device_.inbound().follow(device_.compute());
  inputs_.get(device_.inbound(), input.tensor, offloaded_input(layer, micro_batch));
  input.arrival = device_.inbound().record();
}

void Executor::send(Carried& carried, int direction) {
  device_.transfer().follow(device_.compute());
  device_.transfer().wait(carried.arrival);
  mesh_.pipeline->send(device_.transfer(), carried.tensor, mesh_.pipeline->rank() + direction);
  carried.arrival = device_.transfer().record();
  sending_.push_back(std::exchange(carried, {}));
}

void Executor::receive(Carried& carried, int layer, int micro_batch, int direction) {
  const Tensor tensor = make(carried, layer, micro_batch);
  device_.transfer().follow(device_.compute());
  mesh_.pipeline->receive(device_.transfer(), tensor, mesh_.pipeline->rank() + direction);
  carried.arrival = device_.transfer().record();
}

}  // namespace trainer
