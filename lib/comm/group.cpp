#include "comm/group.h"

#include "base/error.h"
#include "comm/cuda/nccl_group.h"

namespace trainer {
namespace {

class GroupOfOne : public Group {
 public:
  GroupOfOne() : Group(0, 1) {}

  void all_gather(Stream& stream, const Tensor& whole, const Tensor& part) override {
    if (whole.data != part.data) stream.copy(whole.data, part.data, part.bytes());
  }
  void reduce_scatter(Stream& stream, const Tensor& part, const Tensor& whole) override {
    if (whole.data != part.data) stream.copy(part.data, whole.data, part.bytes());
  }
  void all_reduce(Stream& /*stream*/, const Tensor& /*tensor*/) override {}
  void send(Stream& /*stream*/, const Tensor& /*tensor*/, int /*peer*/) override { ensure(false, "a send has a peer"); }
  void receive(Stream& stream, const Tensor& tensor, int peer) override { send(stream, tensor, peer); }
};

class DryGroup : public Group {
 public:
  DryGroup(int rank, int size, std::vector<Call>* calls) : Group(rank, size), calls_(calls) {}

  void all_gather(Stream& /*stream*/, const Tensor& whole, const Tensor& /*part*/) override {
    note(Call::Kind::all_gather, whole);
  }
  void reduce_scatter(Stream& /*stream*/, const Tensor& /*part*/, const Tensor& whole) override {
    note(Call::Kind::reduce_scatter, whole);
  }
  void all_reduce(Stream& /*stream*/, const Tensor& tensor) override { note(Call::Kind::all_reduce, tensor); }
  void send(Stream& /*stream*/, const Tensor& tensor, int peer) override { note(Call::Kind::send, tensor, peer); }
  void receive(Stream& /*stream*/, const Tensor& tensor, int peer) override { note(Call::Kind::receive, tensor, peer); }

 private:
  void note(Call::Kind kind, const Tensor& tensor, int peer = -1) {
    if (calls_ != nullptr && size() > 1) calls_->push_back({kind, this, tensor.bytes(), peer});
  }

  std::vector<Call>* calls_;
};

}  // namespace

std::unique_ptr<Group> open_group(const Ranks& ranks, [[maybe_unused]] DeviceKind kind) {
  if (ranks.size() == 1) return std::make_unique<GroupOfOne>();
#ifdef TRAINER_CUDA
  if (kind == DeviceKind::cuda) return open_nccl_group(ranks);
#endif
  return open_mpi_group(ranks);
}

std::unique_ptr<Group> open_dry_group(int rank, int size, std::vector<Call>* calls) {
  return std::make_unique<DryGroup>(rank, size, calls);
}

}  // namespace trainer
