// A mock of NCCL that moves host memory through MPI. The linker puts it, behind the real lib/comm/cuda/nccl_group.cpp,
// in the place of the CPU's groups. MOCK_FAULT says what goes wrong on rank 1, and MOCK_VIA what the log calls the
// link.

#include "nccl.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <format>
#include <thread>
#include <utility>

#include "base/error.h"
#include "comm/cuda/nccl_group.h"

using namespace trainer;

std::unique_ptr<Group> real_mpi_group(const Ranks& ranks) asm("__real__ZN7trainer14open_mpi_groupERKNS_5RanksE");
std::unique_ptr<Group> mock_mpi_group(const Ranks& ranks) asm("__wrap__ZN7trainer14open_mpi_groupERKNS_5RanksE");
void* real_mmap(void*, size_t, int, int, int, off_t) asm("__real_mmap");
void* mock_mmap(void*, size_t, int, int, int, off_t) asm("__wrap_mmap");

struct MockCommunicator {
  Ranks ranks;
  std::unique_ptr<Group> group = real_mpi_group(ranks);
  std::unique_ptr<Device> device = open_cpu(1, Pacing::hold_all);  ///< whose streams run on the thread that waits
  std::atomic<ncclResult_t> state = ncclSuccess;
  int calls = 0;
};

namespace {

const Ranks* joining = nullptr;
std::atomic<int> open_communicators = 0;
std::atomic<bool> allocation_failed = false;
std::atomic<const char*> last_error = "";

/// The sends and receives since ncclGroupStart, which move together at ncclGroupEnd.
struct Grouped {
  ncclComm_t among = nullptr;
  std::vector<Message> messages;
};
thread_local std::optional<Grouped> grouped;

std::string variable(const char* name) { return std::getenv(name) == nullptr ? "" : std::getenv(name); }
bool suffers(const char* fault) { return variable("MOCK_FAULT") == fault && variable("OMPI_COMM_WORLD_RANK") == "1"; }
void hang() { std::this_thread::sleep_for(std::chrono::minutes(5)); }

/// As NCCL does: to standard output, or to a file that it opens once.
void write_log(const std::string& level, const std::string& text) {
  static FILE* const file = std::fopen(variable("NCCL_DEBUG_FILE").c_str(), "w");
  if (variable("NCCL_DEBUG") != level && variable("NCCL_DEBUG") != "INFO") return;
  FILE* out = file != nullptr ? file : stdout;
  std::fputs(std::format("host:1:2 [0] NCCL {} {}\n", level, text).c_str(), out);
  std::fflush(out);
}

ncclResult_t fail(ncclResult_t status, const char* detail) {
  last_error = detail;
  write_log("WARN", detail);
  return status;
}

std::string link_name() {
  void* plugin = variable("NCCL_NET_PLUGIN") == "none" ? nullptr : dlopen("libnccl-net.so", RTLD_NOW);
  if (plugin != nullptr && reinterpret_cast<bool (*)()>(dlsym(plugin, "has_its_own_libfabric"))()) {
    return "NET/Libfabric/0/GDRDMA";
  }
  return variable("MOCK_VIA").empty() ? "NET/Socket/0" : variable("MOCK_VIA");
}

Tensor tensor(const void* data, ncclDataType_t type, size_t count) {
  constexpr std::array types{DType::uint8, DType::fp16, DType::fp32, DType::fp64, DType::bf16};
  return Tensor::dense(const_cast<void*>(data), types.at(type), 1, static_cast<int64_t>(count));
}

ncclResult_t perform(ncclComm_t among, const std::function<void(Group&, Stream&)>& collective) {
  if (suffers("link") && ++among->calls == 3) {
    among->state = fail(ncclRemoteError, "NET/IB: Got completion from peer 10.0.0.2 with status=12");
    hang();
  }
  collective(*among->group, among->device->transfer());
  among->device->transfer().synchronize();
  return ncclSuccess;
}

ncclResult_t move(Message::Way way, const Tensor& values, int peer, ncclComm_t among) {
  if (grouped) {
    grouped->among = among;
    grouped->messages.push_back({way, peer, values.data, values.bytes()});
    return ncclSuccess;
  }
  return perform(among, [&](Group& group, Stream& stream) {
    way == Message::Way::out ? group.send(stream, values, peer) : group.receive(stream, values, peer);
  });
}

}  // namespace

std::unique_ptr<Group> mock_mpi_group(const Ranks& ranks) {
  joining = &ranks;
  return open_nccl_group(ranks);
}

void* mock_mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) {
  const bool fails = open_communicators > 0 && file < 0 && (suffers("allocation") || suffers("allocation and abort"));
  if (!fails) return real_mmap(at, bytes, access, flags, file, offset);
  allocation_failed = true;
  return MAP_FAILED;
}

// NOLINTBEGIN(readability-identifier-naming)
ncclResult_t ncclGetVersion(int* version) {
  *version = 22900;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t status) {
  return status == ncclRemoteError ? "remote process exited or there was a network error" : "unhandled cuda error";
}

const char* ncclGetLastError(ncclComm_t /*among*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::memset(id->internal, 7, sizeof id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  ensure(size == joining->size() && rank == joining->rank() && id.internal[127] == 7, "all have the leader's id");
  if (suffers("ordinal")) return fail(ncclUnhandledCudaError, "Cuda failure 101 'invalid device ordinal'");
  write_log("INFO", "Channel 00/0 : 0[0] -> 1[1] via " + link_name());
  *made = new MockCommunicator{*joining};
  ++open_communicators;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t among, ncclResult_t* state) {
  *state = among->state;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t among) {
  // The real one waits for its peers, which after an allocation has failed here are waiting for something else.
  if (suffers("destroy") || allocation_failed) hang();
  --open_communicators;
  delete among;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t /*among*/) {
  std::fputs(std::format("mock NCCL aborts on rank {}\n", variable("OMPI_COMM_WORLD_RANK")).c_str(), stderr);
  if (suffers("allocation and abort")) hang();
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* part, void* whole, size_t count, ncclDataType_t type, ncclComm_t among,
                           cudaStream_t /*on*/) {
  return perform(among, [&](Group& group, Stream& stream) {
    group.all_gather(stream, tensor(whole, type, count * group.size()), tensor(part, type, count));
  });
}

ncclResult_t ncclReduceScatter(const void* whole, void* part, size_t count, ncclDataType_t type, ncclRedOp_t /*sum*/,
                               ncclComm_t among, cudaStream_t /*on*/) {
  return perform(among, [&](Group& group, Stream& stream) {
    group.reduce_scatter(stream, tensor(part, type, count), tensor(whole, type, count * group.size()));
  });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t /*sum*/,
                           ncclComm_t among, cudaStream_t /*on*/) {
  ensure(in == out, "the trainer all-reduces in place");
  return perform(among, [&](Group& group, Stream& stream) { group.all_reduce(stream, tensor(out, type, count)); });
}

ncclResult_t ncclGroupStart() {
  grouped.emplace();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Grouped all = std::exchange(grouped, {}).value();
  return perform(all.among, [&](Group&, Stream&) { all.among->ranks.exchange(all.messages); });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t among,
                      cudaStream_t /*on*/) {
  return move(Message::Way::out, tensor(data, type, count), peer, among);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t among, cudaStream_t /*on*/) {
  return move(Message::Way::in, tensor(data, type, count), peer, among);
}
// NOLINTEND(readability-identifier-naming)
