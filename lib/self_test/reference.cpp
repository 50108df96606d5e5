#include "self_test/reference.h"

#include <algorithm>

#include "kernels/cpu/backend.h"

namespace trainer {
namespace {

/// A tensor's values in fp64.
struct Exact {
  explicit Exact(const Tensor& of, const float* unit = nullptr) : tensor(of), values(of.size()) {
    for (int64_t row = 0; row < of.rows; ++row) {
      if (unit == nullptr) convert(of.address(row), of.type, &(*this)(row, 0), DType::fp64, of.cols);
      for (int64_t col = 0; unit != nullptr && col < of.cols; ++col)
        (*this)(row, col) = double{op::fp8_value(of.at<uint8_t>(row, col))} * *unit;
    }
  }
  static Exact zeros_for(const Tensor& of) {
    Exact exact(of);
    std::ranges::fill(exact.values, 0);
    return exact;
  }

  double& operator()(int64_t row, int64_t col) { return values[row * tensor.cols + col]; }
  void write_back() {
    for (int64_t row = 0; row < tensor.rows; ++row)
      convert(&(*this)(row, 0), DType::fp64, tensor.address(row), tensor.type, tensor.cols);
  }

  Tensor tensor;
  std::vector<double> values;
};

void multiply(const Gemm& gemm) {
  Exact left(gemm.left.matrix, gemm.left.unit);
  Exact right(gemm.right.matrix, gemm.right.unit);
  Exact out = gemm.accumulate ? Exact(gemm.out) : Exact::zeros_for(gemm.out);
  for (int64_t i = 0; i < gemm.out.rows; ++i) {
    for (int64_t j = 0; j < gemm.out.cols; ++j) {
      for (int64_t k = 0; k < gemm.left.cols(); ++k) {
        out(i, j) += gemm.scale * (gemm.left.transposed ? left(k, i) : left(i, k)) *
                     (gemm.right.transposed ? right(j, k) : right(k, j));
      }
    }
  }
  out.write_back();
}

void multiply_groups(const GroupedGemm& grouped, void* /*stream*/) {
  for (int64_t group = 0; group < grouped.groups(); ++group) multiply(grouped.of(group));
}

/// `visit(query, its column, key, its column, probability, log-sum, the cap's slope)` for every pair that attends.
template <class Visit>
void visit_pairs(const Attention& a, Visit visit) {
  Exact q(a.q);
  Exact k(a.k);
  for (int64_t sequence = 0; sequence < a.queries.count(); ++sequence) {
    const Range queries = a.queries[sequence];
    for (int64_t head = 0; head < a.heads(); ++head) {
      const int64_t own = head * a.head_size;
      const int64_t shared = head / (a.heads() / a.kv_heads()) * a.head_size;
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        const int64_t end = a.keys[sequence].end - (queries.end - query) + 1;
        const int64_t begin = std::max(a.keys[sequence].begin, a.window > 0 ? end - a.window : 0);
        std::vector<double> weights, slopes;
        double sum = 0;
        for (int64_t key = begin; key < end; ++key) {
          double score = 0;
          for (int64_t i = 0; i < a.head_size; ++i) score += q(query, own + i) * k(key, shared + i);
          score *= a.scale();
          slopes.push_back(a.soft_cap > 0 ? std::pow(std::cosh(score / a.soft_cap), -2) : 1);
          sum += weights.emplace_back(std::exp(a.soft_cap > 0 ? a.soft_cap * std::tanh(score / a.soft_cap) : score));
        }
        for (int64_t key = begin; key < end; ++key)
          visit(query, own, key, shared, weights[key - begin] / sum, std::log(sum), slopes[key - begin]);
      }
    }
  }
}

void attend(const Attention& a) {
  Exact v(a.v);
  Exact out = Exact::zeros_for(a.out);
  visit_pairs(a, [&](int64_t query, int64_t own, int64_t key, int64_t shared, double probability, double log_sum,
                     double /*slope*/) {
    a.log_sums.at<float>(own / a.head_size, query) = static_cast<float>(log_sum);
    for (int64_t i = 0; i < a.head_size; ++i) out(query, own + i) += probability * v(key, shared + i);
  });
  out.write_back();
}

void attend_backward(const AttentionBackward& backward) {
  const Attention& a = backward.forward;
  Exact q(a.q), k(a.k), v(a.v), out(a.out), d_out(backward.d_out);
  Exact d_q = Exact::zeros_for(backward.d_q), d_k = Exact::zeros_for(backward.d_k),
        d_v = Exact::zeros_for(backward.d_v);
  visit_pairs(a, [&](int64_t query, int64_t own, int64_t key, int64_t shared, double probability, double /*log_sum*/,
                     double slope) {
    double d_score = 0;
    for (int64_t i = 0; i < a.head_size; ++i)
      d_score += d_out(query, own + i) * (v(key, shared + i) - out(query, own + i));
    d_score *= probability * slope * a.scale();
    for (int64_t i = 0; i < a.head_size; ++i) {
      d_v(key, shared + i) += probability * d_out(query, own + i);
      d_q(query, own + i) += d_score * k(key, shared + i);
      d_k(key, shared + i) += d_score * q(query, own + i);
    }
  });
  for (Exact* gradient : {&d_q, &d_k, &d_v}) gradient->write_back();
}

}  // namespace

Backend reference_backend() {
  const AttentionBackend plain{.forward = attend, .backward = attend_backward, .state = AttentionBackend::State::on};
  return {.fused = [](const Op& op, void*) { cpu::supported_drivers().back().run(op); },
          .gemm = multiply,
          .attention = {plain},
          .grouped_gemm = multiply_groups};
}

}  // namespace trainer
