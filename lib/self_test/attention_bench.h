#pragma once

#include "self_test/attention_checks.h"

namespace trainer {

/// Seeded operands for the self-tests, laid out as in a block: parts of wider matrices, each with a stride of its own.
/// Every matrix is followed by rows of NaN, which a kernel must neither use nor change.
class AttentionBench {
 public:
  /// `five` is that many documents, whatever the shape, so a kernel that rounds their number up gets empty ones.
  enum class Input { whole, packed, five };

  struct Result {
    const char* name;
    std::vector<float> values;
    int64_t cols;
  };
  using Results = std::vector<Result>;

  /// It has the workspace that any kernel of `backend` needs.
  AttentionBench(Device& device, const Backend& backend, const AttentionShape& shape, Input input);
  AttentionBench(const AttentionBench&) = delete;
  AttentionBench& operator=(const AttentionBench&) = delete;
  ~AttentionBench() { device_.drain(); }

  const AttentionBackward& work() const { return work_; }

  /// Draws the inputs. The outputs and the workspace become NaN.
  void reset(uint64_t seed);
  /// Both passes.
  void attend(const Kernels& kernels) const;
  /// Both passes, a GEMM and a fused kernel.
  void run(const Kernels& kernels) const;
  /// What `run` wrote. It throws if anything else was.
  Results results();

  Tensor allocate(DType type, int64_t rows, int64_t cols);
  void upload(const Tensor& to, const void* from);
  Result read(const char* name, const Tensor& tensor);

 private:
  void draw(const Tensor& matrix, uint64_t seed);

  Device& device_;
  std::vector<Buffer> memory_;
  std::vector<int32_t> starts_;
  Tensor qkv_, d_mixed_, mixed_, d_qkv_, gemm_;
  AttentionBackward work_;
};

/// Throws unless each row is as close as two sound kernels come in 16 bits. Rows near zero are held to the mean row.
void require_close(const AttentionBench::Results& found, const AttentionBench::Results& expected);

}  // namespace trainer
