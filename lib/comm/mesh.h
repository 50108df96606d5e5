#pragma once

#include <numeric>
#include <span>

#include "comm/group.h"

namespace trainer {

/// A number along each axis: their lengths, or one rank's place. Neighbouring ranks differ in `tensor`, then in
/// `shard`, so that the groups which talk most share a host.
struct Axes {
  int pipeline = 1;
  int replica = 1;
  int shard = 1;
  int tensor = 1;
  /// It adds no ranks: of the `replica * shard` that hold the same weights, so many neighbours split each sequence.
  int context = 1;
  /// Nor does this: so many neighbours among them split each block's experts, and share the other weights as usual.
  int expert = 1;

  int stage_ranks() const { return replica * shard * tensor; }
  int ranks() const { return pipeline * stage_ranks(); }
  /// How many groups of ranks see different sequences.
  int data() const { return replica * shard / context; }
  /// How many of the ranks that hold the same experts shard them.
  int expert_shard() const { return shard / std::gcd(shard, expert); }
  Axes place_of(int rank) const {
    return {.pipeline = rank / stage_ranks(),
            .replica = rank / (tensor * shard) % replica,
            .shard = rank / tensor % shard,
            .tensor = rank % tensor,
            .context = rank / tensor % context,
            .expert = rank / tensor % expert};
  }
};

/// One rank's groups. `tensor`, `context` and `experts` are used on the exchange stream, `all` on the compute stream,
/// the others on the transfer stream.
struct Mesh {
  Axes shape;
  Axes place;
  std::unique_ptr<Group> tensor, context, shard, replica, pipeline;
  std::unique_ptr<Group> ends;  ///< the first stage with the last, for a tied head; other stages are alone in it
  std::unique_ptr<Group> all;
  /// With an expert axis: its ranks with their tensor ranks, and what `shard` and `replica` are for the experts.
  std::unique_ptr<Group> experts, expert_shard, expert_replica;

  /// The ranks that split each block's experts.
  Group& expert_holders() const { return shape.expert > 1 ? *experts : *tensor; }
  int data_rank() const { return (place.replica * shape.shard + place.shard) / shape.context; }
};

/// A rank's group along an axis: it is member `index` of `size`, and they are `stride` ranks apart.
struct Members {
  int index = 0;
  int size = 1;
  int stride = 1;
};

/// A row of the table from which a mesh's groups are opened, and counted in the forecast.
struct MeshAxis {
  const char* name;
  std::unique_ptr<Group> Mesh::* group;
  Members (*members)(const Axes& shape, int rank);
};

std::span<const MeshAxis> mesh_axes();

/// Collective over `ranks`.
Mesh open_mesh(const Ranks& ranks, Axes shape, DeviceKind kind);

/// The mesh that `rank` would have, made of dry groups.
Mesh open_dry_mesh(int rank, Axes shape, int ranks_per_host = 1, std::vector<Call>* calls = nullptr);

}  // namespace trainer
