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
  void all_to_all(Stream& stream, const Tensor& out, const Tensor& in) override { all_gather(stream, out, in); }
  void send(Stream& /*stream*/, const Tensor& /*tensor*/, int /*peer*/) override { ensure(false, "a send has a peer"); }
  void receive(Stream& stream, const Tensor& tensor, int peer) override { send(stream, tensor, peer); }
};

class DryGroup : public Group {
 public:
  DryGroup(int rank, int size, Reach reach, std::vector<Call>* calls)
      : Group(rank, size), reach_(reach), calls_(calls) {}

  void all_gather(Stream& stream, const Tensor& whole, const Tensor& /*part*/) override {
    note(stream, {Call::Kind::all_gather, this, whole.bytes()}, others_share(whole));
  }
  void reduce_scatter(Stream& stream, const Tensor& /*part*/, const Tensor& whole) override {
    note(stream, {Call::Kind::reduce_scatter, this, whole.bytes()}, others_share(whole));
  }
  void all_reduce(Stream& stream, const Tensor& tensor) override {
    note(stream, {Call::Kind::all_reduce, this, tensor.bytes()}, 2 * others_share(tensor));
  }
  void all_to_all(Stream& stream, const Tensor& /*out*/, const Tensor& in) override {
    note(stream, {Call::Kind::all_to_all, this, in.bytes()}, others_share(in));
  }
  void send(Stream& stream, const Tensor& tensor, int peer) override {
    note(stream, {Call::Kind::send, this, tensor.bytes(), peer}, tensor.bytes());
  }
  void receive(Stream& stream, const Tensor& tensor, int peer) override {
    note(stream, {Call::Kind::receive, this, tensor.bytes(), peer}, 0);
  }

 private:
  int64_t others_share(const Tensor& tensor) const { return tensor.bytes() / size() * (size() - 1); }

  void note(Stream& stream, const Call& call, int64_t sent) {
    if (size() == 1) return;
    stream.dry_run(reach_ == Reach::host ? Effort{.link_bytes = sent} : Effort{.network_bytes = sent});
    if (calls_ != nullptr) calls_->push_back(call);
  }

  Reach reach_;
  std::vector<Call>* calls_;
};

}  // namespace

std::unique_ptr<Group> open_group(const Ranks& ranks, [[maybe_unused]] DeviceKind kind) {
  if (ranks.size() == 1) return std::make_unique<GroupOfOne>();
#ifdef TRAINER_CUDA
  if (kind == DeviceKind::cuda) {
    std::unique_ptr<Group> group;
    ranks.await([&] { group = open_nccl_group(ranks); });
    return group;
  }
#endif
  return open_mpi_group(ranks);
}

std::unique_ptr<Group> open_dry_group(int rank, int size, Reach reach, std::vector<Call>* calls) {
  return std::make_unique<DryGroup>(rank, size, reach, calls);
}

}  // namespace trainer
