#include "comm/cuda/nccl_group.h"

#include <nccl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <mutex>

#include "base/error.h"
#include "comm/binding.h"
#include "comm/connections.h"

namespace trainer {
namespace {

std::string describe(ncclResult_t status) {
  const std::string detail = ncclGetLastError(nullptr);
  std::string text = ncclGetErrorString(status);
  if (!detail.empty()) text += ": " + detail;
  if (detail.find("invalid device ordinal") != std::string::npos) {
    text += format_text("; a rank may be unable to see its neighbours' GPUs: {}", hidden_gpus_remedy);
  }
  return text;
}

void check(ncclResult_t status, const char* action) {
  if (status != ncclSuccess) throw Error("NCCL failed to {}: {}", action, describe(status));
}

struct Communicator : Connection {
  std::string fault() override {
    ncclResult_t state = ncclSuccess;
    if (const ncclResult_t status = ncclCommGetAsyncError(handle, &state); status != ncclSuccess) state = status;
    return state == ncclSuccess || state == ncclInProgress ? "" : "NCCL says " + describe(state);
  }
  /// Aborting frees it, so one that a call is stuck in is left to the end of the process. The lock is kept for good.
  void abort() override {
    if (in_use.try_lock()) ncclCommAbort(handle);
  }

  ncclComm_t handle = nullptr;
  std::mutex in_use;
};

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
    const ncclResult_t status = ncclCommInitRank(&communicator_->handle, size(), id, rank());
    check(status, status == ncclInvalidUsage ? "join its ranks, which each need a GPU of their own" : "join its ranks");
    connections::add(communicator_);
  }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  ~NcclGroup() override {
    // Destroying waits for the peers, which know nothing of an error here, and aborting would make them fail before the
    // error is printed. So the communicator stays open for `Job::abort`.
    if (std::uncaught_exceptions() > exceptions_at_start_) return;
    connections::remove(communicator_);
    ranks_.await([&] { ncclCommDestroy(communicator_->handle); });
  }

  void all_gather(Stream& stream, const Tensor& whole, const Tensor& part) override {
    queue(stream, whole, "all_gather", [=](ncclComm_t among, cudaStream_t on) {
      return ncclAllGather(part.data, whole.data, part.bytes(), ncclUint8, among, on);
    });
  }
  void reduce_scatter(Stream& stream, const Tensor& part, const Tensor& whole) override {
    queue(stream, whole, "reduce_scatter", [=](ncclComm_t among, cudaStream_t on) {
      return ncclReduceScatter(whole.data, part.data, part.size(), type_of(part), ncclSum, among, on);
    });
  }
  void all_reduce(Stream& stream, const Tensor& tensor) override {
    queue(stream, tensor, "all_reduce", [=](ncclComm_t among, cudaStream_t on) {
      return ncclAllReduce(tensor.data, tensor.data, tensor.size(), type_of(tensor), ncclSum, among, on);
    });
  }
  void all_to_all(Stream& stream, const Tensor& out, const Tensor& in) override {
    queue(stream, in, "all_to_all", [=, this](ncclComm_t among, cudaStream_t on) {
      const int64_t bytes = in.bytes() / size();
      check(ncclGroupStart(), "all_to_all");
      for (int peer = 0; peer < size(); ++peer) {
        check(ncclSend(part_of(in, peer).data, bytes, ncclUint8, peer, among, on), "all_to_all");
        check(ncclRecv(part_of(out, peer).data, bytes, ncclUint8, peer, among, on), "all_to_all");
      }
      return ncclGroupEnd();
    });
  }
  void send(Stream& stream, const Tensor& tensor, int peer) override {
    queue(stream, tensor, "send", [=](ncclComm_t among, cudaStream_t on) {
      return ncclSend(tensor.data, tensor.bytes(), ncclUint8, peer, among, on);
    });
  }
  void receive(Stream& stream, const Tensor& tensor, int peer) override {
    queue(stream, tensor, "receive", [=](ncclComm_t among, cudaStream_t on) {
      return ncclRecv(tensor.data, tensor.bytes(), ncclUint8, peer, among, on);
    });
  }

 private:
  /// A tensor is empty on all members or on none.
  template <class Function>
  void queue(Stream& stream, const Tensor& tensor, const char* action, Function call) {
    if (tensor.size() == 0) return;
    // The first call of each kind blocks while the members connect.
    ranks_.await([&] {
      stream.launch(collective(action, tensor), [=, this, on = static_cast<cudaStream_t>(stream.handle())] {
        const std::lock_guard lock(communicator_->in_use);
        check(call(communicator_->handle, on), action);
      });
    });
  }

  Ranks ranks_;
  std::shared_ptr<Communicator> communicator_ = std::make_shared<Communicator>();
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// NCCL reads these at its first call. What the user has set stays.
void set_defaults() {
  // Groups on different streams run side by side, which can deadlock if two GPUs start them in opposite orders. With
  // this they start in the order in which they were queued, on which all ranks agree.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  setenv("NCCL_DEBUG", "WARN", /*replace=*/0);
  // NCCL logs to standard output, where results go. It truncates the file that it is given, so that must be a stream.
  struct stat errors{};
  if (fstat(STDERR_FILENO, &errors) == 0 && !S_ISREG(errors.st_mode)) {
    setenv("NCCL_DEBUG_FILE", "/dev/stderr", /*replace=*/0);
  }
}

}  // namespace

std::unique_ptr<Group> open_nccl_group(const Ranks& ranks) {
  set_defaults();
  return std::make_unique<NcclGroup>(ranks);
}

}  // namespace trainer
