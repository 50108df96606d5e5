#include <ATen/ops/addmm.h>

#include "kernels/aten_view.h"
#include "kernels/cpu/backend.h"

namespace trainer::cpu {

bool library_multiplies(DType type) { return type == DType::fp32; }

void library_multiply(const Product& product) {
  const auto view = [](const Factor& factor) {
    const at::Tensor matrix = aten_view(factor.matrix, at::kCPU);
    return factor.transposed ? matrix.t() : matrix;
  };
  at::Tensor out = view({product.out});
  at::addmm_out(out, out, view(product.left), view(product.right), product.accumulate ? 1 : 0, product.scale);
}

}  // namespace trainer::cpu
