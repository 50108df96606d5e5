#include "kernels/kernels.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "kernels/capped_attention.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "kernels/effort.h"
#include "kernels/grouped_gemm.h"

namespace trainer {
namespace {

/// The gaps between members hold whatever was there before. Left in, they only make equal work look different.
template <class T>
std::string bytes_of(T value) {
  static_assert(std::is_trivially_copyable_v<T>);
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&value);
#endif
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string fused_name(const Op& op) {
  const char* mangled = std::visit([](const auto& kernel) { return typeid(kernel).name(); }, op);
  const std::unique_ptr<char, void (*)(void*)> whole(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                     std::free);
  const std::string name = whole.get();
  return name.substr(name.rfind(':') + 1);
}

/// As BLAS has it: M x N x K, and for each factor whether it is transposed.
std::string gemm_name(const Gemm& p) {
  return format_text("GEMM {}x{}x{} {}{} {}{}", p.out.rows, p.out.cols, p.left.cols(), p.left.transposed ? 'T' : 'N',
                     p.right.transposed ? 'T' : 'N', name_of(p.left.matrix.type), p.accumulate ? " +=" : "");
}

Effort attention_effort(const Backend& backend, AttentionBackward work) {
  Attention& a = work.forward;
  if (a.keys.on_host == nullptr) a.queries.on_host = nullptr;  // Only the most keys are known.
  Effort effort = work.d_out ? effort_of(work) : effort_of(a);
  effort.temporary_bytes = backend.attention_bytes(a);
  return effort;
}

/// The work takes its own copy of the host's boundaries: it is their values that decide what it does.
void launch_attention(Stream& stream, const Backend& backend, AttentionBackward work) {
  Attention& a = work.forward;
  if (a.q.rows == 0) return;
  const Effort effort = attention_effort(backend, work);
  std::vector<int32_t> starts;
  for (Boundaries* boundaries : {&a.queries, &a.keys}) {
    if (const int32_t* first = std::exchange(boundaries->on_host, nullptr))
      starts.insert(starts.end(), first, first + boundaries->words());
  }
  const auto name = [&] {
    return format_text("attention{} {}x{}x{}", work.d_out ? " backward" : "", a.q.rows, a.heads(), a.head_size);
  };
  const auto operands = [&] {
    return (bytes_of(backend.attention) + bytes_of(work))
        .append(reinterpret_cast<const char*>(starts.data()), 4 * starts.size());
  };
  stream.launch({WorkItem::Kind::attention, name, effort, operands}, [work, list = backend.attention, starts] {
    AttentionBackward whole = work;
    Attention& own = whole.forward;
    own.queries.on_host = starts.data();
    if (std::ssize(starts) > own.queries.count() + 1) own.keys.on_host = &starts[own.queries.count() + 1];
    run_attention(list, whole);
  });
}

/// LibTorch's results, and their sums in fp32. Its memory-efficient kernel also copies the operands.
int64_t gpu_attention_bytes(const Attention& a) {
  // Half of that is for the keys, of which shared prompts make up to twice as many. Decoding has no results for its
  // own.
  const int64_t keys = std::clamp(a.k.rows, a.q.rows, 2 * a.q.rows);
  return (a.q.rows + keys) * a.q.cols * (a.q.type == DType::fp32 ? 24 : 8);
}

#ifndef TRAINER_CUDA
const cudnn::Library no_library{};
#endif

}  // namespace

Backend backend_of(DeviceKind kind) {
  if (kind == DeviceKind::cpu) {
    const AttentionBackend ours{.name = "the CPU's attention",
                                .forward = cpu::attend,
                                .backward = cpu::attend_backward,
                                .state = AttentionBackend::State::on};
    return {.fused = [](const Op& op, void*) { cpu::drivers().run(op); },
            .gemm = cpu::multiply,
            .attention = {ours},
            .attention_bytes = cpu::attention_bytes,
            .grouped_gemm = cpu::multiply_groups};
  }
  using enum cudnn::Input;
#ifdef TRAINER_CUDA
  return {.fused = cuda::run,
          .gemm = cuda::multiply,
          .attention = {cudnn::backend<whole, cuda::cudnn_library>(), cudnn::backend<packed, cuda::cudnn_library>(),
                        cuda::flash_attention(), cuda::efficient_attention()},
          .attention_bytes = gpu_attention_bytes,
          .grouped_gemm = cuda::multiply_groups,
          .caps_scores = false,
          .untyped_fused = cuda::run_untyped,
          .batched_gemm = cuda::multiply_batch,
          .plain_grouped_gemm = cuda::multiply_groups_plainly};
#else
  // Enough for a dry device.
  return {.attention = {cudnn::backend<whole, no_library>(), cudnn::backend<packed, no_library>()},
          .attention_bytes = gpu_attention_bytes,
          .caps_scores = false,
          .batched_gemm = [](const BatchedGemm&) {}};
#endif
}

void Kernels::run(const Op& op) const {
  const op::Extent extent = std::visit([](const auto& kernel) { return kernel.extent(); }, op);
  if (extent.rows <= 0 || extent.cols <= 0) return;
  const auto operands = [&] {
    return bytes_of(backend_.fused) + bytes_of(op.index()) +
           std::visit([](const auto& kernel) { return bytes_of(kernel); }, op);
  };
  stream_->launch({WorkItem::Kind::fused, [&] { return fused_name(op); }, effort_of(op), operands},
                  [op, fused = backend_.fused, handle = stream_->handle()] { fused(op, handle); });
}

void Kernels::multiply(Gemm gemm) const {
  gemm.fast_accumulation = gemm.fast_accumulation && backend_.fast_accumulation;
  const Tensor& out = gemm.out;
  const GemmOperand& left = gemm.left;
  const GemmOperand& right = gemm.right;
  ensure(left.rows() == out.rows && right.cols() == out.cols && left.cols() == right.rows(), "a GEMM's shapes agree");
  ensure(left.matrix.type == right.matrix.type, "a GEMM's operands have one type");
  if (out.size() == 0) return;
  if (left.cols() > 0) {
    const auto operands = [&] { return bytes_of(backend_.gemm) + bytes_of(gemm); };
    stream_->launch({WorkItem::Kind::gemm, [&] { return gemm_name(gemm); }, effort_of(gemm), operands},
                    [gemm, run = backend_.gemm] { run(gemm); });
  } else if (!gemm.accumulate) {
    zero(out);
  }
}

int64_t Kernels::workspace_bytes(const AttentionBackward& work) const {
  if (lacks_cap(work.forward)) return capped_attention_bytes(work);
  int64_t most = 0;
  for (const AttentionBackend& kernel : backend_.attention) most = std::max(most, kernel.workspace_bytes(work));
  return most;
}

void Kernels::multiply_batch(const BatchedGemm& batch) const {
  // It costs about what one GEMM would that had all their rows: the cache serves most of the right operands.
  Gemm stacked = batch.shape;
  stacked.out.rows *= batch.addresses.cols;
  stacked.left.matrix.rows *= batch.addresses.cols;
  const auto name = [&] { return format_text("{} in a batch", gemm_name(batch.shape)); };
  const auto operands = [&] { return bytes_of(backend_.batched_gemm) + bytes_of(batch); };
  stream_->launch({WorkItem::Kind::gemm, name, effort_of(stacked), operands},
                  [batch, run = backend_.batched_gemm] { run(batch); });
}

void Kernels::multiply_groups(const GroupedGemm& grouped) const {
  const Gemm one = grouped.of(0, {0, 1});
  ensure(one.left.rows() == one.out.rows && one.right.cols() == one.out.cols && one.left.cols() == one.right.rows(),
         "a grouped GEMM's shapes agree");
  const auto name = [&] { return format_text("{} in {} groups", gemm_name(grouped.usual()), grouped.groups()); };
  const auto operands = [&] { return bytes_of(backend_.grouped_gemm) + bytes_of(grouped); };
  stream_->launch({WorkItem::Kind::gemm, name, effort_of(grouped), operands},
                  [grouped, run = backend_.grouped_gemm, handle = stream_->handle()] { run(grouped, handle); });
}

void Kernels::attend(const Attention& attention) const {
  if (lacks_cap(attention)) return launch_capped_attention(*this, {attention});
  launch_attention(*stream_, backend_, {attention});
}

void Kernels::attend_backward(const AttentionBackward& attention) const {
  if (lacks_cap(attention.forward)) return launch_capped_attention(*this, attention);
  launch_attention(*stream_, backend_, attention);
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
