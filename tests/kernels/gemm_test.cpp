// The CPU's own GEMMs and attention, on sizes that cross the edges of their blocks and pieces.

#include <catch2/catch_test_macros.hpp>
#include <deque>

#include "kernels/cpu/backend.h"
#include "self_test/reference.h"

/// The OpenMP runtime loses a few kilobytes when a team changes its size.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __lsan_default_suppressions() { return "leak:___kmp_allocate"; }

namespace trainer {
namespace {

/// Makes seeded cases.
class Draws {
 public:
  int64_t among(std::initializer_list<int64_t> choices) { return choices.begin()[next() % choices.size()]; }
  bool flip() { return next() % 2 == 0; }

  /// Of small integers, whose sums fp32 holds exactly in any order. Beside each row lie some that are not its own.
  Tensor integers(DType type, int64_t rows, int64_t cols) {
    const int64_t stride = cols + among({0, 3});
    std::vector<float> values(rows * stride);
    for (float& value : values) value = static_cast<float>(next() % 5) - 2;
    std::byte* memory = memory_.emplace_back(values.size() * size_of(type)).data();
    convert(values.data(), DType::fp32, memory, type, std::ssize(values));
    return {memory, type, rows, cols, stride};
  }
  GemmOperand operand(DType type, int64_t rows, int64_t cols) {
    return flip() ? GemmOperand{integers(type, rows, cols)} : transposed(integers(type, cols, rows));
  }

 private:
  uint64_t next() { return random_.bits(count_++); }

  Random random_{1, Purpose::initialization};
  uint64_t count_ = 0;
  std::deque<std::vector<std::byte>> memory_;
};

/// What `tensor` and the gaps between its rows hold after `work`, which is then undone.
std::vector<float> after(const Tensor& tensor, const std::function<void()>& work) {
  std::vector<float> values(tensor.rows * tensor.stride);
  const std::vector before(tensor.data, tensor.address(tensor.rows));
  work();
  convert(tensor.data, tensor.type, values.data(), DType::fp32, std::ssize(values));
  std::ranges::copy(before, tensor.data);
  return values;
}

}  // namespace

TEST_CASE("every instruction set's GEMMs are exact on small integers") {
  Draws draws;
  for (int trial = 0; trial < 300; ++trial) {
    const auto edge = [&](int which) {
      return trial % 4 == which ? draws.among({385, 769, 1057, 2200}) : draws.among({1, 2, 4, 5, 16, 17, 49, 64, 81});
    };
    const int64_t rows = edge(0), cols = edge(1), terms = edge(2);
    const DType type = draws.flip() ? DType::fp32 : draws.flip() ? DType::bf16 : DType::fp16;
    const Gemm p{draws.integers(draws.flip() ? type : DType::fp32, rows, cols), draws.operand(type, rows, terms),
                 draws.operand(type, terms, cols), draws.flip(), draws.flip() ? 1 : 0.5F};
    CAPTURE(trial, rows, cols, terms, name_of(type), p.left.transposed, p.right.transposed);
    const std::vector<float> expected = after(p.out, [&] { reference_backend().gemm(p); });
    for (const cpu::Drivers& drivers : cpu::supported_drivers()) {
      CAPTURE(drivers.name);
      REQUIRE((after(p.out, [&] { cpu::multiply_alone(drivers, p); }) == expected));
    }
    const auto device = open_cpu(static_cast<int>(draws.among({2, 3, 7})));
    const auto with_threads = [&] {
      Kernels(*device).multiply(p);
      device->drain();
    };
    REQUIRE((after(p.out, with_threads) == expected));
  }
}

TEST_CASE("attention over several blocks of keys matches the reference") {
  Draws draws;
  for (int trial = 0; trial < 12; ++trial) {
    const int64_t size = draws.among({8, 8, 260});
    const auto keys = static_cast<int32_t>(size == 8 ? draws.among({513, 1100}) : 150);
    const auto queries = static_cast<int32_t>(trial % 3 == 0 ? draws.among({1, 70}) : keys);
    const std::array<int32_t, 2> query_starts{0, queries}, key_starts{0, keys};
    const auto heads = [&](int64_t rows, int64_t count) { return draws.integers(DType::fp32, rows, count * size); };
    const Tensor two = Tensor::dense(nullptr, DType::int32, 1, 2);
    const Attention a{heads(queries, 2),
                      heads(keys, 1),
                      heads(keys, 1),
                      heads(queries, 2),
                      draws.integers(DType::fp32, 2, queries),
                      {two, query_starts.data(), queries},
                      {two, key_starts.data(), keys},
                      size,
                      draws.among({0, 0, 1, 100, 600})};
    const AttentionBackward b{a, heads(queries, 2), heads(queries, 2), heads(keys, 1), heads(keys, 1)};
    const auto device = open_cpu(static_cast<int>(draws.among({1, 3})));
    const auto results = [&](const Backend& backend) {
      const Kernels kernels(device->compute(), backend);
      kernels.attend(a);
      kernels.attend_backward(b);
      device->drain();
      std::vector<float> all;
      for (const Tensor& result : {a.out, a.log_sums, b.d_q, b.d_k, b.d_v})
        std::ranges::copy(after(result, [] {}), std::back_inserter(all));
      return all;
    };
    const std::vector<float> found = results(backend_of(DeviceKind::cpu));
    const std::vector<float> expected = results(reference_backend());
    CAPTURE(trial, size, keys, queries, a.window);
    REQUIRE(std::ranges::equal(found, expected,
                               [](float x, float y) { return std::abs(x - y) < 1e-4 * (1 + std::abs(y)); }));
  }
}

}  // namespace trainer
