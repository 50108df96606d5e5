#include "comm/mesh.h"

#include "base/error.h"

namespace trainer {
namespace {

/// `open(leader, rank, size)` makes a group, which the number of its first member among all ranks identifies.
template <class Open>
Mesh assemble(int rank, Axes shape, Open open) {
  const Axes place = shape.place_of(rank);
  const auto along = [&](int index, int length, int stride) { return open(rank - index * stride, index, length); };
  const int stage_stride = shape.data() * shape.tensor;
  const bool last = place.pipeline == shape.pipeline - 1;
  const bool at_an_end = shape.pipeline > 1 && (place.pipeline == 0 || last);

  Mesh mesh{shape, place};
  mesh.tensor = along(place.tensor, shape.tensor, 1);
  mesh.shard = along(place.shard, shape.shard, shape.tensor);
  mesh.replica = along(place.replica, shape.replica, shape.tensor * shape.shard);
  mesh.pipeline = along(place.pipeline, shape.pipeline, stage_stride);
  mesh.ends = at_an_end ? open(rank % stage_stride, last ? 1 : 0, 2) : open(rank, 0, 1);
  mesh.all = open(0, rank, shape.ranks());
  return mesh;
}

}  // namespace

Mesh open_mesh(const Ranks& ranks, Axes shape, DeviceKind kind) {
  ensure(shape.ranks() == ranks.size(), "the mesh has as many places as there are ranks");
  return assemble(ranks.rank(), shape,
                  [&](int leader, int rank, int /*size*/) { return open_group(ranks.split(leader, rank), kind); });
}

Mesh open_dry_mesh(int rank, Axes shape, std::vector<Call>* calls) {
  return assemble(rank, shape, [&](int /*leader*/, int index, int size) { return open_dry_group(index, size, calls); });
}

}  // namespace trainer
