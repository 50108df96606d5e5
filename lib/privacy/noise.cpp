#include "privacy/noise.h"

#include <algorithm>

#include "base/error.h"
#include "privacy/secret.h"

namespace trainer {
namespace {

constexpr int64_t tile_size = op::AddNoise::tile_size;

}  // namespace

SecretKey agree_on_secret(const Ranks& ranks) {
  SecretKey key;
  share_secret(ranks).copy(reinterpret_cast<char*>(key.data()), sizeof key);
  return key;
}

Noise::Noise(const SecretKey& key, double deviation, Device& device, const Kernels& kernels)
    : key_(key),
      deviation_(static_cast<float>(deviation)),
      kernels_(kernels),
      tile_(device.allocate(tile_size * size_of(DType::fp32), Tier::device)) {}

op::KeyStream Noise::stream(int64_t step, uint32_t tensor) const {
  op::KeyStream stream{.nonce = {tensor, static_cast<uint32_t>(step), static_cast<uint32_t>(step >> 32)}};
  std::ranges::copy(key_, std::begin(stream.key));
  return stream;
}

void Noise::add(const Slice& slice, int64_t step) const {
  ensure(slice.elements.end <= int64_t{8} << 32, "a tensor's noise fits the stream's counter");
  const op::KeyStream key_stream = stream(step, slice.param);
  for (Range left = slice.elements; !left.empty();) {
    const int64_t tile = left.begin / tile_size;
    const int64_t whole = left.begin % tile_size == 0 ? left.size() / tile_size : 0;
    const Range part = left.overlap({0, (tile + std::max<int64_t>(whole, 1)) * tile_size});
    const Tensor gradient = slice.gradient.col_range(part.shifted(-slice.elements.begin));
    if (whole > 0) {
      kernels_.run(op::AddNoise{{}, gradient.reshaped(whole, tile_size), tile, deviation_, key_stream});
    } else {
      const Tensor spare = Tensor::dense(tile_.get(), DType::fp32, 1, tile_size);
      kernels_.zero(spare);
      kernels_.run(op::AddNoise{{}, spare, tile, deviation_, key_stream});
      kernels_.add(gradient, spare.col_range(part.shifted(-tile * tile_size)));
    }
    left.begin = part.end;
  }
}

Random Noise::dropout(int64_t step) const {
  uint64_t seed = 0;
  op::chacha20(stream(step, UINT32_MAX), uint32_t{0},
               [&](int, uint32_t a, uint32_t b, uint32_t, uint32_t) { seed = uint64_t{a} << 32 | b; });
  return {seed, Purpose::dropout};
}

}  // namespace trainer
