#include "kernels/kernels.h"

#include "base/error.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"

namespace trainer {
namespace {

Effort effort_of(const Attention& a, int products, const Backend& backend) {
  const int64_t seen = std::min(a.keys.longest / 2 + 64, a.window > 0 ? a.window + 128 : INT64_MAX);
  return {.attention_flops = 2.0 * products * static_cast<double>(a.q.size()) * static_cast<double>(seen),
          .temporary_bytes = backend.attention_bytes(a)};
}

/// LibTorch's results, and their sums in fp32. Its memory-efficient kernel also copies the operands.
int64_t gpu_attention_bytes(const Attention& a) { return a.q.size() * (a.q.type == DType::fp32 ? 48 : 16); }

}  // namespace

Backend backend_of(DeviceKind kind) {
  if (kind == DeviceKind::cpu) {
    return {[](const Op& op, void*) { cpu::drivers().run(op); }, cpu::multiply, cpu::attend, cpu::attend_backward,
            cpu::attention_bytes};
  }
#ifdef TRAINER_CUDA
  return {cuda::run, cuda::multiply, cuda::attend, cuda::attend_backward, gpu_attention_bytes};
#else
  return {.attention_bytes = gpu_attention_bytes};  // enough for a dry device
#endif
}

void Kernels::run(const Op& op) const {
  const op::Extent extent = std::visit([](const auto& kernel) { return kernel.extent(); }, op);
  if (extent.rows <= 0 || extent.cols <= 0) return;
  // A kernel moves about this much for each element, and the optimizer's that much.
  if (stream_->rehearse(
          {.memory_bytes = extent.rows * extent.cols * (std::holds_alternative<op::Update>(op) ? 28 : 7)}))
    return;
  stream_->submit([op, fused = backend_.fused, handle = stream_->handle()] { fused(op, handle); });
}

void Kernels::multiply(const Product& product) const {
  const auto& [out, left, right, accumulate, scale] = product;
  ensure(left.rows() == out.rows && right.cols() == out.cols && left.cols() == right.rows(),
         "a product's shapes agree");
  ensure(left.matrix.type == right.matrix.type, "a product's factors have one type");
  if (out.size() == 0) return;
  const Effort effort{.product_flops = 2 * static_cast<double>(out.size()) * static_cast<double>(left.cols()),
                      .shortest_edge = std::min({out.rows, out.cols, left.cols()})};
  if (stream_->rehearse(effort)) return;
  if (left.cols() > 0) {
    stream_->submit([product, run = backend_.product] { run(product); });
  } else if (!accumulate) {
    zero(out);
  }
}

void Kernels::attend(const Attention& attention) const {
  if (attention.q.rows == 0 || stream_->rehearse(effort_of(attention, 2, backend_))) return;
  stream_->submit([attention, run = backend_.attention] { run(attention); });
}

void Kernels::attend_backward(const AttentionBackward& attention) const {
  if (attention.d_q.rows == 0 || stream_->rehearse(effort_of(attention.forward, 5, backend_))) return;
  stream_->submit([attention, run = backend_.attention_backward] { run(attention); });
}

void Kernels::copy(const Tensor& to, const Tensor& from) const {
  if (to.data != from.data) run(op::Combine{.out = to, .x = from});
}

void Kernels::zero(const Tensor& tensor) const {
  if (tensor.is_dense()) {
    stream_->fill(tensor.data, 0, tensor.bytes());
  } else {
    run(op::Combine{.out = tensor});
  }
}

}  // namespace trainer
