#include "kernels/cpu/onednn_gemm.h"

#include <oneapi/dnnl/dnnl.hpp>

namespace trainer::cpu {
namespace {

dnnl::memory::desc described(const GemmOperand& operand) {
  const Tensor& matrix = operand.matrix;
  const auto type = matrix.type == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
  const auto strides = operand.transposed ? dnnl::memory::dims{1, matrix.stride} : dnnl::memory::dims{matrix.stride, 1};
  return {{operand.rows(), operand.cols()}, type, strides};
}

}  // namespace

bool onednn_has_bf16() {
  constexpr auto needed = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  static const bool has_bf16 = (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
  return has_bf16;
}

void onednn_multiply(const Gemm& gemm) {
  static const dnnl::engine engine = [] {
    // oneDNN caches the code that it generates, 0.4 MiB a shape, and packed examples give new shapes in every step.
    dnnl::set_primitive_cache_capacity(96);
    return dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  thread_local dnnl::stream stream(engine);
  const dnnl::memory left(described(gemm.left), engine, gemm.left.matrix.data);
  const dnnl::memory right(described(gemm.right), engine, gemm.right.matrix.data);
  const dnnl::memory out(described({gemm.out}), engine, gemm.out.data);
  dnnl::post_ops after;
  if (gemm.scale != 1) after.append_eltwise(dnnl::algorithm::eltwise_linear, gemm.scale, 0);
  if (gemm.accumulate) after.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
  const dnnl::matmul matmul({engine, left.get_desc(), right.get_desc(), out.get_desc(), attributes});
  matmul.execute(stream, {{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_DST, out}});
  stream.wait();
}

}  // namespace trainer::cpu
