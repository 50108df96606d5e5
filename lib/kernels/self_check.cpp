#include "kernels/self_check.h"

#include <algorithm>
#include <deque>
#include <format>
#include <numeric>

#include "kernels/reference.h"

namespace trainer {
namespace {

struct Shape {
  DType type;
  int64_t rows;
  int64_t cols;
  int64_t margin;  ///< unused columns on either side of a tensor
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
    const int64_t side = dense ? 0 : margin;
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
      convert(bytes.data(), tensor.type, all.emplace_back(tensor.size()).data(), DType::fp32, tensor.size());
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

void elementwise(Bench& b) {
  b.kernels.run(op::Combine{{},
                            b.matrix(),
                            b.matrix(),
                            b.vector(),
                            b.vector(),
                            b.matrix(),
                            {0.25F, {3, Purpose::dropout}, b.indices(999), 5}});
  b.kernels.copy(b.floats(b.rows, b.cols), b.matrix());
  const int size = static_cast<int>(b.cols / 2);
  b.kernels.run(
      op::Rotate{{}, b.random(b.type, b.rows, 2 * size), b.floats(9, size / 4 * 2), b.indices(9), 2, size, -1});
}

void activations(Bench& b) {
  for (const op::Curve curve : {op::Curve::gelu_tanh, op::Curve::gelu_erf, op::Curve::silu}) {
    const auto if_gated = [&](const Tensor& tensor) { return curve == op::Curve::silu ? tensor : Tensor{}; };
    const op::Activation in{curve, b.matrix(), b.vector(), if_gated(b.matrix()), if_gated(b.vector())};
    b.kernels.run(op::Activate{{}, in, b.matrix()});
    b.kernels.run(op::ActivateBackward{{}, in, b.matrix(), b.matrix(), if_gated(b.matrix())});
  }
}

void embeddings(Bench& b) {
  b.kernels.run(op::Gather{{}, b.matrix(), b.matrix(), b.indices(2 * b.rows), 2, true});
  const auto words = [&](const std::vector<int32_t>& values) { return b.upload(values, DType::int32); };
  const op::Grouping groups{words({4, 2, 4, 9, 0}), words({4, 1, 0, 2, 3}), words({0, 1, 2, 4, 5})};
  b.kernels.run(op::Scatter{{}, b.floats(4, b.cols), b.random(b.type, 5, b.cols), groups, 1});
}

void norms(Bench& b) {
  for (const int heads : {1, 2}) {
    const auto wide = [&] { return b.random(b.type, b.rows, heads * b.cols); };
    const auto if_whole = [&](const Tensor& tensor) { return heads == 1 ? tensor : Tensor{}; };
    const op::NormInput in{wide(), b.floats(b.rows * heads, 2), heads, b.cols, heads == 1};
    b.kernels.run(
        op::Normalize{{}, in, b.vector(), if_whole(b.vector()), wide(), 1e-5F, if_whole(wide()), wide(), b.vector()});
    b.kernels.run(op::NormalizeBackward{{}, in, b.vector(), wide(), if_whole(wide()), wide()});
    b.kernels.run(op::SumColumns{{}, wide(), in, b.floats(1, b.cols), heads == 1});
  }
  b.kernels.run(op::SumColumns{{}, b.matrix(), {}, b.floats(1, b.cols)});
  for (const bool first_half : {true, false}) {
    const op::NormInput in{b.matrix(), first_half ? b.floats(b.rows, 2) : Tensor{}, 1, b.cols};
    const Tensor weight = first_half ? Tensor{} : b.vector();
    b.kernels.run(op::Normalize{{}, in, weight, {}, b.matrix(), 1e-5F});
    b.kernels.run(op::NormalizeBackward{{}, in, weight, b.matrix(), b.matrix(), b.matrix()});
  }
}

void cross_entropy(Bench& b) {
  const op::Logits logits{b.matrix(), b.vector(), b.indices(2 * b.cols), b.cols / 2};
  const Tensor summaries = b.random(DType::fp32, 2, 2 * b.rows, 0, true);
  const Tensor joined = b.floats(b.rows, 2);
  b.kernels.run(op::SummarizeLogits{{}, logits, summaries.reshaped(b.rows, 2)});
  b.kernels.run(op::JoinSummaries{{}, summaries, joined});
  b.kernels.run(op::CrossEntropyBackward{{}, logits, joined, 0.5F, &b.floats(1, 1, 1).at<float>(0, 0)});
}

void optimizers(Bench& b) {
  auto* state = reinterpret_cast<op::StepState*>(b.upload(std::vector<op::StepState>(1), DType::uint8).data);
  const int64_t count = b.rows * b.cols;
  const Tensor gradient = b.floats(1, count);
  const Tensor rest = b.type == DType::bf16 ? b.upload(std::vector<int16_t>(count), DType::int16) : b.floats(1, count);
  const op::Master master{b.random(b.type, 1, count), b.type == DType::fp32 ? Tensor{} : rest};
  b.kernels.run(op::CopyMaster{{}, master, b.floats(1, count), op::CopyMaster::Direction::write});
  b.kernels.run(op::Sum{{}, gradient, true, &state->gradient_squares});
  b.kernels.run(op::Decide{{}, state, 3, 0.9, 0.99, true});
  b.kernels.run(op::Update{
      {}, master, gradient, b.floats(1, count), b.floats(1, count, 1), state, 0.1F, 0.1F, 0, 0.1F, 0.01F, 1e-8F});
  b.kernels.run(op::Update{{}, master, gradient, b.floats(1, count), {}, state, 0.1F, 0.1F, 0.9F});
  b.kernels.run(op::CopyMaster{{}, master, b.floats(1, count), op::CopyMaster::Direction::read});
}

void stochastic_rounding(Bench& b) {
  // This step is exact in fp32, so every back end rounds it alike.
  const auto* state = b.upload(std::vector<op::StepState>{{.gradient_factor = 1}}, DType::uint8).data;
  const Tensor weight = b.random(DType::bf16, 1, b.cols, 1);
  b.kernels.run(op::Update{.master = {weight},
                           .gradient = b.floats(1, b.cols, 1),
                           .state = reinterpret_cast<const op::StepState*>(state),
                           .lr = 0x1p-4F,
                           .stochastic = true,
                           .rounding_key = 0x123456789,
                           .first_element = 7});
}

void nf4(Bench& b) {
  constexpr int64_t edge = 2 * op::nf4_block;
  const Tensor codes = b.upload(b.draw(edge * edge / 8, INT32_MAX), DType::uint8).reshaped(edge, edge / 2);
  b.kernels.run(op::WidenNf4{{}, codes, b.floats(edge, 2), b.random(b.type, edge, edge)});
  b.kernels.run(op::WidenNf4{{}, codes, b.floats(2, edge), b.random(b.type, edge, edge)});
}

void clipping(Bench& b) {
  const auto rows = static_cast<int32_t>(b.rows);
  const Tensor starts = b.upload(std::vector<int32_t>{0, 1, 1, rows / 2, rows}, DType::int32);
  const Tensor ids = b.indices(5);
  const Tensor by_row = b.floats(1, b.rows, 1);
  const auto tile = [&] { return b.floats(b.rows - 1, b.rows - 1, 0); };
  b.kernels.run(op::SumPairs{{}, tile(), tile(), {}, {}, starts, 1, 1, by_row});
  b.kernels.run(op::SumPairs{{}, {}, tile(), ids, {1, 4}, starts, 1, 1, by_row});
  b.kernels.run(op::SumCrossTerms{{}, b.random(b.type, b.rows, b.cols, 0), b.floats(b.rows, b.cols, 0), by_row});
  b.kernels.run(op::PickColumns{{}, b.random(b.type, 3, b.rows), b.random(b.type, 3, 3), ids, 1});
  const Tensor squares = b.upload(std::vector<double>{NAN, 0, 0, 0}, DType::fp64);
  const Tensor factors = b.floats(1, 4);
  b.kernels.run(op::SumRecords{{}, squares, by_row, starts});
  b.kernels.run(op::ChooseFactors{{}, factors, squares, starts, 1, 50});
  b.kernels.run(op::ScaleRecords{{}, b.matrix(), b.matrix(), factors, starts});
  b.kernels.run(op::ScaleRecords{{}, b.matrix(), {}, factors, starts});
  b.kernels.run(op::AddClipped{{}, b.floats(1, b.cols), b.floats(4, b.cols), factors, true});
}

void noise(Bench& b) {
  b.kernels.run(
      op::AddNoise{{}, b.floats(b.rows, op::AddNoise::tile_size), 3, 2, {{1, 2, 3, 4, 5, 6, 7, 8}, {9, 10, 11}}});
}

void products(Bench& b) {
  constexpr int64_t width = 24;
  b.kernels.multiply({b.random(b.type, b.rows, width), {b.matrix()}, transposed(b.random(b.type, width, b.cols))});
  b.kernels.multiply({b.matrix(), {b.random(b.type, b.rows, width)}, {b.random(b.type, width, b.cols)}, true, 0.5F});
  b.kernels.multiply({b.floats(b.cols, width), transposed(b.matrix()), {b.random(b.type, b.rows, width)}, true});
}

void attention(Bench& b) {
  constexpr int32_t tokens = 300;
  const int64_t size = b.margin % 8 != 0 ? 10 : b.rows < 8 ? 256 : 32;
  const auto heads = [&](int64_t rows, int64_t count) { return b.random(b.type, rows, count * size); };
  const auto log_sums = [&](int64_t rows) { return b.random(DType::fp32, 2, rows, 0, true); };
  const Boundaries sequences = b.boundaries({0, 1, 34, tokens}, tokens - 34);
  for (const int64_t kv_heads : {1, 2}) {
    const Attention a{heads(tokens, 2),
                      heads(tokens, kv_heads),
                      heads(tokens, kv_heads),
                      heads(tokens, 2),
                      log_sums(tokens),
                      sequences,
                      sequences,
                      size,
                      kv_heads == 1 ? 40 : 0};
    b.kernels.attend(a);
    b.kernels.attend_backward(
        {a, heads(tokens, 2), heads(tokens, 2), heads(tokens, kv_heads), heads(tokens, kv_heads)});
    b.kernels.attend({heads(3, 2), a.k, a.v, heads(3, 2), log_sums(3), b.boundaries({0, 3}, 3),
                      b.boundaries({0, tokens}, tokens), size, a.window});
  }
}

double largest_error(const std::vector<std::vector<float>>& found, const std::vector<std::vector<float>>& expected) {
  double worst = 0;
  for (size_t tensor = 0; tensor < expected.size(); ++tensor) {
    const double scale = std::abs(std::ranges::max(expected[tensor], {}, [](float value) { return std::abs(value); }));
    for (size_t i = 0; i < expected[tensor].size(); ++i) {
      const double error = std::abs(found[tensor][i] - expected[tensor][i]) / std::max(scale, 1e-3);
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
  }
  return worst;
}

}  // namespace

std::vector<KernelCheck> check_kernels(Device& device, Backend backend, KernelSet set) {
  using Case = std::pair<const char*, void (*)(Bench&)>;
  std::vector<Case> cases{{"dropout and rotary", elementwise},
                          {"activations", activations},
                          {"embeddings", embeddings},
                          {"norms", norms},
                          {"cross-entropy", cross_entropy},
                          {"optimizers", optimizers},
                          {"stochastic rounding", stochastic_rounding},
                          {"NF4", nf4},
                          {"clipping", clipping},
                          {"noise", noise}};
  if (set == KernelSet::all) cases.insert(cases.end(), {{"products", products}, {"attention", attention}});

  const auto host = open_cpu(1);
  std::vector<KernelCheck> checks;
  for (const auto& [name, run] : cases) {
    for (const DType type : {DType::fp32, DType::bf16, DType::fp16}) {
      if (type == DType::bf16 && !device.has_bf16()) continue;
      KernelCheck check{std::format("{} in {}", name, name_of(type)), 0,
                        type == DType::fp32   ? 2e-5
                        : type == DType::bf16 ? 2e-2
                                              : 3e-3};
      for (const Shape shape : {Shape{type, 70, 64, 8}, Shape{type, 9, 45, 3}, Shape{type, 4, 8200, 8}}) {
        Bench tried(device, backend, shape);
        Bench reference(*host, reference_backend(), shape);
        run(tried);
        run(reference);
        check.error = std::max(check.error, largest_error(tried.results(), reference.results()));
      }
      checks.push_back(check);
    }
  }
  return checks;
}

}  // namespace trainer
