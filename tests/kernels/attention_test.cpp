// The calls of cuDNN, with a stand-in that finds its operands as cuDNN's documentation says it does.

#include <catch2/catch_test_macros.hpp>
#include <cstring>
#include <set>

#include "kernels/attention_calls.h"
#include "kernels/cpu/backend.h"
#include "self_test/attention_checks.h"
#include "self_test/kernel_checks.h"
#include "support/devices.h"

namespace trainer {
namespace {

using cudnn::Call;
using cudnn::GraphShape;
using cudnn::Input;
using enum AttentionBackend::State;

void execute(const Call& call) {
  const GraphShape& shape = call.shape;
  const bool packed = shape.input == Input::packed;
  std::memset(call.workspace.data, 0xFF, call.workspace.bytes());
  const std::span log_sums(&call.log_sums.at<float>(0, 0), call.log_sums.size());
  if (!shape.is_backward()) std::ranges::fill(log_sums, NAN);
  if (shape.is_backward() && !std::ranges::all_of(log_sums, [](float x) { return std::isfinite(x); })) return;
  for (int64_t i = 0; i < shape.count; ++i) {
    std::array<int32_t, 2> starts{0, packed ? call.ragged.lengths[i] : static_cast<int32_t>(shape.length)};
    if (starts[1] > shape.length) return;
    std::array<Tensor, cudnn::all_operands> t;
    for (int operand = 0; operand < shape.operands; ++operand) {
      const int64_t stride = shape.strides[operand];
      const int64_t first = packed ? call.ragged.offsets_of(operand)[i] : i * shape.length * stride;
      if (packed && call.ragged.offsets_of(operand)[i + 1] != first + starts[1] * stride) return;
      t[operand] = {call.data[operand] + first * size_of(shape.type), shape.type, starts[1],
                    shape.heads_of(operand) * shape.head_size, stride};
    }
    if (starts[1] == 0) continue;
    const Boundaries one{Tensor::dense(starts.data(), DType::int32, 1, 2), starts.data(), starts[1]};
    const Tensor own_log_sums = call.log_sums.row_range(Range{0, shape.heads}.shifted(i * shape.heads));
    const Attention a{t[0], t[1], t[2], t[3], own_log_sums, one, one, shape.head_size, shape.window, {}, shape.scale};
    shape.is_backward() ? cpu::attend_backward({a, t[4], t[5], t[6], t[7]}) : cpu::attend(a);
  }
}

void launch(const cudnn::IndexKernel& kernel) {
  std::visit(
      [](const auto& each) {
        for (int64_t i = each.size() - 1; i >= 0; --i) each.apply(i);
      },
      kernel);
}

Support any_shape(const Call& /*call*/) { return {}; }
Support only_forward(const Call& call) { return {call.shape.is_backward() ? "no backward pass" : ""}; }

void overruns(const Call& call) {
  execute(call);
  const int64_t rows = call.sequences.start(call.sequences.count) - call.sequences.start(0);
  std::memset(call.data[3] + rows * call.shape.strides[3] * size_of(call.shape.type), 0, 2);
}

void ignores_the_window(const Call& call) {
  Call changed = call;
  changed.shape.window = 0;
  execute(changed);
}

const cudnn::Library sound{any_shape, execute, launch};
const cudnn::Library forward_only{only_forward, execute, launch};
const cudnn::Library overrunning{any_shape, overruns, launch};
const cudnn::Library windowless{any_shape, ignores_the_window, launch};

/// The CPU's back end, with both kinds of call in front.
template <const cudnn::Library& library>
Backend with_library() {
  Backend backend = backend_of(DeviceKind::cpu);
  backend.attention = {cudnn::backend<Input::whole, library>(), cudnn::backend<Input::packed, library>(),
                       backend.attention.front()};
  for (int i = 0; i < 2; ++i) backend.attention[i].state = on;
  return backend;
}

/// Operands with no memory, or each in a vector of its own, where AddressSanitizer sees beyond its ends.
struct Problem {
  Problem(const std::vector<int64_t>& lengths, const AttentionShape& shape, bool has_memory) : has_memory(has_memory) {
    for (const int64_t length : lengths) starts.push_back(static_cast<int32_t>(starts.back() + length));
    const Boundaries all{Tensor::dense(starts.data(), DType::int32, 1, std::ssize(starts)), starts.data(),
                         std::ranges::max(lengths)};
    const auto operand = [&](int64_t heads) {
      const int64_t cols = heads * shape.head_size;
      return matrix(shape.type, starts.back(), cols + 8 * std::ssize(memory)).col_range({0, cols});
    };
    work = {{operand(shape.heads), operand(shape.kv_heads), operand(shape.kv_heads), operand(shape.heads),
             matrix(DType::fp32, shape.heads, starts.back()), all, all, shape.head_size, shape.window},
            operand(shape.heads),
            operand(shape.heads),
            operand(shape.kv_heads),
            operand(shape.kv_heads)};
    const int64_t bytes = cudnn::workspace_bytes(work);
    workspace.resize(has_memory ? bytes : 0);
    work.forward.workspace = Tensor::dense(has_memory ? workspace.data() : dry_address(0), DType::uint8, 1, bytes);
  }

  Tensor matrix(DType type, int64_t rows, int64_t cols) {
    if (!has_memory) return Tensor::dense(dry_address(0), type, rows, cols);
    const Random random(memory.size(), Purpose::initialization);
    std::vector<float> values(rows * cols);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(random.uniform(i)) - 0.5F;
    std::byte* data = memory.emplace_back(values.size() * size_of(type)).data();
    convert(values.data(), DType::fp32, data, type, std::ssize(values));
    return Tensor::dense(data, type, rows, cols);
  }

  bool has_memory;
  std::vector<int32_t> starts{0};
  std::vector<std::vector<std::byte>> memory;
  std::vector<std::byte> workspace;
  AttentionBackward work;
};

struct Draws {
  int64_t below(int64_t bound) { return static_cast<int64_t>(random.bits(drawn++) % bound); }

  /// Mostly short ones, of at most `tokens` in all.
  std::vector<int64_t> documents(int64_t tokens, int64_t longest) {
    std::vector<int64_t> lengths;
    for (int64_t left = tokens - below(tokens / 4); left > 0; left -= lengths.back())
      lengths.push_back(std::min(left, 1 + below(1 + below(1 + below(longest)))));
    if (below(3) == 0) lengths = {longest, 1, std::min(longest, tokens - longest - 1)};
    return lengths;
  }

  Random random{3, Purpose::shuffle};
  uint64_t drawn = 0;
};

constexpr AttentionShape llama{DType::bf16, 4, 2048, 32, 8, 128};

}  // namespace

TEST_CASE("calls of cuDNN give the plain kernel's bits, and write nothing else") {
  Draws draws;
  const auto device = open_cpu(1);
  size_t most_calls = 0;
  for (int trial = 0; trial < 10; ++trial) {
    const AttentionShape shape{.type = trial % 3 == 0 ? DType::fp16 : DType::bf16,
                               .heads = 2,
                               .kv_heads = 1 + trial % 2,
                               .head_size = 8,
                               .window = draws.below(2) * draws.below(200)};
    const bool whole = trial < 3;
    const std::vector lengths = whole ? std::vector<int64_t>(trial + 1, 128) : draws.documents(700, 300);
    CAPTURE(trial, lengths, shape.window);
    const auto results = [&](const Backend& backend) {
      Problem problem(lengths, shape, true);
      const Kernels kernels(device->compute(), backend);
      kernels.attend(problem.work.forward);
      kernels.attend_backward(problem.work);
      device->compute().synchronize();
      // The stand-in leaves its mark in the workspace.
      const bool was_called = std::ranges::count(problem.workspace, std::byte{0xFF}) > 1 << 20;
      CHECK(was_called == (backend.attention[1].state == on));
      if (!whole) most_calls = std::max(most_calls, cudnn::calls_of(problem.work, Input::packed).size());
      return problem.memory;
    };
    const auto expected = results(backend_of(DeviceKind::cpu));
    CHECK((results(with_library<sound>()) == expected));
    // The plain kernel's backward pass then reads the log-sums of cuDNN's forward pass.
    CHECK((results(with_library<forward_only>()) == expected));
  }
  CHECK(most_calls > 1);
}

TEST_CASE("packed documents need few graphs, few calls, and no more workspace than whole sequences") {
  Draws draws;
  const int64_t planned = Problem({2048, 2048, 2048, 2048}, llama, false).work.forward.workspace.bytes();
  std::set<GraphShape> graphs;
  size_t calls = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const Problem problem(draws.documents(8192, 2048), llama, false);
    REQUIRE(problem.work.forward.workspace.bytes() <= planned);
    int64_t next = 0;
    for (const Call& call : cudnn::calls_of(problem.work, Input::packed)) {
      REQUIRE(call.sequences.starts == &problem.starts[next]);
      REQUIRE(call.sequences.count <= call.shape.count);
      for (int64_t i = 0; i < call.shape.count; ++i) REQUIRE(call.sequences.length(i) <= call.shape.length);
      // What cuDNN 9.19 asks for on an H100, by its own account for calls of up to 256 sequences.
      REQUIRE(call.workspace.bytes() >= call.shape.count * call.shape.length * 32 * (8 * 128 + 4) + (1 << 20));
      next += call.sequences.count;
      graphs.insert(call.shape);
      ++calls;
    }
    REQUIRE(next == problem.work.forward.queries.count());
  }
  CHECK(graphs.size() <= 22);
  CHECK(calls <= 3 * 300);
}

TEST_CASE("whole sequences are one call, until its workspace would be too large") {
  const auto counts = [](const std::vector<int64_t>& lengths) {
    std::vector<int64_t> found;
    for (const Call& call : cudnn::calls_of(Problem(lengths, llama, false).work, Input::whole))
      found.push_back(call.shape.count);
    return found;
  };
  CHECK(counts(std::vector<int64_t>(3, 2048)) == std::vector<int64_t>{3});
  CHECK(counts(std::vector<int64_t>(11, 2048)) == std::vector<int64_t>{8, 3});
  CHECK(counts({131072, 131072}) == std::vector<int64_t>{1, 1});
}

TEST_CASE("cuDNN is not given what it cannot take") {
  const auto takes = [](const AttentionBackward& work, Input input) {
    return bool(cudnn::supports(work, input, sound));
  };
  Problem whole({256, 256}, llama, false);
  CHECK(takes(whole.work, Input::whole));
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{256, 128}, {192, 192}}) {
    const Problem uneven(lengths, llama, false);
    CHECK_FALSE(takes(uneven.work, Input::whole));
    CHECK(takes(uneven.work, Input::packed));
  }
  const auto changed = [&](auto change) {
    AttentionBackward work = whole.work;
    change(work);
    return takes(work, Input::whole) || takes(work, Input::packed);
  };
  CHECK_FALSE(changed([](AttentionBackward& work) { work.forward.q.type = DType::fp32; }));
  CHECK_FALSE(changed([](AttentionBackward& work) { work.forward.head_size = 4; }));
  CHECK_FALSE(changed([](AttentionBackward& work) { work.d_v.stride += 4; }));
  CHECK_FALSE(changed([](AttentionBackward& work) { work.forward.k.data += 8; }));
  CHECK_FALSE(changed([](AttentionBackward& work) { work.forward.k.rows += 1; }));
  CHECK_FALSE(changed([](AttentionBackward& work) { work.forward.keys.on_host = nullptr; }));
}

TEST_CASE("the self-test passes a sound library, and finds what is wrong with others") {
  const auto device = open_cpu(1);
  const auto verdict = [&](const AttentionBackend& kernel, int64_t length = 128) {
    const auto [refusal, fault] =
        try_attention(*device, backend_of(DeviceKind::cpu), kernel, {DType::bf16, 2, length, 2, 1, 8, 20});
    return refusal + "|" + fault;
  };
  CHECK(verdict(cudnn::backend<Input::whole, sound>()) == "|");
  CHECK(verdict(cudnn::backend<Input::packed, sound>(), 100) == "|");
  CHECK(verdict(cudnn::backend<Input::whole, sound>(), 100) == "it needs sequences of one length, a multiple of 128|");
  CHECK(verdict(cudnn::backend<Input::packed, forward_only>()) == "no backward pass|");
  CHECK(verdict(cudnn::backend<Input::packed, overrunning>()) == "|it writes outside its results");
  CHECK(verdict(cudnn::backend<Input::whole, windowless>()).starts_with("|row 2"));

  const auto refusal_for_records = [&](const AttentionBackend& kernel) {
    return try_attention(*device, backend_of(DeviceKind::cpu), kernel, {DType::bf16, 2, 128, 2, 1, 8, 0, true}).refusal;
  };
  CHECK(refusal_for_records(cudnn::backend<Input::whole, sound>()).empty());
  CHECK(refusal_for_records(cudnn::backend<Input::packed, sound>()).starts_with("nothing says"));
}

TEST_CASE("the device's cuDNN agrees with its plain attention", "[cudnn]") {
  const auto device = test::device();
  const Backend backend = backend_of(device->kind());
  const Backend candidates = test::wants_gpu() ? backend : with_library<sound>();
  const int64_t length = test::wants_gpu() ? 1024 : 128;
  const DType type = device->has_bf16() ? DType::bf16 : DType::fp16;
  for (const AttentionShape& shape : {AttentionShape{type, 2, length, 2, 2, 256},
                                      {type, 2, length, 4, 2, 128, 100},
                                      {DType::fp16, 1, length, 7, 1, 64}}) {
    for (const AttentionBackend& kernel : std::span(candidates.attention).first(2)) {
      const auto [refusal, fault] = try_attention(*device, backend, kernel, shape);
      CAPTURE(kernel.name, shape.head_size, fault);
      CHECK(fault.empty());
      if (!refusal.empty()) WARN("not supported here, which is no fault: " << refusal);
    }
  }
}

// For compute-sanitizer's racecheck, which cannot pass over a library's kernels.
TEST_CASE("the device's fused kernels match the references, with no library in between", "[.][own-kernels]") {
  const auto device = test::device();
  for (const KernelCheck& check : check_kernels(*device, backend_of(device->kind()), KernelSet::fused)) {
    CAPTURE(check.name, check.error);
    CHECK(check.passed());
  }
}

}  // namespace trainer
