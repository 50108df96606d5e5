// The one file that includes cuDNN's front end, whose headers are slow to compile.

#define CUDNN_FRONTEND_SKIP_JSON_LIB

#include <c10/cuda/CUDAStream.h>
#include <cudnn_frontend.h>

#include <map>

#include "base/error.h"
#include "device/replayer.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/cudnn_indices.h"

namespace trainer::cuda {
namespace {

namespace fe = cudnn_frontend;
using cudnn::all_operands;
using cudnn::GraphShape;
using cudnn::Input;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

// What a graph calls its tensors. The front end numbers those that it adds from 1.
constexpr int64_t first_operand_id = 1000;
constexpr int64_t first_offsets_id = first_operand_id + all_operands;
constexpr int64_t log_sums_id = first_offsets_id + all_operands;
constexpr int64_t query_lengths_id = log_sums_id + 1;
constexpr int64_t key_lengths_id = log_sums_id + 2;

void check(cudnnStatus_t status, const char* action) {
  if (status != CUDNN_STATUS_SUCCESS) throw Error("cuDNN failed to {}: {}", action, cudnnGetErrorString(status));
}

void check(fe::error_t status, const char* action) {
  if (status.is_bad()) throw Error("cuDNN failed to {}: {}", action, status.get_message());
}

/// Earlier versions have known faults: before 9.18, Hopper's ragged backward pass reads workspace that it has not set.
void check_version(Input input) {
  const size_t least = input == Input::packed ? 91800 : 91002;
  if (cudnnGetVersion() < least) throw Error("cuDNN's version is {}, and it needs {}", cudnnGetVersion(), least);
}

/// Describes one pass of attention to the front end.
class Description {
 public:
  Description(fe::graph::Graph& graph, const GraphShape& shape) : graph_(graph), shape_(shape) {
    graph.set_io_data_type(shape.type == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void forward() {
    const auto [out, log_sums] =
        graph_.sdpa(input(0), input(1), input(2), options<fe::graph::SDPA_attributes>().set_generate_stats(true));
    place(out, 3)->set_output(true);
    place_log_sums(log_sums)->set_output(true);
  }

  void backward() {
    const auto gradients =
        graph_.sdpa_backward(input(0), input(1), input(2), input(3), input(4), place_log_sums(fresh()),
                             options<fe::graph::SDPA_backward_attributes>());
    for (int operand = 5; const Node& gradient : gradients) place(gradient, operand++)->set_output(true);
  }

 private:
  Node fresh() { return graph_.tensor(fe::graph::Tensor_attributes()); }
  Node input(int operand) { return place(fresh(), operand); }

  Node indices(int64_t id, fe::DataType_t type, int64_t count) {
    Node node = fresh();
    node->set_uid(id).set_data_type(type).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1});
    return node;
  }

  Node place(const Node& node, int operand) {
    const int64_t stride = shape_.strides[operand];
    node->set_uid(first_operand_id + operand)
        .set_dim({shape_.count, shape_.heads_of(operand), shape_.length, shape_.head_size})
        .set_stride({shape_.length * stride, shape_.head_size, stride, 1});
    if (shape_.input == Input::packed)
      node->set_ragged_offset(indices(first_offsets_id + operand, fe::DataType_t::INT64, shape_.count + 1));
    return node;
  }

  /// Dense, even for packed input. Ragged log-sums would let the front end size its sums by the tokens, but it then
  /// gives those sums the gradients' strides, which here span the whole projection.
  Node place_log_sums(const Node& node) const {
    node->set_uid(log_sums_id)
        .set_data_type(fe::DataType_t::FLOAT)
        .set_dim({shape_.count, shape_.heads, shape_.length, 1})
        .set_stride({shape_.heads * shape_.length, shape_.length, 1, 1});
    return node;
  }

  template <class Options>
  Options options() {
    Options options;
    options.set_attn_scale(shape_.scale).set_causal_mask(true);
    // The bound counts the query's own key, as our window does.
    if (shape_.window > 0) options.set_diagonal_band_left_bound(static_cast<int>(shape_.window));
    if (shape_.input == Input::packed) {
      options.set_padding_mask(true)
          .set_seq_len_q(indices(query_lengths_id, fe::DataType_t::INT32, shape_.count))
          .set_seq_len_kv(indices(key_lengths_id, fe::DataType_t::INT32, shape_.count));
    }
    return options;
  }

  fe::graph::Graph& graph_;
  const GraphShape& shape_;
};

/// A thread's handle, and the graphs that it has built or been refused.
class Graphs {
 public:
  static Graphs& mine() {
    thread_local Graphs graphs;
    return graphs;
  }

  Support supports(const cudnn::Call& call) {
    const Built& built = find(call.shape);
    if (built.workspace_bytes <= call.workspace.bytes()) return {built.refusal};
    return {format_text("cuDNN asks for a workspace of {}, where {} was planned", format_bytes(built.workspace_bytes),
                        format_bytes(call.workspace.bytes()))};
  }

  void execute(const cudnn::Call& call) {
    const Built& built = find(call.shape);
    ensure(built.refusal.empty(), "cuDNN runs only what it supports");
    std::unordered_map<int64_t, void*> addresses{{log_sums_id, call.log_sums.data}};
    for (int i = 0; i < call.shape.operands; ++i) addresses[first_operand_id + i] = call.data[i];
    if (call.shape.input == Input::packed) {
      for (int i = 0; i < call.shape.operands; ++i) addresses[first_offsets_id + i] = call.ragged.offsets_of(i);
      addresses[query_lengths_id] = addresses[key_lengths_id] = call.ragged.lengths;
    }
    check(built.graph->execute(handle(), addresses, call.workspace.data), "run attention");
  }

 private:
  struct Built {
    std::unique_ptr<fe::graph::Graph> graph;
    int64_t workspace_bytes = 0;
    std::string refusal;
  };

  /// Set to LibTorch's current stream.
  cudnnHandle_t handle() {
    if (!handle_) {
      cudnnHandle_t made = nullptr;
      check(cudnnCreate(&made), "start");
      handle_.reset(made);
    }
    check(cudnnSetStream(handle_.get(), c10::cuda::getCurrentCUDAStream().stream()), "take a stream");
    return handle_.get();
  }

  Built build(const GraphShape& shape) {
    check_version(shape.input);
    auto graph = std::make_unique<fe::graph::Graph>();
    Description description(*graph, shape);
    shape.is_backward() ? description.backward() : description.forward();
    check(graph->build(handle(), {fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}), "build a graph");
    int64_t bytes = 0;
    check(graph->get_workspace_size(bytes), "size its workspace");
    return {std::move(graph), bytes};
  }

  const Built& find(const GraphShape& shape) {
    const auto [place, is_new] = built_.try_emplace(shape);
    Built& built = place->second;
    if (is_new) built.refusal = fault_of([&] { built = build(shape); });
    return built;
  }

  std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle_{nullptr, cudnnDestroy};
  std::map<GraphShape, Built> built_;
};

}  // namespace

const cudnn::Library cudnn_library{
    [](const cudnn::Call& call) { return Graphs::mine().supports(call); },
    [](const cudnn::Call& call) { Graphs::mine().execute(call); },
    [](const cudnn::IndexKernel& kernel) { launch_indices(kernel, c10::cuda::getCurrentCUDAStream().stream()); }};

}  // namespace trainer::cuda
