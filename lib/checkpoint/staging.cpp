#include "checkpoint/staging.h"

namespace trainer {
namespace {

using Direction = op::CopyMaster::Direction;

template <class Visit>
void visit_slabs(const Piece& piece, Visit visit) {
  for (int64_t first = piece.elements.begin; first < piece.elements.end; first += Staging::slab) {
    visit(piece.narrowed(Range{first, first + Staging::slab}.overlap(piece.elements)));
  }
}

op::Master place_of(const Piece& piece, Field field) {
  if (field == Field::master) return piece.master;
  return {field == Field::gradient ? piece.gradient : piece.moments[field == Field::first_moment ? 0 : 1]};
}

}  // namespace

Staging::Staging(Device& device, const Kernels& kernels)
    : kernels_(kernels),
      on_host_(device.allocate(bytes, Tier::pinned_host)),
      on_device_(device.kind() == DeviceKind::cpu ? nullptr : device.allocate(bytes, Tier::device)) {}

void Staging::move(const Piece& slab_piece, Field field, Direction direction) {
  Stream& stream = kernels_.stream();
  const Tensor values = Tensor::dense((on_device_ ? on_device_ : on_host_).get(), DType::fp32, 1, slab_piece.elements.size());
  if (on_device_ && direction == Direction::write) stream.copy(values.data, on_host_.get(), values.bytes());
  kernels_.run(op::CopyMaster{{}, place_of(slab_piece, field), values, direction});
  if (on_device_ && direction == Direction::read) stream.copy(on_host_.get(), values.data, values.bytes());
  stream.synchronize();
}

void Staging::write(const Piece& piece, Field field, const std::function<void(Range, float*)>& produce) {
  visit_slabs(piece, [&](const Piece& part) {
    produce(part.elements, reinterpret_cast<float*>(on_host_.get()));
    move(part, field, Direction::write);
  });
}

void Staging::read(const Piece& piece, Field field, const std::function<void(Range, const float*)>& consume) {
  visit_slabs(piece, [&](const Piece& part) {
    move(part, field, Direction::read);
    consume(part.elements, reinterpret_cast<const float*>(on_host_.get()));
  });
}

}  // namespace trainer
