#include "checkpoint/nf4_source.h"

#include <algorithm>
#include <cmath>

#include "kernels/ops.h"

namespace trainer {
namespace {

void round_block(float* first, int64_t stride) {
  float scale = 0;
  for (int64_t i = 0; i < op::nf4_block; ++i) scale = std::max(scale, std::abs(first[i * stride]));
  for (int64_t i = 0; i < op::nf4_block; ++i)
    first[i * stride] = scale * op::nf4_level(static_cast<int>(op::nf4_code(first[i * stride], scale)));
}

}  // namespace

ParamSource nf4_source(ParamSource source) {
  return [source = std::move(source)](const ParamSpec& spec, Range elements, float* out) {
    if (!spec.quantised) return source(spec, elements, out);
    // A block is neighbouring inputs, which lie along a row or down a column.
    const int64_t stride = spec.input_down_rows ? spec.cols : 1;
    const int64_t band = stride * op::nf4_block;
    const Range covering{elements.begin / band * band, round_up(elements.end, band)};
    std::vector<float> values(covering.size());
    source(spec, covering, values.data());
#pragma omp parallel for
    for (int64_t block = 0; block < covering.size() / op::nf4_block; ++block)
      round_block(&values[block / stride * band + block % stride], stride);
    std::copy_n(values.begin() + (elements.begin - covering.begin), elements.size(), out);
  };
}

}  // namespace trainer
