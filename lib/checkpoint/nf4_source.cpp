#include "checkpoint/nf4_source.h"

#include <algorithm>
#include <cmath>

#include "kernels/ops.h"

namespace trainer {
namespace {

float nearest_level(float value) {
  int code = 0;
  for (int below = 0; below < 15; ++below)
    code += value > (op::nf4_level(below) + op::nf4_level(below + 1)) / 2 ? 1 : 0;
  return op::nf4_level(code);
}

void round_block(float* first, int64_t stride) {
  float scale = 0;
  for (int64_t i = 0; i < op::nf4_block; ++i) scale = std::max(scale, std::abs(first[i * stride]));
  const float inverse = 1 / std::max(scale, 1e-38F);
  for (int64_t i = 0; i < op::nf4_block; ++i) first[i * stride] = scale * nearest_level(first[i * stride] * inverse);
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
