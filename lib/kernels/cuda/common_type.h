#pragma once

#include <initializer_list>
#include <optional>

#include "kernels/cuda/cursors.h"
#include "kernels/ops.h"

/// Which kernels may run under a TypedCursor, and with which operands. Those that are not listed here, and any launch
/// with an operand that is odd in type, width or alignment, take the general cursor.
namespace trainer::cuda {

using CommonType = std::optional<DType>;
using Tensors = std::initializer_list<Tensor>;

/// The 16-bit type of all of `narrow`, if those and the fp32 `wide` ones are made of whole, aligned packs, and the
/// `steps` by which the formula moves along a row are whole packs too. Absent tensors do not count.
inline CommonType common_type(Tensors narrow, Tensors wide = {}, std::initializer_list<int64_t> steps = {}) {
  const auto is_packed = [](const Tensor& t) {
    return !t || (reinterpret_cast<uintptr_t>(t.data) % 16 == 0 && (t.stride | t.cols) % lanes == 0 &&
                  t.size() / lanes < INT32_MAX && t.cols < INT32_MAX);
  };
  const DType type = narrow.size() > 0 ? narrow.begin()->type : DType::bf16;
  const bool fits = (type == DType::bf16 || type == DType::fp16) &&
                    std::ranges::all_of(narrow, [&](const Tensor& t) { return !t || t.type == type; }) &&
                    std::ranges::all_of(narrow, is_packed) && std::ranges::all_of(wide, is_packed) &&
                    std::ranges::all_of(steps, [](int64_t step) { return step % lanes == 0; });
  return fits ? CommonType(type) : std::nullopt;
}

inline CommonType common_type(const op::Combine& k) {
  return common_type({k.out, k.x, k.bias, k.second_bias, k.residual});
}
inline CommonType common_type(const op::Activate& k) {
  return common_type({k.out, k.in.x, k.in.bias, k.in.up, k.in.up_bias});
}
inline CommonType common_type(const op::ActivateBackward& k) {
  return common_type({k.d_out, k.d_x, k.d_up, k.in.x, k.in.bias, k.in.up, k.in.up_bias}, {k.sums.of[0], k.sums.of[1]});
}
inline CommonType common_type(const op::Rotate& k) {
  return common_type({k.x, k.bias}, {k.table}, {k.head_size, k.table.cols / 2});
}
inline CommonType common_type(const op::Normalize& k) {
  return common_type({k.in.x, k.weight, k.bias, k.out, k.sum, k.residual, k.sum_bias, k.second_sum_bias}, {},
                     {k.in.width});
}
inline CommonType common_type(const op::NormalizeBackward& k) {
  return common_type({k.in.x, k.weight, k.d_out, k.d_residual, k.d_x}, {k.sums.of[0], k.sums.of[1]}, {k.in.width});
}
inline CommonType common_type(const op::SumColumns& k) {
  return k.norm.heads == 1 ? common_type({k.d_out, k.norm.x}, {k.out}) : std::nullopt;
}
inline CommonType common_type(const op::Amax& k) { return common_type({k.x, k.copy}); }
inline CommonType common_type(const op::AddClipped& k) { return common_type({}, {k.out, k.records}); }
inline CommonType common_type(const op::MultiplyRecords& k) { return common_type({k.left, k.right}, {k.out}); }

template <class Kernel>
concept MayBeTyped = requires(const Kernel& kernel) { common_type(kernel); };

}  // namespace trainer::cuda
