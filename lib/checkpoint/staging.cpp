#include "checkpoint/staging.h"

namespace trainer {
namespace {

using Direction = op::CopyMaster::Direction;

template <class Visit>
void visit_slabs(const Slice& slice, Visit visit) {
  for (int64_t first = slice.elements.begin; first < slice.elements.end; first += Staging::slab) {
    visit(slice.narrowed(Range{first, first + Staging::slab}.overlap(slice.elements)));
  }
}

op::Master place_of(const Slice& slice, Field field) {
  if (field == Field::master) return slice.master;
  return {slice.moments[field == Field::first_moment ? 0 : 1]};
}

}  // namespace

DType type_of(const Slice& slice, Field field) {
  const op::Master place = place_of(slice, field);
  return place.rest ? DType::fp32 : place.weight.type;
}

Staging::Staging(Device& device, const Kernels& kernels)
    : device_(device),
      kernels_(kernels),
      on_host_(device.allocate(bytes, Tier::pinned_host)),
      on_device_(device.kind() == DeviceKind::cpu ? nullptr : device.allocate(bytes, Tier::device)) {}

void Staging::move(const Slice& slab_slice, Field field, Direction direction, void* on_host) {
  Stream& stream = kernels_.stream();
  const Tensor values =
      Tensor::dense(on_device_ ? on_device_.get() : on_host, DType::fp32, 1, slab_slice.elements.size());
  if (on_device_ && direction == Direction::write) stream.copy(values.data, on_host, values.bytes());

  const op::Master home = place_of(slab_slice, field);
  op::Master here = home;
  const std::array places{std::pair{&home.weight, &here.weight}, std::pair{&home.rest, &here.rest}};
  for (size_t i = 0; i < places.size(); ++i) {
    const auto [at_home, stand_in] = places[i];
    if (!slab_slice.offload_buffer->holds(*at_home)) continue;
    if (!for_offloaded_[i]) for_offloaded_[i] = device_.allocate(bytes, Tier::device);
    stand_in->data = for_offloaded_[i].get();
    if (direction == Direction::read) slab_slice.offload_buffer->get(stream, *stand_in, *at_home);
  }
  kernels_.run(op::CopyMaster{{}, here, values, direction});
  for (const auto& [at_home, stand_in] : places) {
    if (direction == Direction::write && stand_in->data != at_home->data)
      slab_slice.offload_buffer->put(stream, *at_home, *stand_in);
  }

  if (on_device_ && direction == Direction::read) stream.copy(on_host, values.data, values.bytes());
  stream.synchronize();
}

void Staging::write(const Slice& slice, Field field, const std::function<void(Range, float*)>& produce) {
  visit_slabs(slice, [&](const Slice& part) {
    const op::Master home = place_of(part, field);
    if (!on_device_ && home.weight.type == DType::fp32 && !part.offload_buffer->holds(home.weight)) {
      kernels_.stream().synchronize();  // It may still be zeroing the moments.
      return produce(part.elements, &home.weight.at<float>(0, 0));
    }
    produce(part.elements, reinterpret_cast<float*>(on_host_.get()));
    move(part, field, Direction::write, on_host_.get());
  });
}

void Staging::read(const Slice& slice, Field field, float* out) {
  visit_slabs(slice, [&](const Slice& part) {
    move(part, field, Direction::read, out + (part.elements.begin - slice.elements.begin));
  });
}

}  // namespace trainer
