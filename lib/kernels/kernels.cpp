#include "kernels/kernels.h"

#include "base/error.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"

namespace trainer {

Backend backend_of([[maybe_unused]] DeviceKind kind) {
#ifdef TRAINER_CUDA
  if (kind == DeviceKind::cuda) return {cuda::run, cuda::multiply, cuda::attend, cuda::attend_backward};
#endif
  return {[](const Op& op, void*) { cpu::drivers().run(op); }, cpu::multiply, cpu::attend, cpu::attend_backward};
}

void Kernels::run(const Op& op) const {
  const op::Extent extent = std::visit([](const auto& kernel) { return kernel.extent(); }, op);
  if (extent.rows <= 0 || extent.cols <= 0) return;
  stream_->submit([op, fused = backend_.fused, handle = stream_->handle()] { fused(op, handle); });
}

void Kernels::multiply(const Product& product) const {
  const auto& [out, left, right, accumulate, scale] = product;
  ensure(left.rows() == out.rows && right.cols() == out.cols && left.cols() == right.rows(),
         "a product's shapes agree");
  ensure(left.matrix.type == right.matrix.type, "a product's factors have one type");
  if (out.size() == 0) return;
  if (left.cols() > 0) {
    stream_->submit([product, run = backend_.product] { run(product); });
  } else if (!accumulate) {
    zero(out);
  }
}

void Kernels::attend(const Attention& attention) const {
  if (attention.q.rows > 0) stream_->submit([attention, run = backend_.attention] { run(attention); });
}

void Kernels::attend_backward(const AttentionBackward& attention) const {
  if (attention.d_q.rows > 0) stream_->submit([attention, run = backend_.attention_backward] { run(attention); });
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
