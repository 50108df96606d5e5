// LibTorch's flash attention takes all sequences in one call. Its memory-efficient kernel, called per sequence, serves
// what flash cannot: fp32, cards before Ampere, and odd head sizes. Both return new tensors, which are copied out.

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAFunctions.h>

#include "kernels/aten_view.h"
#include "kernels/cuda/backend.h"

namespace trainer::cuda {
namespace {

constexpr int64_t head_alignment = 8;
constexpr int64_t causal_from_bottom_right = 2;
constexpr int64_t log_sum_alignment = 32;

at::Tensor view(const Tensor& tensor) { return aten_view(tensor, at::Device(at::kCUDA, c10::cuda::current_device())); }

/// [tokens, heads, head size]
at::Tensor heads_of(const Tensor& tensor, const Attention& a) { return view(tensor).unflatten(1, {-1, a.head_size}); }

at::Tensor starts_of(const Boundaries& boundaries) { return view(boundaries.on_device).select(0, 0); }

bool flash_serves(const Attention& a) {
  return a.q.type != DType::fp32 && a.head_size % head_alignment == 0 && a.head_size <= 256 &&
         at::cuda::getCurrentDeviceProperties()->major >= 8;
}

/// Flash reads its operands in place, 16 bytes at a time. A projection of odd width leaves them unaligned.
at::Tensor flash_operand(const Tensor& tensor, const Attention& a) {
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.stride % head_alignment == 0;
  return aligned ? heads_of(tensor, a) : heads_of(tensor, a).clone(at::MemoryFormat::Contiguous);
}

std::optional<int64_t> keys_before(const Attention& a) {
  return a.window > 0 ? std::optional(a.window - 1) : std::nullopt;
}

std::optional<int64_t> keys_after(const Attention& a) {
  return a.window > 0 ? std::optional<int64_t>(0) : std::nullopt;
}

std::optional<int64_t> window_of(const Attention& a) { return a.window > 0 ? std::optional(a.window) : std::nullopt; }

/// [tokens, heads of `own`, the query heads that share one, head size]
at::Tensor grouped(const at::Tensor& padded, const at::Tensor& own, const Attention& a) {
  return padded.select(0, 0).narrow(2, 0, a.head_size).unflatten(1, {own.size(1), -1});
}

/// One sequence as [1, tokens, query heads, padded head size]. Always a new tensor, since the kernel checks the strides
/// even of dimensions of length one, which `contiguous` leaves as they are.
at::Tensor efficient_operand(const Tensor& tensor, Range rows, const Attention& a) {
  const at::Tensor own = heads_of(tensor.row_range(rows), a);
  at::Tensor padded = at::zeros({1, rows.size(), a.heads(), round_up(a.head_size, head_alignment)}, own.options());
  grouped(padded, own, a).copy_(own.unsqueeze(2));
  return padded;
}

/// Undoes `efficient_operand`, summing over the query heads that share a head of `tensor`.
void store_efficient(const Tensor& tensor, Range rows, const at::Tensor& result, const Attention& a) {
  const at::Tensor own = heads_of(tensor.row_range(rows), a);
  own.copy_(grouped(result, own, a).sum(2));
}

}  // namespace

void attend(const Attention& a) {
  if (flash_serves(a)) {
    const auto result = at::_flash_attention_forward(
        flash_operand(a.q, a), flash_operand(a.k, a), flash_operand(a.v, a), starts_of(a.queries), starts_of(a.keys),
        a.queries.longest, a.keys.longest, 0.0, true, false, a.scale(), keys_before(a), keys_after(a));
    heads_of(a.out, a).copy_(std::get<0>(result));
    view(a.log_sums).copy_(std::get<1>(result).reshape({a.heads(), a.q.rows}));
    return;
  }
  for (int64_t sequence = 0; sequence < a.queries.count(); ++sequence) {
    const Range queries = a.queries[sequence];
    const Range keys = a.keys[sequence];
    const auto result = at::_efficient_attention_forward(
        efficient_operand(a.q, queries, a), efficient_operand(a.k, keys, a), efficient_operand(a.v, keys, a), {}, {},
        {}, {}, {}, 0.0, causal_from_bottom_right, true, a.scale(), {}, window_of(a));
    store_efficient(a.out, queries, std::get<0>(result), a);
    view(a.log_sums.col_range(queries)).copy_(std::get<1>(result).select(0, 0).narrow(1, 0, queries.size()));
  }
}

void attend_backward(const AttentionBackward& backward) {
  const Attention& a = backward.forward;
  if (flash_serves(a)) {
    // The generator's state is read only with dropout.
    const at::Tensor no_state = at::empty({2}, view(a.q).options().dtype(at::kUInt64));
    const auto [d_q, d_k, d_v] = at::_flash_attention_backward(
        flash_operand(backward.d_out, a), flash_operand(a.q, a), flash_operand(a.k, a), flash_operand(a.v, a),
        flash_operand(a.out, a), view(a.log_sums), starts_of(a.queries), starts_of(a.keys), a.queries.longest,
        a.keys.longest, 0.0, true, no_state, no_state, a.scale(), keys_before(a), keys_after(a));
    heads_of(backward.d_q, a).copy_(d_q);
    heads_of(backward.d_k, a).copy_(d_k);
    heads_of(backward.d_v, a).copy_(d_v);
    return;
  }
  const at::Tensor no_state = at::empty({}, at::kLong);
  for (int64_t sequence = 0; sequence < a.queries.count(); ++sequence) {
    const Range rows = a.queries[sequence];
    const at::Tensor own = view(a.log_sums.col_range(rows));
    const at::Tensor log_sums =
        at::full({1, a.heads(), round_up(rows.size(), log_sum_alignment)}, INFINITY, own.options());
    log_sums.narrow(2, 0, rows.size()).copy_(own);
    const auto result = at::_efficient_attention_backward(
        efficient_operand(backward.d_out, rows, a), efficient_operand(a.q, rows, a), efficient_operand(a.k, rows, a),
        efficient_operand(a.v, rows, a), {}, efficient_operand(a.out, rows, a), {}, {}, rows.size(), rows.size(),
        log_sums, 0.0, no_state, no_state, causal_from_bottom_right, false, a.scale(), {}, window_of(a));
    store_efficient(backward.d_q, rows, std::get<0>(result), a);
    store_efficient(backward.d_k, rows, std::get<1>(result), a);
    store_efficient(backward.d_v, rows, std::get<2>(result), a);
  }
}

}  // namespace trainer::cuda
