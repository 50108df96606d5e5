#pragma once

#include <future>

#include "comm/mesh.h"
#include "device/offload_buffer.h"
#include "state/units.h"

namespace trainer {

/// The run of one parameter's elements that lies in this rank's shard, with all that is kept for them. Each tensor is
/// [1, elements]. A frozen slice has only `master.weight`, and counts its rows' padding among the elements; a quantised
/// one counts bytes of its Nf4Layout instead.
struct Slice {
  int param = 0;
  Range elements;  ///< among all of the parameter's
  op::Master master;
  Tensor gradient;  ///< during a step
  std::array<Tensor, 2> moments;
  OffloadBuffer* offload_buffer = nullptr;  ///< which may hold any of the tensors

  /// The slice of `within`, a range of `elements`.
  Slice narrowed(Range within) const;
};

/// What a rank keeps between steps, in bytes: on the device, and offloaded.
struct StoreSizes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;  ///< moments, and what masters add to the weights
  int64_t offloaded = 0;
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
    StateType state_type;
    double* gradient_squares;  ///< on the device, if wanted; gains this rank's share of each finished gradient's
  };

  Store(const Setup& setup, Device& device, const Mesh& mesh, const Kernels& kernels, Arena& arena);

  ParamViews& views() { return views_; }
  const StoreSizes& sizes() const { return sizes_; }
  /// Those of this stage.
  const std::vector<int>& units() const { return present_; }

  /// Starts bringing in and gathering the weights, unless they rest whole on the device.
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

  /// Starts bringing in what the unit has offloaded, for an update.
  void load(int unit);
  /// The trained slices on the device, to be changed on the compute stream. Blocks while a checkpoint is reading them.
  std::vector<Slice> begin_change(int unit);
  /// Starts sending changed weights to the ranks that keep them whole, and loaded state back to its offload buffer.
  void publish(int unit, Part::Kind kind);
  /// Makes the compute stream wait for the latter, and frees its buffers.
  void unload(int unit);
  /// Holds back the unit's next change until `done`.
  void reserve_for_reading(int unit, std::shared_future<void> done) { states_[unit].read = std::move(done); }

  /// All that this rank's shard holds of the unit, where it rests.
  std::vector<Slice> slices(int unit, Part::Kind kind) const { return list_slices(unit, kind, &Array::home); }
  /// This rank's share of the trained slices, such that all ranks' shares hold each element of the model once.
  std::vector<Slice> owned_slices(int unit) const { return own_share(unit, slices(unit, Part::trained)); }

 private:
  /// One value for each element of a part.
  struct Array {
    Tensor home;   ///< this rank's shard, where it rests
    Tensor here;   ///< that shard on the device: `home`, unless it is offloaded
    Tensor whole;  ///< all shards, while they are on the device

    bool is_offloaded = false;
  };

  struct State {
    std::array<Array, 3> weights;
    Array gradient, master_rest;
    std::array<Array, 2> moments;

    Lease weight_lease, gradient_lease, step_lease, update_lease;
    std::vector<Lease> reduction_leases;
    Event weights_ready, gradient_ready, loaded;
    Event stored;  ///< the latest write to the offload buffer
    std::shared_future<void> read;
    bool acquired = false;
    bool gradient_is_open = false;
    bool gradient_is_final = false;
    bool shard_has_gradient = false;

    /// What an update changes.
    std::array<Array*, 4> updated() { return {&weights[Part::trained], &master_rest, &moments[0], &moments[1]}; }
  };

  void carve(std::byte* memory, std::byte* offload_buffer);
  std::vector<Slice> list_slices(int unit, Part::Kind kind, Tensor Array::* where) const;
  std::vector<Slice> own_share(int unit, const std::vector<Slice>& slices) const;
  Group& shards(int unit) const { return setup_.units[unit].by_expert ? *mesh_.expert_shard : *mesh_.shard; }
  Group& replicas(int unit) const { return setup_.units[unit].by_expert ? *mesh_.expert_replica : *mesh_.replica; }
  Range shard_range(int unit, Part::Kind kind) const;
  Tensor shaped(const Tensor& flat, const Part::Member& member) const;
  void widen(int unit);
  Tensor borrow_for_step(State& state, int count);
  void bring(const State& state, const Tensor& to, const Array& array);
  void sum_in_place(State& state, Group& group);
  void finish_gradient(int unit);
  void rest_gradient(State& state);

  Setup setup_;
  Device& device_;
  const Mesh& mesh_;
  Kernels compute_, transfer_;
  Arena& arena_;
  Buffer memory_;
  std::unique_ptr<OffloadBuffer> offload_buffer_;
  StoreSizes sizes_;
  ParamViews views_;
  std::vector<int> present_;
  std::vector<State> states_;
};

}  // namespace trainer
