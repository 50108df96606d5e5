#include "kernels/traffic.h"

namespace trainer {
namespace {

/// A tensor that is read and written is named twice.
int64_t total(std::initializer_list<Tensor> tensors) {
  int64_t sum = 0;
  for (const Tensor& tensor : tensors) sum += tensor ? tensor.bytes() : 0;
  return sum;
}

int64_t elements(op::Extent extent) { return extent.rows * extent.cols; }

int64_t bytes(const op::Combine& k) { return total({k.out, k.x, k.residual}); }
int64_t bytes(const op::Activate& k) { return total({k.in.x, k.in.up, k.out}); }
int64_t bytes(const op::ActivateBackward& k) {
  return total({k.in.x, k.in.up, k.d_out, k.d_x, k.d_up, k.sums.of[0], k.sums.of[1]});
}
/// Memory moves in runs of 64 bytes, which the rotated part of a small head does not fill.
int64_t bytes(const op::Rotate& k) { return 2 * k.extent().rows * round_up(k.table.cols * size_of(k.x.type), 64); }
int64_t bytes(const op::Gather& k) { return k.out.bytes() * (k.accumulate ? 3 : 2); }
int64_t bytes(const op::Scatter& k) { return k.x.bytes() + 2 * elements(k.extent()) * size_of(k.table.type); }
int64_t bytes(const op::Normalize& k) {
  return total({k.in.x, k.out, k.sum, k.sum && k.residual.data != k.in.x.data ? k.residual : Tensor{}});
}
int64_t bytes(const op::NormalizeBackward& k) {
  return total({k.in.x, k.d_out, k.d_residual, k.d_x, k.sums.of[0], k.sums.of[1]});
}
int64_t bytes(const op::SumColumns& k) { return total({k.d_out, k.norm.x, k.out, k.accumulate ? k.out : Tensor{}}); }
int64_t bytes(const op::SummarizeLogits& k) { return total({k.logits.values}); }
int64_t bytes(const op::CrossEntropyBackward& k) { return total({k.logits.values, k.out}); }
int64_t bytes(const op::DotRows& k) { return total({k.a, k.b.data != k.a.data ? k.b : Tensor{}}); }
int64_t bytes(const op::CappedSoftmax& k) { return total({k.scores, k.scores, k.probabilities}); }
int64_t bytes(const op::SoftmaxBackward& k) { return total({k.scores, k.gradients, k.probabilities, k.d_scores}); }
int64_t bytes(const op::Sum& k) { return total({k.x}); }
int64_t bytes(const op::CopyMaster& k) { return total({k.master.weight, k.master.rest, k.values}); }
int64_t bytes(const op::Update& k) {
  return total({k.gradient}) + 2 * total({k.master.weight, k.master.rest, k.first_moment, k.second_moment});
}
int64_t bytes(const op::WidenNf4& k) { return total({k.of.codes, k.of.scales, k.of.values}); }
int64_t bytes(const op::MultiplyRecords& k) { return total({k.left, k.right, k.out, k.accumulate ? k.out : Tensor{}}); }
int64_t bytes(const op::PickColumns& k) { return k.out.bytes() + 32 * k.out.size(); }  // a sector for each
int64_t bytes(const op::Amax& k) { return total({k.x, k.copy}); }
int64_t bytes(const op::CastFp8& k) { return total({k.x, k.straight, k.transposed}); }
int64_t bytes(const op::AddClipped& k) { return total({k.records, k.out, k.accumulate ? k.out : Tensor{}}); }
int64_t bytes(const op::AddNoise& k) { return 2 * total({k.tiles}); }
int64_t bytes(const op::ScaleRecords& k) { return k.x ? total({k.x, k.out}) : 0; }

int64_t usual(double share, int64_t bytes) { return static_cast<int64_t>(share * static_cast<double>(bytes)); }
int64_t bytes(const op::Dispatch& k) { return usual(k.used.usual_share, 2 * k.out.bytes()); }
int64_t bytes(const op::Collect& k) { return usual(k.usual_share, k.sorted.bytes()) + k.out.bytes(); }
int64_t bytes(const op::ActivateExperts& k) { return usual(k.in.used.usual_share, 3 * k.out.bytes()); }
int64_t bytes(const op::ActivateExpertsBackward& k) { return usual(k.in.used.usual_share, 5 * k.d_out.bytes()); }
int64_t bytes(const op::CountChoices& k) { return total({k.choices.table, k.out}); }

/// Any other kernel counts as reading and writing one fp32 number for each element.
int64_t bytes(const auto& k) { return 8 * elements(k.extent()); }

}  // namespace

int64_t traffic_of(const Op& op) {
  return std::visit([](const auto& kernel) { return bytes(kernel); }, op);
}

}  // namespace trainer
