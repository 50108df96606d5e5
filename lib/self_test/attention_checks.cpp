#include "self_test/attention_checks.h"

#include <cmath>

#include "base/error.h"
#include "device/replayer.h"
#include "self_test/attention_bench.h"

namespace trainer {
namespace {

using Input = AttentionBench::Input;

AttentionShape small_part(AttentionShape shape) {
  const int64_t group = shape.heads / shape.kv_heads;
  shape.sequences = std::min<int64_t>(shape.sequences, 2);
  shape.kv_heads = std::min<int64_t>(shape.kv_heads, 2);
  shape.heads = group * shape.kv_heads;
  return shape;
}

/// The small part, with each kind of block.
std::vector<AttentionShape> variants_of(const AttentionShape& shape) {
  std::vector variants{small_part(shape)};
  if (shape.window > 0 && shape.window < shape.length) variants.push_back(variants.front());
  variants.front().window = 0;
  return variants;
}

/// Of both passes.
Support support_of(Device& device, const AttentionBackend& kernel, const AttentionBackward& work) {
  Support support;
  device.compute().submit([&] {
    support = kernel.supports({work.forward});
    if (support) support = kernel.supports(work);
  });
  device.compute().synchronize();
  return support;
}

Replayer strict_replayer(Device& device) {
  return {device.compute(), [](const std::string& reason) { throw Error("{}", reason); }};
}

void require_replayed(const Replayer& replayer) {
  if (replayer.counts().replayed == 0) throw Error("this build does not recognise work that comes again");
}

void check_decoding(Device& device, const Backend& backend, const AttentionShape& shape) {
  Replayer replayer = strict_replayer(device);
  AttentionBench bench(device, backend, shape, Input::whole);
  bench.reset(1);
  const std::array<int32_t, 2> one_query{0, 1};
  Attention step = bench.work().forward;
  step.q = step.q.row_range({0, 1});
  step.out = step.out.row_range({0, 1});
  step.log_sums = step.log_sums.reshaped(shape.heads, 1);
  step.queries = {bench.allocate(DType::int32, 1, 2), one_query.data(), 1};
  const Tensor words = bench.allocate(DType::int32, 1, 3);
  step.keys = {words.col_range({0, 2}), nullptr, step.k.rows, true};
  bench.upload(step.queries.on_device, one_query.data());
  const auto attend = [](const Kernels& kernels, const Attention& attention) {
    kernels.attend(attention);
    kernels.add(attention.out, attention.out);
  };
  for (const int64_t count : {int64_t{1}, step.k.rows / 2 + 1, step.k.rows, step.k.rows / 7 + 1}) {
    const std::array<int32_t, 3> in_cache{0, static_cast<int32_t>(step.k.rows), static_cast<int32_t>(count)};
    bench.upload(words, in_cache.data());
    replayer.perform([] { return "self-test"; }, [&] { attend({replayer, backend}, step); });
    const AttentionBench::Result replayed = bench.read("output", step.out);
    const std::array<int32_t, 2> keys{0, static_cast<int32_t>(count)};
    bench.upload(step.keys.on_device, keys.data());
    Attention told = step;
    told.k = step.k.row_range({0, count});
    told.v = step.v.row_range({0, count});
    told.keys = {step.keys.on_device, keys.data(), count};
    attend({device.compute(), backend}, told);
    require_close({replayed}, {bench.read("output", step.out)});
  }
  require_replayed(replayer);
}

double time_input(Device& device, const Backend& backend, const AttentionShape& shape, Input input) {
  AttentionBench bench(device, backend, shape, input);
  bench.reset(1);
  std::vector<Event> stamps;
  for (int pass = 0; pass < 6; ++pass) {
    bench.attend({device.compute(), backend});
    stamps.push_back(device.compute().stamp());
  }
  stamps.back().synchronize();
  double least = INFINITY;
  for (size_t i = 1; i < stamps.size(); ++i)
    least = std::min(least, stamps[i].marker()->seconds_since(*stamps[i - 1].marker()));
  return least;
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

AttentionVerdict try_attention(Device& device, const Backend& backend, const AttentionBackend& candidate,
                               const AttentionShape& shape) {
  Backend alone = backend;
  alone.attention = {candidate};
  alone.attention.front().state = AttentionBackend::State::on;
  AttentionVerdict verdict;
  bool has_run = false;
  verdict.fault = fault_of([&] {
    for (const AttentionShape& variant : variants_of(shape)) {
      for (const Input input : {Input::whole, Input::packed, Input::five}) {
        AttentionBench bench(device, alone, variant, input);
        if (const Support support = support_of(device, candidate, bench.work()); !support) {
          if (verdict.refusal.empty()) verdict.refusal = support.refusal;
          continue;
        }
        if (shape.is_private && input != Input::whole) {
          has_run = false;
          verdict.refusal = "nothing says that it keeps a NaN in one private record from the record beside it";
          return;
        }
        const auto results = [&](const Backend& of) {
          bench.reset(1);
          bench.run({device.compute(), of});
          return bench.results();
        };
        has_run = true;
        const AttentionBench::Results expected = results(backend);
        require_close(results(alone), expected);
      }
    }
  });
  if (has_run) verdict.refusal.clear();
  return verdict;
}

std::string try_cudnn_attention(Device& device, const Backend& backend, const AttentionShape& shape) {
  for (const AttentionBackend& kernel : backend.attention) {
    if (kernel.state != AttentionBackend::State::untested) continue;
    const auto [refusal, fault] = try_attention(device, backend, kernel, shape);
    if (!fault.empty() || !refusal.empty()) return format_text("{}: {}", kernel.name, fault.empty() ? refusal : fault);
  }
  return "";
}

std::string try_replay(Device& device, const Backend& backend, const AttentionShape& shape) {
  return fault_of([&] {
    for (const Input input : {Input::whole, Input::packed}) {
      Replayer replayer = strict_replayer(device);
      AttentionBench bench(device, backend, small_part(shape), input);
      for (const uint64_t seed : {1, 2, 3}) {
        bench.reset(seed);
        replayer.perform([] { return "self-test"; }, [&] { bench.run({replayer, backend}); });
      }
      require_replayed(replayer);
      const AttentionBench::Results replayed = bench.results();
      bench.reset(3);
      bench.run({device.compute(), backend});
      require_close(replayed, bench.results());
    }
  });
}

std::string try_decoding(Device& device, const Backend& backend, const AttentionShape& shape) {
  return fault_of([&] {
    for (const AttentionShape& variant : variants_of(shape)) check_decoding(device, backend, variant);
  });
}

AttentionSeconds time_attention(Device& device, const Backend& backend, const AttentionShape& shape) {
  return {time_input(device, backend, shape, Input::whole), time_input(device, backend, shape, Input::packed)};
}

}  // namespace trainer
