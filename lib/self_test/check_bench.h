#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "kernels/kernels.h"

/// Where the cases of check_cases.cpp get their operands.
namespace trainer::check {

struct Shape {
  DType type;
  int64_t rows;
  int64_t cols;
  int64_t margin;        ///< unused columns on either side of a tensor
  int64_t odd_one = -1;  ///< the tensor of this number has one more, and so is not aligned
};

/// Makes the same operands on any device, and reads them all back, margins included.
class Bench : public Shape {
 public:
  Bench(Device& device, Backend backend, Shape shape)
      : Shape(shape), kernels(device.compute(), backend), device_(device) {}

  template <class T>
  Tensor upload(const std::vector<T>& values, DType of) {
    const Tensor tensor =
        Tensor::dense(buffers_.emplace_back(device_.allocate(values.size() * sizeof(T), Tier::device)).get(), of, 1,
                      values.size() * sizeof(T) / size_of(of));
    kernels.stream().copy(tensor.data, values.data(), tensor.bytes());
    kernels.stream().synchronize();
    return tensor;
  }

  /// Uniform in [low, 2], and exact in every type. `dense` ones have no margin.
  Tensor random(DType of, int64_t height, int64_t width, float low = -2, bool dense = false) {
    const int64_t side = dense ? 0 : margin + (std::ssize(watched_) == odd_one ? 1 : 0);
    std::vector<float> values(height * (width + 2 * side));
    for (float& value : values)
      value = std::round((low + (2 - low) * static_cast<float>(random_.uniform(drawn_++))) * 64) / 64;
    std::vector<std::byte> bytes(values.size() * size_of(of));
    convert(values.data(), DType::fp32, bytes.data(), of, std::ssize(values));
    return watched_.emplace_back(upload(bytes, of).reshaped(height, width + 2 * side)).col_range({side, side + width});
  }
  Tensor matrix() { return random(type, rows, cols); }
  Tensor vector() { return random(type, 1, cols); }
  Tensor floats(int64_t height, int64_t width, float low = -2) { return random(DType::fp32, height, width, low); }

  /// An e4m3 matrix of NaN, with a margin of zeros.
  Tensor codes(int64_t height, int64_t width) {
    constexpr int64_t side = op::fp8_alignment;
    std::vector<uint8_t> bytes(height * (side + width));
    for (int64_t row = 1; row <= height; ++row) std::fill_n(&bytes[row * (side + width) - width], width, 0x7F);
    return watched_.emplace_back(upload(bytes, DType::e4m3).reshaped(height, side + width))
        .col_range({side, side + width});
  }
  op::Fp8Scale* scale() {
    return reinterpret_cast<op::Fp8Scale*>(watched_.emplace_back(upload(std::vector<float>(4), DType::fp32)).data);
  }

  std::vector<int32_t> draw(int64_t count, int64_t bound) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = static_cast<int32_t>(random_.bits(drawn_++) % bound);
    return values;
  }
  Tensor indices(int64_t bound) { return upload(draw(rows, bound), DType::int32); }
  Boundaries boundaries(const std::vector<int32_t>& starts, int64_t longest) {
    return {upload(starts, DType::int32), on_host_.emplace_back(starts).data(), longest};
  }

  std::vector<std::vector<float>> results() {
    std::vector<std::vector<float>> all;
    for (const Tensor& tensor : watched_) {
      std::vector<std::byte> bytes(tensor.bytes());
      kernels.stream().copy(bytes.data(), tensor.data, tensor.bytes());
      kernels.stream().synchronize();
      std::vector<float>& values = all.emplace_back(tensor.size());
      if (tensor.type == DType::e4m3) {
        std::ranges::transform(bytes, values.begin(), [](std::byte code) { return op::fp8_value(uint8_t(code)); });
      } else {
        convert(bytes.data(), tensor.type, values.data(), DType::fp32, tensor.size());
      }
    }
    return all;
  }

  Kernels kernels;

 private:
  Device& device_;
  Random random_{1, Purpose::initialization};
  uint64_t drawn_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<Tensor> watched_;
  std::deque<std::vector<int32_t>> on_host_;
};

}  // namespace trainer::check
