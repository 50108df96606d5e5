#include "comm/cuda/nccl_group.h"

#include <nccl.h>

#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace trainer {
namespace {

void check(ncclResult_t status, const char* action) {
  if (status != ncclSuccess) {
    throw Error("NCCL failed to {}: {}. {}", action, ncclGetErrorString(status), ncclGetLastError(nullptr));
  }
}

ncclDataType_t type_of(const Tensor& tensor) {
  if (tensor.type == DType::fp64) return ncclFloat64;
  return tensor.type == DType::fp32 ? ncclFloat32 : tensor.type == DType::bf16 ? ncclBfloat16 : ncclFloat16;
}

class NcclGroup : public Group {
 public:
  explicit NcclGroup(const Ranks& ranks) : Group(ranks.rank(), ranks.size()), ranks_(ranks) {
    ncclUniqueId id{};
    if (ranks.leads()) check(ncclGetUniqueId(&id), "make an id");
    const std::string shared = ranks.broadcast(std::string(id.internal, sizeof id.internal));
    std::memcpy(id.internal, shared.data(), sizeof id.internal);
    const ncclResult_t status = ncclCommInitRank(&communicator_, size(), id, rank());
    check(status, status == ncclInvalidUsage ? "join its ranks, which each need a GPU of their own" : "join its ranks");
  }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  ~NcclGroup() override { ncclCommDestroy(communicator_); }

  void all_gather(Stream& stream, const Tensor& whole, const Tensor& part) override {
    queue(stream, whole, "all_gather", [&](cudaStream_t on) {
      return ncclAllGather(part.data, whole.data, part.bytes(), ncclUint8, communicator_, on);
    });
  }
  void reduce_scatter(Stream& stream, const Tensor& part, const Tensor& whole) override {
    queue(stream, whole, "reduce_scatter", [&](cudaStream_t on) {
      return ncclReduceScatter(whole.data, part.data, part.size(), type_of(part), ncclSum, communicator_, on);
    });
  }
  void all_reduce(Stream& stream, const Tensor& tensor) override {
    queue(stream, tensor, "all_reduce", [&](cudaStream_t on) {
      return ncclAllReduce(tensor.data, tensor.data, tensor.size(), type_of(tensor), ncclSum, communicator_, on);
    });
  }
  void send(Stream& stream, const Tensor& tensor, int peer) override {
    queue(stream, tensor, "send",
          [&](cudaStream_t on) { return ncclSend(tensor.data, tensor.bytes(), ncclUint8, peer, communicator_, on); });
  }
  void receive(Stream& stream, const Tensor& tensor, int peer) override {
    queue(stream, tensor, "receive",
          [&](cudaStream_t on) { return ncclRecv(tensor.data, tensor.bytes(), ncclUint8, peer, communicator_, on); });
  }

 private:
  /// A tensor is empty on all members or on none.
  template <class Function>
  void queue(Stream& stream, const Tensor& tensor, const char* action, Function call) {
    if (tensor.size() == 0) return;
    // The first call of each kind blocks while the members connect.
    ranks_.await([&] {
      stream.launch(collective(action, tensor),
                    [&] { check(call(static_cast<cudaStream_t>(stream.handle())), action); });
    });
  }

  Ranks ranks_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<Group> open_nccl_group(const Ranks& ranks) {
  // Groups on different streams run side by side, which can deadlock if two GPUs start them in opposite orders. With
  // this they start in the order in which they were queued, on which all ranks agree.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  return std::make_unique<NcclGroup>(ranks);
}

}  // namespace trainer
