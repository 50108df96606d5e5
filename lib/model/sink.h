#pragma once

#include <span>
#include <variant>
#include <vector>

#include "kernels/kernels.h"
#include "model/param_spec.h"

namespace trainer {

/// Where the parameters are at this moment, by their number. The store keeps it current.
struct ParamViews {
  std::vector<Tensor> weights;    ///< [local rows, cols]; a vector is [1, local rows]
  std::vector<Tensor> gradients;  ///< fp32, of the same shape
  std::vector<bool> written;      ///< whether the gradient holds anything; the first contribution overwrites it
};

/// Collects the operands of parameter gradients from a backward pass, and computes them when told to: at once, or later
/// where a pipeline has a bubble to fill. The operands live, unchanged, until then. Frozen parameters are dropped here.
class GradientSink {
 public:
  /// scale * left' * right
  struct Outer {
    Tensor left, right;
    float scale = 1;
  };
  /// The sink fills in the kernels' destinations. A GEMM is one of fp8 operands.
  using Contribution = std::variant<Outer, op::SumColumns, op::Scatter, Gemm>;

  struct Entry {
    int param;
    Contribution what;
    const Boundaries* records;  ///< among the rows of which the operands hold a run
    int64_t first_row;
  };

  explicit GradientSink(std::span<const ParamSpec> parameters) : parameters_(parameters) {}
  virtual ~GradientSink() = default;

  /// `param` may be -1, for a parameter that the family lacks.
  bool wants(int param) const { return param >= 0 && parameters_[param].trained; }
  /// Whether it tells the rows of one record from those of another, so that no kernel may sum them for it.
  virtual bool keeps_records_apart() const { return false; }
  /// Whether the parameter's operands must outlive `flush`.
  virtual bool holds(int /*param*/) const { return false; }

  /// Says which of a batch's rows the operands that follow have.
  void cover(const Boundaries& records, int64_t first_row = 0) {
    records_ = &records;
    first_row_ = first_row;
  }
  void add(int param, const Contribution& contribution);
  virtual void flush(const Kernels& kernels, ParamViews& views);

 protected:
  std::vector<Entry> pending_;

 private:
  std::span<const ParamSpec> parameters_;
  const Boundaries* records_ = nullptr;
  int64_t first_row_ = 0;
};

/// Computes the entries into their parameters' gradients.
void accumulate(std::vector<GradientSink::Entry> entries, const Kernels& kernels, ParamViews& views);

/// Extends `tensor` by `next`, if that is the next columns of the same rows.
bool append_columns(Tensor& tensor, const Tensor& next);
/// Extends `sum` by `next`, if that has the next columns of both its operand and its result.
bool append_columns(op::SumColumns& sum, const op::SumColumns& next);

}  // namespace trainer
