#include "self_test/attention_bench.h"

#include <cmath>

#include "base/error.h"

namespace trainer {
namespace {

constexpr int64_t guard_rows = 128;
constexpr uint8_t nan_byte = 0xFF;

/// Packed documents have uneven lengths, from one token to nearly half of a sequence.
std::vector<int32_t> starts_of(const AttentionShape& shape, AttentionBench::Input input) {
  if (input == AttentionBench::Input::five) return {0, 250, 251, 381, 478, 678};
  constexpr std::array sixty_fourths{13, 3, 27, 7, 0, 9, 4};
  const int64_t tokens = shape.sequences * shape.length;
  std::vector<int32_t> starts{0};
  while (starts.back() < tokens) {
    const int64_t document = shape.length * sixty_fourths[(starts.size() - 1) % sixty_fourths.size()] / 64 + 1;
    const int64_t length = input == AttentionBench::Input::whole ? shape.length : document;
    starts.push_back(static_cast<int32_t>(std::min(starts.back() + length, tokens)));
  }
  return starts;
}

Tensor with_guard(const Tensor& matrix) { return matrix.row_range({0, matrix.rows + guard_rows}); }

}  // namespace

AttentionBench::AttentionBench(Device& device, const Backend& backend, const AttentionShape& shape, Input input)
    : device_(device), starts_(starts_of(shape, input)) {
  Boundaries sequences{allocate(DType::int32, 1, std::ssize(starts_)), starts_.data()};
  upload(sequences.on_device, starts_.data());
  for (int64_t i = 0; i < sequences.count(); ++i) sequences.longest = std::max(sequences.longest, sequences[i].size());

  const int64_t tokens = starts_.back();
  const Range q{0, shape.heads * shape.head_size};
  const Range k = Range{0, shape.kv_heads * shape.head_size}.shifted(q.end);
  const Range v = k.shifted(k.size());
  const auto matrix = [&](int64_t cols) {
    return allocate(shape.type, tokens + guard_rows, cols).row_range({0, tokens});
  };
  qkv_ = matrix(v.end + 8);
  d_qkv_ = matrix(v.end + 16);
  mixed_ = matrix(q.end + 24);
  d_mixed_ = matrix(q.end + 32);
  gemm_ = allocate(DType::fp32, shape.head_size, shape.head_size);
  work_ = {{qkv_.col_range(q), qkv_.col_range(k), qkv_.col_range(v), mixed_.col_range(q),
            allocate(DType::fp32, shape.heads, tokens), sequences, sequences, shape.head_size, shape.window},
           d_mixed_.col_range(q),
           d_qkv_.col_range(q),
           d_qkv_.col_range(k),
           d_qkv_.col_range(v)};
  work_.forward.workspace = allocate(DType::uint8, 1, Kernels(device.compute(), backend).workspace_bytes(work_));
}

Tensor AttentionBench::allocate(DType type, int64_t rows, int64_t cols) {
  memory_.push_back(device_.allocate(std::max<int64_t>(rows * cols * size_of(type), 1), Tier::device));
  return Tensor::dense(memory_.back().get(), type, rows, cols);
}

void AttentionBench::upload(const Tensor& to, const void* from) {
  device_.compute().copy(to.data, from, to.bytes());
  device_.compute().synchronize();
}

/// The values repeat with a prime period, so no two rows are alike.
void AttentionBench::draw(const Tensor& matrix, uint64_t seed) {
  const Random random(seed, Purpose::initialization);
  std::vector<float> values(std::min<int64_t>(matrix.size(), 65521));
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(4 * random.uniform(i) - 2);
  std::vector<std::byte> narrowed(values.size() * size_of(matrix.type));
  convert(values.data(), DType::fp32, narrowed.data(), matrix.type, std::ssize(values));
  upload(matrix.flat().col_range({0, std::ssize(values)}), narrowed.data());
  for (int64_t done = std::ssize(narrowed); done < matrix.bytes(); done *= 2)
    device_.compute().copy(matrix.data + done, matrix.data, std::min(done, matrix.bytes() - done));
}

void AttentionBench::reset(uint64_t seed) {
  for (const Tensor& tensor : {with_guard(qkv_), with_guard(d_mixed_), with_guard(mixed_), with_guard(d_qkv_), gemm_,
                               work_.forward.log_sums, work_.forward.workspace})
    device_.compute().fill(tensor.data, nan_byte, tensor.bytes());
  draw(qkv_, 2 * seed);
  draw(d_mixed_, 2 * seed + 1);
}

void AttentionBench::attend(const Kernels& kernels) const {
  kernels.attend(work_.forward);
  kernels.attend_backward(work_);
}

void AttentionBench::run(const Kernels& kernels) const {
  attend(kernels);
  const Range head{0, gemm_.cols};
  kernels.multiply({gemm_, transposed(work_.d_out.col_range(head)), {work_.d_out.col_range(head)}});
  kernels.add(gemm_, gemm_);
}

AttentionBench::Result AttentionBench::read(const char* name, const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.address(tensor.rows - 1, tensor.cols) - tensor.data);
  device_.compute().copy(bytes.data(), tensor.data, std::ssize(bytes));
  device_.compute().synchronize();
  Result result{name, std::vector<float>(tensor.size()), tensor.cols};
  for (int64_t row = 0; row < tensor.rows; ++row) {
    convert(&bytes[tensor.address(row) - tensor.data], tensor.type, &result.values[row * tensor.cols], DType::fp32,
            tensor.cols);
  }
  return result;
}

AttentionBench::Results AttentionBench::results() {
  const int64_t gradients = work_.d_q.cols + 2 * work_.d_k.cols;
  for (const auto& [matrix, written] : {std::pair{mixed_, work_.forward.out.cols}, {d_qkv_, gradients}}) {
    for (const Tensor& margin :
         {matrix.col_range({written, matrix.cols}), matrix.row_range(Range{0, guard_rows}.shifted(matrix.rows))}) {
      if (!std::ranges::all_of(read("", margin).values, [](float value) { return std::isnan(value); }))
        throw Error("it writes outside its results");
    }
  }
  return {read("output", work_.forward.out), read("log-sums", work_.forward.log_sums), read("gradient of Q", work_.d_q),
          read("gradient of K", work_.d_k),  read("gradient of V", work_.d_v),         read("GEMM", gemm_)};
}

void require_close(const AttentionBench::Results& found, const AttentionBench::Results& expected) {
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

}  // namespace trainer
