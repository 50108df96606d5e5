#include "kernels/trials.h"

#include <cmath>

#include "base/error.h"
#include "device/replayer.h"

namespace trainer {
namespace {

struct Result {
  const char* name;
  std::vector<float> values;
  int64_t cols;
};

/// Attention's operands as a block lays them out, side by side in wider matrices.
class Trial {
 public:
  Trial(Device& device, const AttentionShape& shape) : device_(device) {
    const int64_t tokens = shape.sequences * shape.length;
    const int64_t wide = shape.heads * shape.head_size;
    const int64_t narrow = shape.kv_heads * shape.head_size;
    for (int64_t i = 0; i <= shape.sequences; ++i) starts_.push_back(static_cast<int32_t>(i * shape.length));
    const Boundaries sequences{allocate(DType::int32, 1, shape.sequences + 1), starts_.data(), shape.length};
    upload(sequences.on_device, starts_.data());
    inputs_ = allocate(shape.type, tokens, 2 * wide + 2 * narrow);
    outputs_ = allocate(shape.type, tokens, inputs_.cols);
    product_ = allocate(DType::fp32, shape.head_size, shape.head_size);
    const Range q{0, wide};
    const Range k{q.end, q.end + narrow};
    const Range v = k.shifted(narrow);
    const Range out = q.shifted(v.end);
    work_ = {{inputs_.col_range(q), inputs_.col_range(k), inputs_.col_range(v), outputs_.col_range(out),
              allocate(DType::fp32, shape.heads, tokens), sequences, sequences, shape.head_size},
             inputs_.col_range(out),
             outputs_.col_range(q),
             outputs_.col_range(k),
             outputs_.col_range(v)};
  }
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() { device_.drain(); }

  /// The inputs repeat with a prime period, so no two rows are alike. The outputs become NaN.
  void reset(uint64_t seed) {
    const Random random(seed, Purpose::initialization);
    std::vector<float> values(std::min<int64_t>(inputs_.size(), 65521));
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(4 * random.uniform(i) - 2);
    std::vector<std::byte> narrowed(values.size() * size_of(inputs_.type));
    convert(values.data(), DType::fp32, narrowed.data(), inputs_.type, std::ssize(values));
    upload(inputs_.flat().col_range({0, std::ssize(values)}), narrowed.data());
    for (int64_t done = std::ssize(narrowed); done < inputs_.bytes(); done *= 2)
      device_.compute().copy(inputs_.data + done, inputs_.data, std::min(done, inputs_.bytes() - done));
    for (const Tensor& tensor : {outputs_, product_, work_.forward.log_sums})
      device_.compute().fill(tensor.data, 0xFF, tensor.bytes());
  }

  void attend(const Kernels& kernels) const {
    kernels.attend(work_.forward);
    kernels.attend_backward(work_);
  }

  void run(const Kernels& kernels) const {
    attend(kernels);
    const Range head{0, product_.cols};
    kernels.multiply({product_, transposed(work_.d_out.col_range(head)), {work_.d_out.col_range(head)}});
    kernels.add(product_, product_);
  }

  std::vector<Result> results() {
    std::vector<Result> all;
    for (const auto& [name, tensor] : {std::pair{"output", work_.forward.out},
                                       {"log-sums", work_.forward.log_sums},
                                       {"gradient of Q", work_.d_q},
                                       {"gradient of K", work_.d_k},
                                       {"gradient of V", work_.d_v},
                                       {"product", product_}}) {
      std::vector<std::byte> bytes(tensor.address(tensor.rows - 1, tensor.cols) - tensor.data);
      device_.compute().copy(bytes.data(), tensor.data, std::ssize(bytes));
      device_.compute().synchronize();
      Result& result = all.emplace_back(name, std::vector<float>(tensor.size()), tensor.cols);
      for (int64_t row = 0; row < tensor.rows; ++row) {
        convert(&bytes[tensor.address(row) - tensor.data], tensor.type, &result.values[row * tensor.cols], DType::fp32,
                tensor.cols);
      }
    }
    return all;
  }

 private:
  Tensor allocate(DType type, int64_t rows, int64_t cols) {
    memory_.push_back(device_.allocate(rows * cols * size_of(type), Tier::device));
    return Tensor::dense(memory_.back().get(), type, rows, cols);
  }
  void upload(const Tensor& to, const void* from) {
    device_.compute().copy(to.data, from, to.bytes());
    device_.compute().synchronize();
  }

  Device& device_;
  std::vector<Buffer> memory_;
  std::vector<int32_t> starts_;
  Tensor inputs_, outputs_, product_;
  AttentionBackward work_;
};

/// Throws unless each row is as close as two sound kernels come in 16 bits. Rows near zero are held to the mean row.
void require_close(const std::vector<Result>& found, const std::vector<Result>& expected) {
  constexpr double tolerance = 0.05;
  for (size_t i = 0; i < found.size(); ++i) {
    const auto& [name, values, cols] = expected[i];
    std::vector<double> errors(values.size() / cols);
    std::vector<double> sizes(errors.size());
    double mean = 0;
    for (size_t at = 0; at < values.size(); ++at) {
      const double difference = found[i].values[at] - values[at];
      errors[at / cols] += difference * difference;
      sizes[at / cols] += values[at] * values[at];
    }
    for (const double size : sizes) mean += size / static_cast<double>(sizes.size());
    for (size_t row = 0; row < errors.size(); ++row) {
      const double error = std::sqrt(errors[row] / std::max({sizes[row], mean, 1e-6}));
      if (!(error <= tolerance)) throw Error("row {} of its {} is off by {:.0f}%", row, name, 100 * error);
    }
  }
}

AttentionShape small_part(AttentionShape shape) {
  const int64_t group = shape.heads / shape.kv_heads;
  shape.sequences = std::min<int64_t>(shape.sequences, 2);
  shape.kv_heads = std::min<int64_t>(shape.kv_heads, 2);
  shape.heads = group * shape.kv_heads;
  return shape;
}

}  // namespace

int64_t temporary_bytes(const Backend& backend, const AttentionShape& shape) {
  const auto operand = [&](int64_t heads) {
    return Tensor::dense(dry_address(0), shape.type, shape.sequences * shape.length, heads * shape.head_size);
  };
  const Boundaries sequences{.longest = shape.length};
  return backend.attention_bytes({.q = operand(shape.heads),
                                  .k = operand(shape.kv_heads),
                                  .queries = sequences,
                                  .keys = sequences,
                                  .head_size = shape.head_size});
}

std::string try_even_attention(Device& device, Backend backend, const AttentionShape& shape) {
  return fault_of([&] {
    Trial trial(device, small_part(shape));
    const auto results = [&](int64_t even_length) {
      backend.even.length = even_length;
      trial.reset(1);
      trial.run({device.compute(), backend});
      return trial.results();
    };
    require_close(results(shape.length), results(0));
  });
}

std::string try_replay(Device& device, const Backend& backend, const AttentionShape& shape) {
  return fault_of([&] {
    Replayer replayer(device.compute(), [](const std::string& reason) { throw Error("{}", reason); });
    Trial trial(device, small_part(shape));
    for (const uint64_t seed : {1, 2, 3}) {
      trial.reset(seed);
      replayer.perform([] { return "trial"; }, [&] { trial.run({replayer, backend}); });
    }
    if (replayer.counts().replayed == 0) throw Error("this build does not recognise work that comes again");
    const std::vector<Result> replayed = trial.results();
    trial.reset(3);
    trial.run({device.compute(), backend});
    require_close(replayed, trial.results());
  });
}

double time_attention(Device& device, const Backend& backend, const AttentionShape& shape) {
  Trial trial(device, shape);
  trial.reset(1);
  std::vector<Event> stamps;
  for (int pass = 0; pass < 6; ++pass) {
    trial.attend({device.compute(), backend});
    stamps.push_back(device.compute().stamp());
  }
  stamps.back().synchronize();
  double least = INFINITY;
  for (size_t i = 1; i < stamps.size(); ++i)
    least = std::min(least, stamps[i].marker()->seconds_since(*stamps[i - 1].marker()));
  return least;
}

}  // namespace trainer
