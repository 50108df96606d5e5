#include "comm/mesh.h"

#include "base/error.h"

namespace trainer {
namespace {

/// `open(leader, rank, size, stride)` makes a group, whose members are `leader` and every `stride`th rank after it.
template <class Open>
Mesh assemble(int rank, Axes shape, Open open) {
  const Axes place = shape.place_of(rank);
  const auto along = [&](int index, int length, int stride) {
    return open(rank - index * stride, index, length, stride);
  };
  const int stage_stride = shape.data() * shape.tensor;
  const bool last = place.pipeline == shape.pipeline - 1;
  const bool at_an_end = shape.pipeline > 1 && (place.pipeline == 0 || last);

  Mesh mesh{shape, place};
  mesh.tensor = along(place.tensor, shape.tensor, 1);
  mesh.shard = along(place.shard, shape.shard, shape.tensor);
  mesh.replica = along(place.replica, shape.replica, shape.tensor * shape.shard);
  mesh.pipeline = along(place.pipeline, shape.pipeline, stage_stride);
  mesh.ends =
      at_an_end ? open(rank % stage_stride, last ? 1 : 0, 2, shape.ranks() - stage_stride) : open(rank, 0, 1, 1);
  mesh.all = open(0, rank, shape.ranks(), 1);
  return mesh;
}

}  // namespace

Mesh open_mesh(const Ranks& ranks, Axes shape, DeviceKind kind) {
  ensure(shape.ranks() == ranks.size(), "the mesh has as many places as there are ranks");
  return assemble(ranks.rank(), shape, [&](int leader, int rank, int /*size*/, int /*stride*/) {
    return open_group(ranks.split(leader, rank), kind);
  });
}

Mesh open_dry_mesh(int rank, Axes shape, int ranks_per_host, std::vector<Call>* calls) {
  return assemble(rank, shape, [&](int leader, int index, int size, int stride) {
    const bool one_host = leader / ranks_per_host == (leader + (size - 1) * stride) / ranks_per_host;
    return open_dry_group(index, size, one_host ? Reach::host : Reach::network, calls);
  });
}

}  // namespace trainer
