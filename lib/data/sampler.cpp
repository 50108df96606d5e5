#include "data/sampler.h"

#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"

namespace trainer {

Sampler::Sampler(int64_t size, int64_t batch_size, bool shuffle, uint64_t seed)
    : size_(size), batch_size_(std::min(batch_size, size)), shuffle_(shuffle), seed_(seed) {
  ensure(batch_size_ > 0, "a sampler has sequences and a batch size");
}

int64_t Sampler::steps_per_epoch() const { return ceil_div(size_, batch_size_); }

std::vector<int64_t> Sampler::batch(int64_t step) const {
  const Random order = Random(seed_, Purpose::shuffle).fork(step / steps_per_epoch());
  const int64_t first = step % steps_per_epoch() * batch_size_;
  std::vector<int64_t> indices;
  for (int64_t i = first; i < std::min(first + batch_size_, size_); ++i) {
    indices.push_back(shuffle_ ? static_cast<int64_t>(order.permuted(i, size_)) : i);
  }
  return indices;
}

}  // namespace trainer
