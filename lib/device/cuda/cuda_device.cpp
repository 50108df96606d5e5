#include "device/cuda/cuda_device.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <atomic>
#include <mutex>

#include "base/error.h"
#include "device/replayer.h"

namespace trainer {
namespace {

namespace cache = c10::cuda::CUDACachingAllocator;

/// Of the current GPU.
int64_t free_memory() {
  size_t free = 0;
  size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "query the GPU's memory");
  return static_cast<int64_t>(free);
}

/// LibTorch's other allocator, which PYTORCH_CUDA_ALLOC_CONF can choose, has no pools like this one's.
bool has_native_cache() { return cache::name() == "native"; }

/// What a function that a stream ran on the host threw. Whoever next waits for any stream gets it.
struct HostFailure {
  std::mutex mutex;
  std::exception_ptr thrown;
};

struct HostCall {
  std::function<void()> work;
  std::shared_ptr<HostFailure> failure;

  static void run(void* data) {
    const std::unique_ptr<HostCall> call(static_cast<HostCall*>(data));
    try {
      call->work();
    } catch (...) {
      const std::lock_guard lock(call->failure->mutex);
      call->failure->thrown = std::current_exception();
    }
  }
};

struct CudaMarker : Event::Marker {
  CudaMarker(cudaStream_t stream, unsigned flags, std::shared_ptr<HostFailure> of_device)
      : failure(std::move(of_device)) {
    check_cuda(cudaEventCreateWithFlags(&event, flags | cudaEventBlockingSync), "create an event");
    check_cuda(cudaEventRecord(event, stream), "record an event");
  }
  CudaMarker(const CudaMarker&) = delete;
  CudaMarker& operator=(const CudaMarker&) = delete;
  ~CudaMarker() override { cudaEventDestroy(event); }

  void synchronize() override {
    check_cuda(cudaEventSynchronize(event), "finish queued work");
    const std::lock_guard lock(failure->mutex);
    if (failure->thrown) std::rethrow_exception(failure->thrown);
  }
  double seconds_since(const Marker& earlier) const override {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, static_cast<const CudaMarker&>(earlier).event, event), "time work");
    return milliseconds / 1e3;
  }

  std::shared_ptr<HostFailure> failure;
  cudaEvent_t event = nullptr;
};

/// One of LibTorch's streams, so that its attention and its temporaries follow our order. Every call makes the stream's
/// GPU current, since any thread may call.
class CudaStream : public Stream {
 public:
  CudaStream(c10::DeviceIndex gpu, bool urgent, std::shared_ptr<HostFailure> failure)
      : stream_(c10::cuda::getStreamFromPool(urgent, gpu)), failure_(std::move(failure)) {}

  void submit(std::function<void()> work) override {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    work();
  }
  void call(std::function<void()> work) override {
    submit([&] {
      check_cuda(cudaLaunchHostFunc(stream_, HostCall::run, new HostCall{std::move(work), failure_}), "queue a call");
    });
  }
  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) submit([&] { check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy"); });
  }
  void fill(void* to, uint8_t byte, int64_t bytes) override {
    if (bytes > 0) submit([&] { check_cuda(cudaMemsetAsync(to, byte, bytes, stream_), "fill memory"); });
  }
  Event record() override { return mark(cudaEventDisableTiming); }
  Event stamp() override { return mark(cudaEventDefault); }
  void wait(const Event& event) override {
    if (const auto* marker = dynamic_cast<CudaMarker*>(event.marker())) {
      submit([&] { check_cuda(cudaStreamWaitEvent(stream_, marker->event, 0), "wait for an event"); });
    }
  }
  void* handle() const override { return stream_.stream(); }

  void annotate(const std::string& name, const std::function<void()>& body) override {
    const auto* nvtx = torch::profiler::impl::cudaStubs();
    if (!nvtx->enabled()) return body();
    nvtx->rangePush(name.c_str());
    body();
    nvtx->rangePop();
  }

  // LibTorch's own graph class adds what its random numbers need, and our work draws none from it.
  std::function<void()> capture(const std::vector<std::function<void()>>& works) override {
    if (!has_native_cache()) throw Error("PYTORCH_CUDA_ALLOC_CONF names the allocator {}", cache::name());
    if (captured_bytes_ >= capture_bytes) return Stream::capture(works);
    const c10::cuda::CUDAStreamGuard guard(stream_);
    const int64_t free_before = free_memory();
    cudaGraphExec_t instance = nullptr;
    check_cuda(cudaGraphInstantiateWithFlags(&instance, graph_of(works).get(), 0), "instantiate a graph");
    const std::shared_ptr<CUgraphExec_st> owned(instance, cudaGraphExecDestroy);
    check_cuda(cudaGraphUpload(instance, stream_), "upload a graph");
    captured_bytes_ += std::max<int64_t>(free_before - free_memory(), 0);
    return [owned, stream = stream_.stream()] { check_cuda(cudaGraphLaunch(owned.get(), stream), "launch a graph"); };
  }

 private:
  Event mark(unsigned flags) {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    const std::lock_guard lock(capturing_);
    return Event(std::make_shared<CudaMarker>(stream_, flags, failure_));
  }

  std::shared_ptr<CUgraph_st> graph_of(const std::vector<std::function<void()>>& works) {
    const std::lock_guard lock(capturing_);
    // In this mode other threads may go on waiting for events.
    check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "begin a capture");
    std::exception_ptr thrown;
    try {
      for (const auto& work : works) work();
    } catch (...) {
      thrown = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_, &graph);
    std::shared_ptr<CUgraph_st> owned;
    if (graph != nullptr) owned.reset(graph, cudaGraphDestroy);
    cudaGetLastError();  // or the next launch would be blamed
    if (thrown) std::rethrow_exception(thrown);
    check_cuda(status, "end a capture");
    return owned;
  }

  c10::cuda::CUDAStream stream_;
  std::shared_ptr<HostFailure> failure_;
  std::mutex capturing_;  ///< keeps the watchdog's events out of a graph
  int64_t captured_bytes_ = 0;
};

class CudaDevice : public Device {
 public:
  explicit CudaDevice(c10::DeviceIndex gpu) : gpu_(gpu) {
    check_cuda(cudaSetDevice(gpu), "open the GPU");
    check_cuda(cudaGetDeviceProperties(&properties_, gpu), "query the GPU");
    // LibTorch starts its allocator with the first tensor that it owns, but cuBLAS's workspace is needed before that.
    at::globalContext().lazyInitDevice(at::kCUDA);
    // This undoes the environment's max_split_size_mb, under which LibTorch would not cut temporaries from the reserved
    // block, and on a full GPU would free blocks whose addresses graphs hold.
    c10::CachingAllocator::AcceleratorAllocatorConfig::instance().parseArgs("");
    for (size_t i = 0; i < streams_.size(); ++i) {
      const auto lane = static_cast<Lane>(i);
      streams_[i] = std::make_unique<CudaStream>(gpu, lane == Lane::transfer || lane == Lane::exchange, failure_);
    }
    // A graph holds the addresses of its temporaries, and LibTorch never gives a private pool back while it is in use.
    // Graphs and plain launches can share one, since no temporary outlives its kernel and one stream runs them all.
    if (has_native_cache()) {
      cache::beginAllocateToPool(gpu, pool_, [own = compute().handle()](cudaStream_t stream) { return stream == own; });
    }
  }
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override {
    drain();
    if (!has_native_cache()) return;
    // This fails only on a GPU that has failed before, which has been reported.
    fault_of([&] {
      cache::endAllocateToPool(gpu_, pool_);
      cache::releasePool(gpu_, pool_);
      cache::emptyCache();
    });
  }

  DeviceKind kind() const override { return DeviceKind::cuda; }
  std::string name() const override { return properties_.name; }
  bool has_bf16() const override { return properties_.major >= 8; }
  bool has_fp8() const override { return properties_.major * 10 + properties_.minor >= 89; }

  Buffer allocate(int64_t bytes, Tier tier) override {
    const c10::cuda::CUDAGuard guard(gpu_);
    const size_t length = std::max<int64_t>(bytes, 1);
    const bool pinned = tier == Tier::pinned_host;
    void* memory = nullptr;
    if ((pinned ? cudaMallocHost(&memory, length) : cudaMalloc(&memory, length)) != cudaSuccess) {
      const char* reason = cudaGetErrorString(cudaGetLastError());
      throw Error("cannot allocate {} of {} memory: {}", format_bytes(bytes), pinned ? "pinned" : "GPU", reason);
    }
    ++allocations_;
    return {static_cast<std::byte*>(memory),
            [pinned](std::byte* data) { pinned ? cudaFreeHost(data) : cudaFree(data); }};
  }

  /// LibTorch keeps what is freed, and cuts later tensors from it: those above a mebibyte from large blocks, and the
  /// others from small ones. cuBLAS's workspaces come from there too.
  void reserve_temporaries(int64_t bytes) override {
    constexpr int64_t mebibyte = 1 << 20;
    compute().submit([&] {
      std::array<c10::DataPtr, 16> small;
      for (c10::DataPtr& block : small) block = cache::get()->allocate(mebibyte);
      cache::get()->allocate(bytes + 96 * mebibyte).clear();
    });
  }

  int64_t allocations() const override { return allocations_ + cache::getDeviceStats(gpu_).num_device_alloc; }

  int64_t available_memory() const override {
    const c10::cuda::CUDAGuard guard(gpu_);
    return free_memory();
  }

  /// Nothing is freed during a run, by us or by LibTorch's cache, so what the GPU holds now is its peak.
  int64_t peak_memory() const override { return static_cast<int64_t>(properties_.totalGlobalMem) - available_memory(); }

 private:
  c10::DeviceIndex gpu_;
  cudaDeviceProp properties_{};
  c10::MempoolId_t pool_ = at::cuda::graph_pool_handle();
  std::atomic<int64_t> allocations_ = 0;
  std::shared_ptr<HostFailure> failure_ = std::make_shared<HostFailure>();
};

constexpr const char* use_cuda_12 = "build with scripts/setup.sh --cuda12";

/// Without this, the first kernel would fail with "no kernel image is available".
void require_generation(int gpu) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, gpu), "query the GPU");
  const int capability = properties.major * 10 + properties.minor;
  if (capability >= (CUDART_VERSION >= 13000 ? 75 : 70)) return;
  throw SettingError("device", "is a {} of compute capability {}.{}, which this build has no code for; {}",
                     std::string(properties.name), properties.major, properties.minor,
                     capability >= 70 ? use_cuda_12 : "use a V100 or a later GPU, or set device: cpu");
}

/// CUDA's own message is the same for a missing driver and an old one.
std::string why_no_gpu(cudaError_t status) {
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) return "there is no NVIDIA driver";
  return format_text("the driver is for CUDA {}, and this build needs {}: {}", version / 1000, CUDART_VERSION / 1000,
                     version < 12000 ? "the oldest driver that any build runs on is 525" : use_cuda_12);
}

}  // namespace

void check_cuda(int status, const char* action) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // a caller may carry on
    throw Error("CUDA failed to {}: {}", action, cudaGetErrorString(static_cast<cudaError_t>(status)));
  }
}

std::unique_ptr<Device> open_cuda(int local_rank) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    throw SettingError("device", "needs a GPU, but none is usable ({}); check nvidia-smi, or set device: cpu",
                       why_no_gpu(status));
  }
  require_generation(local_rank % count);
  return std::make_unique<CudaDevice>(static_cast<c10::DeviceIndex>(local_rank % count));
}

}  // namespace trainer
