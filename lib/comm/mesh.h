#pragma once

#include "comm/group.h"

namespace trainer {

/// A number along each of the four axes: their lengths, or one rank's place. Neighbouring ranks differ in `tensor`,
/// then in `shard`, so that the groups which talk most share a host.
struct Axes {
  int pipeline = 1;
  int replica = 1;
  int shard = 1;
  int tensor = 1;

  int ranks() const { return pipeline * replica * shard * tensor; }
  /// The ranks that see different data.
  int data() const { return replica * shard; }
  Axes place_of(int rank) const {
    return {rank / (tensor * shard * replica), rank / (tensor * shard) % replica, rank / tensor % shard, rank % tensor};
  }
};

/// One rank's groups. `tensor` is used on the exchange stream, `all` on the compute stream, the others on the transfer
/// stream.
struct Mesh {
  Axes shape;
  Axes place;
  std::unique_ptr<Group> tensor, shard, replica, pipeline;
  std::unique_ptr<Group> ends;  ///< the first stage with the last, for a tied head; other stages are alone in it
  std::unique_ptr<Group> all;

  int data_rank() const { return place.replica * shape.shard + place.shard; }
};

/// Collective over `ranks`.
Mesh open_mesh(const Ranks& ranks, Axes shape, DeviceKind kind);

/// The mesh that `rank` would have, made of dry groups.
Mesh open_dry_mesh(int rank, Axes shape, int ranks_per_host = 1, std::vector<Call>* calls = nullptr);

}  // namespace trainer
