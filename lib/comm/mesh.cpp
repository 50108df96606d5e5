#include "comm/mesh.h"

#include <array>

#include "base/error.h"

namespace trainer {
namespace {

Members along(int rank, int size, int stride) { return {rank / stride % size, size, stride}; }

Members ends_of(const Axes& shape, int rank) {
  const int stage = rank / shape.stage_ranks();
  if (shape.pipeline == 1 || (stage > 0 && stage < shape.pipeline - 1)) return {};
  return {stage > 0 ? 1 : 0, 2, shape.ranks() - shape.stage_ranks()};
}

/// Without an expert axis the usual groups serve, and no others are opened.
Members for_experts(const Axes& shape, int rank, int size, int stride) {
  return shape.expert > 1 ? along(rank, size, stride) : Members{};
}

Members expert_replicas_of(const Axes& shape, int rank) {
  const int stride = shape.tensor * shape.expert * shape.expert_shard();
  return for_experts(shape, rank, shape.stage_ranks() / stride, stride);
}

constexpr auto axes = std::to_array<MeshAxis>({
    {"tensor", &Mesh::tensor, [](const Axes& s, int rank) { return along(rank, s.tensor, 1); }},
    {"context", &Mesh::context, [](const Axes& s, int rank) { return along(rank, s.context, s.tensor); }},
    {"shard", &Mesh::shard, [](const Axes& s, int rank) { return along(rank, s.shard, s.tensor); }},
    {"replica", &Mesh::replica, [](const Axes& s, int rank) { return along(rank, s.replica, s.tensor * s.shard); }},
    {"experts", &Mesh::experts, [](const Axes& s, int rank) { return for_experts(s, rank, s.tensor * s.expert, 1); }},
    {"expert shard", &Mesh::expert_shard,
     [](const Axes& s, int rank) { return for_experts(s, rank, s.expert_shard(), s.tensor * s.expert); }},
    {"expert replica", &Mesh::expert_replica, expert_replicas_of},
    {"pipeline", &Mesh::pipeline, [](const Axes& s, int rank) { return along(rank, s.pipeline, s.stage_ranks()); }},
    {"ends", &Mesh::ends, ends_of},
    {"all", &Mesh::all, [](const Axes& s, int rank) { return along(rank, s.ranks(), 1); }},
});

/// `open(leader, members)` makes a group whose first member is the rank `leader`.
template <class Open>
Mesh assemble(int rank, Axes shape, Open open) {
  ensure(shape.replica * shape.shard % shape.context == 0, "context groups divide the ranks that share weights");
  ensure(shape.replica * shape.shard % shape.expert == 0, "expert groups divide the ranks that share weights");
  Mesh mesh{shape, shape.place_of(rank)};
  for (const MeshAxis& axis : axes) {
    const Members members = axis.members(shape, rank);
    mesh.*axis.group = open(rank - members.index * members.stride, members);
  }
  return mesh;
}

}  // namespace

std::span<const MeshAxis> mesh_axes() { return axes; }

Mesh open_mesh(const Ranks& ranks, Axes shape, DeviceKind kind) {
  ensure(shape.ranks() == ranks.size(), "the mesh has as many places as there are ranks");
  return assemble(ranks.rank(), shape,
                  [&](int leader, Members members) { return open_group(ranks.split(leader, members.index), kind); });
}

Mesh open_dry_mesh(int rank, Axes shape, int ranks_per_host, std::vector<Call>* calls) {
  return assemble(rank, shape, [&](int leader, Members members) {
    const bool one_host = leader / ranks_per_host == (leader + (members.size - 1) * members.stride) / ranks_per_host;
    return open_dry_group(members.index, members.size, one_host ? Reach::host : Reach::network, calls);
  });
}

}  // namespace trainer
