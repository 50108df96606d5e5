#include "kernels/self_check.h"

#include <algorithm>
#include <format>
#include <numeric>

#include "base/error.h"
#include "device/replayer.h"
#include "kernels/check_bench.h"
#include "kernels/reference.h"

namespace trainer {
namespace {

using check::Bench;
using check::Shape;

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
  b.kernels.run(op::Rotate{{},
                           b.random(b.type, b.rows, 2 * size),
                           b.floats(9, size / 4 * 2),
                           b.indices(9),
                           2,
                           size,
                           -1,
                           b.random(b.type, 1, size)});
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
  b.kernels.run(op::CrossEntropyBackward{{}, logits, joined, b.matrix(), 0.5F, &b.floats(1, 1, 1).at<float>(0, 0)});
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
  b.kernels.run(op::SumPairs{{}, tile(), tile(), {}, {}, starts, 1, 1, by_row, b.floats(1, b.rows, 0), 0.25F});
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

/// A matrix cast both ways round.
op::CastFp8 cast(Bench& b, int64_t rows, int64_t cols) {
  const op::CastFp8 cast{b.random(b.type, rows, cols), b.scale(), b.codes(rows, cols),
                         b.codes(cols, round_up(rows, op::fp8_alignment))};
  b.kernels.run(op::Measure{{}, cast.x, &cast.scale->largest});
  b.kernels.run(cast);
  return cast;
}

void fp8_casts(Bench& b) {
  cast(b, b.rows, b.cols);
  const op::Activation in{op::Curve::silu, b.matrix(), {}, b.matrix()};
  b.kernels.run(op::Activate{{}, in, b.matrix(), &b.scale()->largest});
  b.kernels.run(op::ActivateBackward{{}, in, b.matrix(), b.matrix(), b.matrix(), &b.scale()->largest});
  const op::NormInput few{b.matrix().row_range({0, 3}), b.floats(3, 2), 1, b.cols};
  b.kernels.run(op::Normalize{.in = few, .weight = b.vector(), .out = b.matrix(), .largest = &b.scale()->largest});
}

/// The three products of a projection.
void fp8_products(Bench& b) {
  constexpr int64_t width = 48;
  const op::CastFp8 x = cast(b, b.rows, b.cols);
  const op::CastFp8 weight = cast(b, width, b.cols);
  const op::CastFp8 d_y = cast(b, b.rows, width);
  const auto factor = [](const op::CastFp8& of, Tensor op::CastFp8::* way, bool transposed) {
    return Factor{of.*way, transposed, &of.scale->unit};
  };
  constexpr auto straight = &op::CastFp8::straight;
  constexpr auto turned = &op::CastFp8::transposed;
  for (const bool adds : {false, true}) {
    b.kernels.multiply(
        {b.random(b.type, b.rows, width), factor(x, straight, false), factor(weight, straight, true), adds});
    b.kernels.multiply({b.matrix(), factor(d_y, straight, false), factor(weight, turned, true), adds});
    b.kernels.multiply({b.floats(width, b.cols), factor(d_y, turned, false), factor(x, turned, true), adds, 0.125F});
  }
}

void products(Bench& b) {
  constexpr int64_t width = 24;
  const Tensor rows = b.matrix();
  b.kernels.multiply({b.floats(b.rows, b.rows), {rows}, transposed(rows), false, 0.5F});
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

using Case = std::pair<const char*, void (*)(Bench&)>;

KernelCheck check_case(Device& device, Backend backend, const Case& of, std::initializer_list<Shape> shapes) {
  const DType type = shapes.begin()->type;
  KernelCheck check{std::format("{} in {}", of.first, name_of(type)), 0,
                    type == DType::fp32   ? 2e-5
                    : type == DType::bf16 ? 2e-2
                                          : 3e-3};
  const auto host = open_cpu(1);
  for (const Shape shape : shapes) {
    Bench tried(device, backend, shape);
    Bench reference(*host, reference_backend(), shape);
    of.second(tried);
    of.second(reference);
    check.error = std::max(check.error, largest_error(tried.results(), reference.results()));
  }
  return check;
}

std::vector<KernelCheck> check_fp8(Device& device, Backend backend, KernelSet set) {
  const auto shapes = {Shape{DType::bf16, 133, 144, 8}, Shape{DType::bf16, 3, 32, 0}};
  std::vector checks{check_case(device, backend, {"fp8 casts", fp8_casts}, shapes)};
  if (set == KernelSet::all) checks.push_back(check_case(device, backend, {"fp8 products", fp8_products}, shapes));
  return checks;
}

}  // namespace

std::string fp8_fault(Device& device, Backend backend) {
  return fault_of([&] {
    for (const KernelCheck& check : check_fp8(device, backend, KernelSet::all)) {
      if (!check.passed()) throw Error("the check of {} is off by {:.2g}", check.name, check.error);
    }
  });
}

std::vector<KernelCheck> check_kernels(Device& device, Backend backend, KernelSet set) {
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

  std::vector<KernelCheck> checks;
  if (device.has_fp8()) checks = check_fp8(device, backend, set);
  for (const Case& of : cases) {
    for (const DType type : {DType::fp32, DType::bf16, DType::fp16}) {
      if (type == DType::bf16 && !device.has_bf16()) continue;
      checks.push_back(check_case(device, backend, of, {{type, 70, 64, 8}, {type, 9, 45, 3}, {type, 4, 8200, 8}}));
    }
  }
  return checks;
}

}  // namespace trainer
