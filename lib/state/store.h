#pragma once

#include <future>

#include "comm/mesh.h"
#include "state/units.h"

namespace trainer {

/// The run of one parameter's elements that lies in this rank's shard, with all that is kept for them. Each tensor is
/// [1, elements]. A frozen slice has only `master.weight`; a quantised one counts bytes of its Nf4Layout instead.
struct Slice {
  int param = 0;
  Range elements;  ///< among all of the parameter's
  op::Master master;
  Tensor gradient;
  std::array<Tensor, 2> moments;

  /// The slice of `within`, a range of `elements`.
  Slice narrowed(Range within) const;
};

/// What a rank keeps between steps, in bytes.
struct StoreSizes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;  ///< moments, and what masters add to the weights
};

/// Keeps one pipeline stage's units, for every placement, and lends them to the layers through `views()`.
/// The calls below only queue work. Units are named by their index among all stages' units.
class Store {
 public:
  struct Setup {
    std::span<const ParamSpec> parameters;
    std::span<const Unit> units;
    Range layers;  ///< of this stage
    Placement placement;
    DType type;
    int moments;
  };

  Store(const Setup& setup, Device& device, const Mesh& mesh, const Kernels& kernels, Arena& arena);

  ParamViews& views() { return views_; }
  const StoreSizes& sizes() const { return sizes_; }
  /// Those of this stage.
  const std::vector<int>& units() const { return present_; }

  /// Starts gathering the weights, if they are sharded.
  void fetch(int unit);
  /// Makes the fetched weights visible to the compute stream, until `release`.
  void acquire(int unit);
  void release(int unit);

  /// Makes the whole gradient visible, if it is not, until `reduce`.
  void open_gradient(int unit);
  /// Starts summing it into the shards. A step's `last` reduction also sums the replicas.
  void reduce(int unit, bool last);
  /// Starts summing the shards of the first and last stage, which both hold this unit.
  void tie(int unit);
  /// Makes the compute stream wait for the sums, and frees their buffers.
  void retire(int unit);

  /// Call before changing the unit's slices on the compute stream. Blocks while a checkpoint is reading them.
  void begin_change(int unit);
  /// Call afterwards. Starts sending the new weights to the ranks that keep them whole.
  void publish(int unit, Part::Kind kind);
  /// Holds back the unit's next change until `done`.
  void reserve_for_reading(int unit, std::shared_future<void> done) { states_[unit].read = std::move(done); }

  /// All that this rank's shard holds of the unit.
  const std::vector<Slice>& slices(int unit, Part::Kind kind) const { return states_[unit].slices[kind]; }
  /// This rank's share of the trained slices, such that all ranks' shares hold each element of the model once.
  std::vector<Slice> owned_slices(int unit) const;

 private:
  struct Held {
    Tensor whole;  ///< padded to equal shards; absent while it is sharded and not lent
    Tensor shard;
  };

  struct State {
    std::array<Held, 3> weights;
    Held gradient;
    Tensor master_rest;
    std::array<Tensor, 2> moments;
    std::array<std::vector<Slice>, 3> slices;

    Lease weight_lease, gradient_lease;
    std::vector<Lease> reduction_leases;
    Event weights_ready, gradient_ready;
    std::shared_future<void> read;
    bool acquired = false;
    bool gradient_is_open = false;
    bool shard_has_gradient = false;
  };

  int64_t carve(std::byte* memory);
  void list_slices(int unit);
  Range shard_range(const Part& part) const;
  Tensor shaped(const Tensor& flat, const Part::Member& member) const;
  void widen(int unit);
  void sum_in_place(State& state, Group& group);

  Setup setup_;
  Device& device_;
  const Mesh& mesh_;
  Kernels compute_, transfer_;
  Arena& arena_;
  Buffer memory_;
  StoreSizes sizes_;
  ParamViews views_;
  std::vector<int> present_;
  std::vector<State> states_;
};

}  // namespace trainer
