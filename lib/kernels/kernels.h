#pragma once

#include "device/device.h"
#include "kernels/attention_list.h"
#include "kernels/ops.h"

namespace trainer {

struct GroupedGemm;

/// How one kind of device runs each kind of work. The functions are called from within `Stream::submit`.
struct Backend {
  void (*fused)(const Op& op, void* stream);
  void (*gemm)(const Gemm& gemm);
  AttentionList attention;
  /// The memory that attention takes outside the arena, called at any time.
  int64_t (*attention_bytes)(const Attention& attention) = [](const Attention&) { return int64_t{0}; };
  void (*grouped_gemm)(const GroupedGemm& grouped, void* stream) = nullptr;
  bool caps_scores = true;  ///< whether those kernels apply a soft cap; see capped_attention.h

  // A GPU's optional paths; see `optional_paths`.
  void (*untyped_fused)(const Op& op, void* stream) = nullptr;  ///< can take the place of `fused`
  void (*batched_gemm)(const BatchedGemm& batch) = nullptr;
  void (*plain_grouped_gemm)(const GroupedGemm& grouped, void* stream) = nullptr;  ///< can stand in for `grouped_gemm`
  bool fast_accumulation = true;                                                   ///< for the GEMMs that allow it
};

Backend backend_of(DeviceKind kind);

/// Queues kernels on one stream.
class Kernels {
 public:
  Kernels(Stream& stream, const Backend& backend) : stream_(&stream), backend_(backend) {}
  explicit Kernels(Device& device) : Kernels(device.compute(), backend_of(device.kind())) {}

  Stream& stream() const { return *stream_; }
  const Backend& backend() const { return backend_; }
  Kernels on(Stream& stream) const { return {stream, backend_}; }

  void run(const Op& op) const;
  void multiply(Gemm gemm) const;
  /// Only for a back end that has `batched_product`.
  void multiply_batch(const BatchedGemm& batch) const;
  void multiply_groups(const GroupedGemm& grouped) const;
  /// What any of the attention kernels needs for the work, which has no `d_out` for a forward pass.
  int64_t workspace_bytes(const AttentionBackward& work) const;
  void attend(const Attention& attention) const;
  void attend_backward(const AttentionBackward& attention) const;

  /// Converts between floating-point types. Does nothing where the two are one tensor.
  void copy(const Tensor& to, const Tensor& from) const;
  void add(const Tensor& to, const Tensor& x) const { run(op::Combine{.out = to, .x = x, .residual = to}); }
  void zero(const Tensor& tensor) const;

 private:
  bool lacks_cap(const Attention& attention) const { return attention.soft_cap > 0 && !backend_.caps_scores; }

  Stream* stream_;
  Backend backend_;
};

}  // namespace trainer
