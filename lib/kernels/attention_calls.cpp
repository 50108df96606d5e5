#include "kernels/attention_calls.h"

#include <bit>

#include "base/error.h"

namespace trainer::cudnn {
namespace {

/// Lengths that end within a tile of keys have given NaN gradients on Hopper, unless cuDNN is told each length.
constexpr int64_t tile = 128;
/// PyTorch keeps ragged batches of up to 128 tokens from cuDNN too.
constexpr int64_t shortest_packed = 256;
constexpr int64_t alignment = 256;

int64_t power_above(int64_t value) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value))); }
int64_t power_below(int64_t value) { return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(value))); }
int64_t packed_length(int64_t longest) { return power_above(std::max(longest, shortest_packed)); }

bool suits_heads(const Attention& a) { return size_of(a.q.type) == 2 && a.head_size % 8 == 0 && a.head_size <= 256; }

/// The bound on a call's count times its length: room for as much padding as tokens, up to a Q that fills a GPU.
int64_t most_positions(const Attention& a) {
  constexpr int64_t most_elements = int64_t{1} << 26;
  return std::max(packed_length(a.queries.longest),
                  std::min(2 * power_above(a.q.rows), power_below(most_elements / a.q.cols)));
}

std::array<Tensor, all_operands> operands_of(const AttentionBackward& work) {
  const Attention& a = work.forward;
  return {a.q, a.k, a.v, a.out, work.d_out, work.d_q, work.d_k, work.d_v};
}

GraphShape shape_of(const AttentionBackward& work, Input input, int64_t count, int64_t length) {
  const Attention& a = work.forward;
  GraphShape shape{.input = input,
                   .type = a.q.type,
                   .operands = work.d_out ? all_operands : forward_operands,
                   .count = count,
                   .length = length,
                   .heads = a.heads(),
                   .kv_heads = a.kv_heads(),
                   .head_size = a.head_size,
                   .window = a.window < length ? a.window : 0,
                   .scale = a.scale()};
  std::ranges::transform(operands_of(work), shape.strides.begin(), &Tensor::stride);
  return shape;
}

/// Where the parts of a call lie in the workspace. The log-sums come first.
struct Places {
  explicit Places(const GraphShape& shape)
      : lengths(round_up(shape.count * shape.heads * shape.length * size_of(DType::fp32), alignment)),
        offsets(lengths + round_up(shape.count * size_of(DType::int32), alignment)),
        library(offsets + shape.operands * Ragged{shape.count}.pitch() * int64_t{sizeof(int64_t)}) {}

  int64_t lengths, offsets, library;
};

Call call_of(const AttentionBackward& work, const GraphShape& shape, Range sequences) {
  const Attention& a = work.forward;
  const Places places(shape);
  ensure(places.library < a.workspace.bytes(), "attention has the workspace that it asked for");
  std::byte* const base = a.workspace.data;
  Call call{.shape = shape,
            .sequences = {&a.queries.on_device.at<int32_t>(0, sequences.begin), sequences.size()},
            .log_sums = Tensor::dense(base, DType::fp32, shape.count * shape.heads, shape.length),
            .ragged = {shape.count, shape.operands, reinterpret_cast<int32_t*>(base + places.lengths),
                       reinterpret_cast<int64_t*>(base + places.offsets)},
            .workspace = a.workspace.col_range({places.library, a.workspace.cols})};
  const std::array operands = operands_of(work);
  for (int i = 0; i < shape.operands; ++i) call.data[i] = operands[i].address(a.queries[sequences.begin].begin);
  return call;
}

Support suits(const AttentionBackward& work, Input input) {
  const Attention& a = work.forward;
  if (!suits_heads(a)) return {format_text("it has no heads of {} in {}", a.head_size, name_of(a.q.type))};
  if (a.keys.on_host == nullptr || a.keys.has_gaps || a.k.rows != a.q.rows) return {"it takes no cached keys"};
  for (const Tensor& operand : operands_of(work)) {
    if (reinterpret_cast<uintptr_t>(operand.data) % 16 != 0 || operand.stride % 8 != 0)
      return {"it needs rows that are aligned to 16 bytes"};
  }
  if (input == Input::whole && (a.queries.longest % tile != 0 || a.queries.count() * a.queries.longest != a.q.rows))
    return {format_text("it needs sequences of one length, a multiple of {}", tile)};
  return {};
}

}  // namespace

int64_t GraphShape::heads_of(int operand) const {
  const bool is_of_keys = operand == 1 || operand == 2 || operand >= 6;
  return is_of_keys ? kv_heads : heads;
}

std::vector<Call> calls_of(const AttentionBackward& work, Input input) {
  const Boundaries& all = work.forward.queries;
  const int64_t most = most_positions(work.forward);
  const auto rounded = [&](int64_t count, int64_t longest) {
    return input == Input::whole ? std::pair(count, longest) : std::pair(power_above(count), packed_length(longest));
  };
  std::vector<Call> calls;
  for (Range some; some.begin < all.count(); some.begin = some.end) {
    int64_t longest = 0;
    for (; some.end < all.count(); ++some.end) {
      const int64_t with_next = std::max(longest, all[some.end].size());
      if (const auto [count, length] = rounded(some.size() + 1, with_next); count * length > most) break;
      longest = with_next;
    }
    ensure(!some.empty(), "no sequence is longer than the longest");
    const auto [count, length] = rounded(some.size(), longest);
    calls.push_back(call_of(work, shape_of(work, input, count, length), some));
  }
  return calls;
}

// On Hopper and Blackwell, a backward pass holds Q's gradient and a number for each query in fp32; with grouped queries
// also K's and V's gradients for every query head, in 16 bits. Ampere needs 4 bytes an element more, so there only the
// calls that leave some of the room unused will fit. The allowance is for cuDNN's descriptors of each sequence.
int64_t workspace_bytes(const AttentionBackward& work) {
  if (!suits_heads(work.forward)) return 0;
  const GraphShape most = shape_of(work, Input::packed, most_positions(work.forward) / tile, tile);
  const int64_t per_query = most.is_backward() ? (most.heads == most.kv_heads ? 4 : 8) * most.head_size + 4 : 0;
  const int64_t allowance = (int64_t{2} << 20) + 4096 * most.count;
  return Places(most).library + most.count * most.length * most.heads * per_query + allowance;
}

Support supports(const AttentionBackward& work, Input input, const Library& library) {
  if (Support support = suits(work, input); !support) return support;
  for (const Call& call : calls_of(work, input)) {
    if (Support support = library.supports(call); !support) return support;
  }
  return {};
}

void run(const AttentionBackward& work, Input input, const Library& library) {
  using enum CopyLogSums::Direction;
  for (const Call& call : calls_of(work, input)) {
    const auto copy_log_sums = [&](CopyLogSums::Direction direction) {
      library.launch(CopyLogSums{call.sequences, call.log_sums, work.forward.log_sums, direction});
    };
    if (input == Input::packed) library.launch(WriteOffsets{call.sequences, call.ragged, call.shape.strides});
    if (call.shape.is_backward()) copy_log_sums(to_padded);
    library.execute(call);
    if (!call.shape.is_backward()) copy_log_sums(from_padded);
  }
}

}  // namespace trainer::cudnn
