#include "model/sink.h"

namespace trainer {
namespace {

/// Extends `product` by `next` if they are neighbouring row blocks of one larger product.
bool merge(Product& product, const Product& next) {
  Tensor& left = product.left.matrix;
  if (!product.out || product.out.address(product.out.rows) != next.out.data || product.out.cols != next.out.cols ||
      left.address(0, left.cols) != next.left.matrix.data || left.stride != next.left.matrix.stride ||
      product.right.matrix.data != next.right.matrix.data || product.accumulate != next.accumulate ||
      product.scale != next.scale) {
    return false;
  }
  product.out.rows += next.out.rows;
  left.cols += next.left.matrix.cols;
  return true;
}

}  // namespace

void GradientSink::add(int param, const Contribution& contribution) {
  if (wants(param)) pending_.emplace_back(param, contribution);
}

void GradientSink::settle(const Kernels& kernels, ParamViews& views) {
  std::vector<Product> products;
  for (auto& [param, contribution] : pending_) {
    const Tensor gradient = views.gradients[param];
    const bool accumulate = views.written[param];
    if (const auto* outer = std::get_if<Outer>(&contribution)) {
      if (outer->left.rows == 0) continue;
      const Product product{gradient.reshaped(outer->left.cols, outer->right.cols),
                            transposed(outer->left),
                            {outer->right},
                            accumulate,
                            outer->scale};
      if (products.empty() || !merge(products.back(), product)) products.push_back(product);
    } else if (auto* sum = std::get_if<op::SumColumns>(&contribution)) {
      if (sum->d_out.rows == 0) continue;
      sum->out = gradient;
      sum->accumulate = accumulate;
      kernels.run(*sum);
    } else {
      auto& scatter = std::get<op::Scatter>(contribution);
      scatter.table = gradient;
      if (!accumulate) kernels.zero(gradient);
      kernels.run(scatter);
    }
    views.written[param] = true;
  }
  for (const Product& product : products) kernels.multiply(product);
  pending_.clear();
}

}  // namespace trainer
