#include "checkpoint/quantiser.h"

#include "checkpoint/staging.h"

namespace trainer {

void Quantiser::reserve(int64_t elements) {
  if (elements <= capacity_) return;
  capacity_ = elements;
  on_host_ = device_.allocate(4 * elements, Tier::pinned_host);
  if (device_.kind() != DeviceKind::cpu) values_ = device_.allocate(4 * elements, Tier::device);
  codes_ = device_.allocate(elements / 2, Tier::device);
  scales_ = device_.allocate(4 * elements / op::nf4_block, Tier::device);
}

void Quantiser::load(const Slice& slice, const ParamSpec& spec, const ParamSource& source) {
  Stream& stream = kernels_.stream();
  const Nf4Layout layout(spec);
  const int64_t band = round_up(ceil_div(Staging::slab, spec.cols), op::nf4_block);
  const int64_t rows_per_scale = layout.rows / layout.scale_rows;
  reserve(std::min(band, layout.rows) * spec.cols);
  for (int64_t first = 0; first < layout.rows; first += band) {
    const int64_t rows = std::min(band, layout.rows - first);
    const op::Nf4Matrix matrix{Tensor::dense(codes_.get(), DType::uint8, rows, spec.cols / 2),
                               Tensor::dense(scales_.get(), DType::fp32, rows / rows_per_scale, layout.scale_cols),
                               Tensor::dense((values_ ? values_ : on_host_).get(), DType::fp32, rows, spec.cols)};
    // Each result, and where it begins among the parameter's bytes.
    const std::array results{
        std::pair{matrix.codes, first * spec.cols / 2},
        std::pair{matrix.scales, layout.code_bytes() + 4 * (first / rows_per_scale) * layout.scale_cols}};
    const auto wanted = [&](const auto& result) {
      return Range{0, result.first.bytes()}.shifted(result.second).overlap(slice.elements);
    };
    if (wanted(results[0]).empty() && wanted(results[1]).empty()) continue;

    source(spec, Range{0, rows * spec.cols}.shifted((spec.local.begin + first) * spec.cols),
           reinterpret_cast<float*>(on_host_.get()));
    if (values_) stream.copy(values_.get(), on_host_.get(), matrix.values.bytes());
    kernels_.run(op::FindNf4Scales{{}, matrix});
    kernels_.run(op::QuantiseNf4{{}, matrix});
    for (const auto& result : results) {
      const Range bytes = wanted(result);
      if (bytes.empty()) continue;
      const Tensor home = slice.narrowed(bytes).master.weight;
      const Tensor made = Tensor::dense(result.first.data + (bytes.begin - result.second), DType::uint8, 1, home.cols);
      slice.offload_buffer->holds(home) ? slice.offload_buffer->put(stream, home, made)
                                        : stream.copy(home.data, made.data, home.cols);
    }
    stream.synchronize();
  }
}

}  // namespace trainer
