#pragma once

#include <compare>
#include <vector>

#include "kernels/attention_indices.h"
#include "kernels/attention_list.h"

/// Attention as calls of cuDNN's graphs, which read and write every operand in place. Nothing here needs CUDA, so any
/// build can forecast the workspace, and tests can stand in for the library.
namespace trainer::cudnn {

/// `whole`: sequences of one length. `packed`: any, which cuDNN finds by ragged offsets.
enum class Input { whole, packed };

/// All that a graph is built for. Its operands are [count, their heads, length, head size].
struct GraphShape {
  Input input = Input::whole;
  DType type = DType::bf16;
  int operands = forward_operands;
  int64_t count = 0, length = 0;
  int64_t heads = 0, kv_heads = 0, head_size = 0;
  int64_t window = 0;
  float scale = 1;
  std::array<int64_t, all_operands> strides{};  ///< from one token to the next

  bool is_backward() const { return operands == all_operands; }
  int64_t heads_of(int operand) const;
  auto operator<=>(const GraphShape&) const = default;
};

/// Consecutive sequences as one batch. All but the operands lies in the attention's workspace.
struct Call {
  GraphShape shape;
  Sequences sequences;
  std::array<std::byte*, all_operands> data{};  ///< each operand's first row
  Tensor log_sums;                              ///< see CopyLogSums::padded
  Ragged ragged;                                ///< for packed input
  Tensor workspace;                             ///< all that is left, for the graph itself
};

/// What the calls need of a library.
struct Library {
  /// Whether it has a graph of this shape that needs no more than this workspace.
  Support (*supports)(const Call& call);
  void (*execute)(const Call& call);
  void (*launch)(const IndexKernel& kernel);
};

/// Building a graph takes up to 0.4 s, so for packed input the count and the length are powers of two. A graph's
/// workspace grows with their GEMM, so the sequences are cut into as many calls as keep that within a bound.
std::vector<Call> calls_of(const AttentionBackward& work, Input input);

/// For either input. It never shrinks with more tokens or a longer sequence.
int64_t workspace_bytes(const AttentionBackward& work);

Support supports(const AttentionBackward& work, Input input, const Library& library);
void run(const AttentionBackward& work, Input input, const Library& library);

/// The entry of an attention list. It is off until it has passed its self-test.
template <Input input, const Library& library>
AttentionBackend backend() {
  return {.name = input == Input::whole ? "cuDNN for whole sequences" : "cuDNN for packed documents",
          .forward = [](const Attention& attention) { run({attention}, input, library); },
          .backward = [](const AttentionBackward& work) { run(work, input, library); },
          .supports = [](const AttentionBackward& work) { return supports(work, input, library); },
          .workspace_bytes = workspace_bytes,
          .state = AttentionBackend::State::untested};
}

}  // namespace trainer::cudnn
