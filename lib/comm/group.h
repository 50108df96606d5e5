#pragma once

#include <memory>

#include "comm/ranks.h"
#include "device/device.h"

namespace trainer {

/// Ranks that move dense device tensors among themselves. Each call is queued on `stream`, and a group is used with one
/// stream only. A group of one copies.
class Group {
 public:
  Group(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Group() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// `whole` is the members' equal parts in rank order. `part` may be this rank's place in it.
  virtual void all_gather(Stream& stream, const Tensor& whole, const Tensor& part) = 0;
  /// `part` becomes this rank's part of the sum of the members' `whole`s. It may be this rank's place in `whole`.
  virtual void reduce_scatter(Stream& stream, const Tensor& part, const Tensor& whole) = 0;
  virtual void all_reduce(Stream& stream, const Tensor& tensor) = 0;
  /// `in` and `out` have the same size on every member, do not overlap, and are each `size()` equal parts end to end.
  /// Part i of `in` goes to member i, and part i of `out` comes from it.
  virtual void all_to_all(Stream& stream, const Tensor& out, const Tensor& in) = 0;

  /// A send may hold up its stream until the peer receives.
  virtual void send(Stream& stream, const Tensor& tensor, int peer) = 0;
  virtual void receive(Stream& stream, const Tensor& tensor, int peer) = 0;

 protected:
  /// A member's run of the elements of `whole`.
  Tensor part_of(const Tensor& whole, int member) const {
    return whole.flat().col_range(even_part(whole.size(), size(), member));
  }

 private:
  int rank_;
  int size_;
};

/// How a group describes a call on `tensor` to a stream.
inline WorkItem collective(const char* name, const Tensor& tensor) {
  return {WorkItem::Kind::collective, [name] { return std::string(name); }, {.link_bytes = tensor.bytes()}};
}

/// Collective over `ranks`: NCCL for GPUs, MPI for the CPU.
std::unique_ptr<Group> open_group(const Ranks& ranks, DeviceKind kind);

/// Sums are taken in fp32 (fp64 for doubles) in rank order, so they repeat exactly.
std::unique_ptr<Group> open_mpi_group(const Ranks& ranks);

/// One call of a dry group.
struct Call {
  enum class Kind { all_gather, reduce_scatter, all_reduce, all_to_all, send, receive };
  Kind kind;
  const Group* group;
  int64_t bytes;
  int peer = -1;
};

enum class Reach { host, network };

/// A group that moves nothing, and appends its calls to `calls` if that is given.
std::unique_ptr<Group> open_dry_group(int rank, int size, Reach reach, std::vector<Call>* calls);

}  // namespace trainer
