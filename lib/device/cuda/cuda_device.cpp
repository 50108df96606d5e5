#include "device/cuda/cuda_device.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <mutex>

#include "base/error.h"

namespace trainer {
namespace {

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
  CudaMarker(cudaStream_t stream, std::shared_ptr<HostFailure> of_device) : failure(std::move(of_device)) {
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync), "create an event");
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
  Event record() override {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    return Event(std::make_shared<CudaMarker>(stream_, failure_));
  }
  void wait(const Event& event) override {
    if (const auto* marker = dynamic_cast<CudaMarker*>(event.marker())) {
      submit([&] { check_cuda(cudaStreamWaitEvent(stream_, marker->event, 0), "wait for an event"); });
    }
  }
  void* handle() const override { return stream_.stream(); }

 private:
  c10::cuda::CUDAStream stream_;
  std::shared_ptr<HostFailure> failure_;
};

class CudaDevice : public Device {
 public:
  explicit CudaDevice(c10::DeviceIndex gpu) : gpu_(gpu) {
    check_cuda(cudaSetDevice(gpu), "open the GPU");
    check_cuda(cudaGetDeviceProperties(&properties_, gpu), "query the GPU");
    // LibTorch starts its allocator with the first tensor that it owns, but cuBLAS's workspace is needed before that.
    at::globalContext().lazyInitDevice(at::kCUDA);
    for (size_t i = 0; i < streams_.size(); ++i)
      streams_[i] = std::make_unique<CudaStream>(gpu, i == 1 || i == 5, failure_);
  }

  DeviceKind kind() const override { return DeviceKind::cuda; }
  std::string name() const override { return properties_.name; }
  bool has_bf16() const override { return properties_.major >= 8; }

  Buffer allocate(int64_t bytes, Tier tier) override {
    const c10::cuda::CUDAGuard guard(gpu_);
    const size_t length = std::max<int64_t>(bytes, 1);
    const bool pinned = tier == Tier::pinned_host;
    void* memory = nullptr;
    if ((pinned ? cudaMallocHost(&memory, length) : cudaMalloc(&memory, length)) != cudaSuccess) {
      const char* reason = cudaGetErrorString(cudaGetLastError());
      throw Error("cannot allocate {} of {} memory: {}", format_bytes(bytes), pinned ? "pinned" : "GPU", reason);
    }
    return {static_cast<std::byte*>(memory),
            [pinned](std::byte* data) { pinned ? cudaFreeHost(data) : cudaFree(data); }};
  }

  int64_t available_memory() const override {
    const c10::cuda::CUDAGuard guard(gpu_);
    size_t free = 0;
    size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "query the GPU's memory");
    return static_cast<int64_t>(free);
  }

  /// Nothing is freed during a run, by us or by LibTorch's cache, so what the card holds now is its peak.
  int64_t peak_memory() const override { return static_cast<int64_t>(properties_.totalGlobalMem) - available_memory(); }

 private:
  c10::DeviceIndex gpu_;
  cudaDeviceProp properties_{};
  std::shared_ptr<HostFailure> failure_ = std::make_shared<HostFailure>();
};

/// CUDA's own message is the same for a missing driver and an old one.
std::string why_no_gpu(cudaError_t status) {
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) return "there is no NVIDIA driver";
  return std::format("the driver is for CUDA {}, and this build needs {}", version / 1000, CUDART_VERSION / 1000);
}

}  // namespace

void check_cuda(int status, const char* action) {
  if (status != cudaSuccess) {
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
  return std::make_unique<CudaDevice>(static_cast<c10::DeviceIndex>(local_rank % count));
}

}  // namespace trainer
