#pragma once

#include "comm/mesh.h"
#include "privacy/clipping_sink.h"

namespace trainer {

/// Clips each record's whole gradient, in one round of micro-batches: it holds their sinks, and joins the parts of each
/// norm that lie on the ranks of a tensor group, a context group and a pipeline. Data-parallel ranks have records of
/// their own.
class Clipper {
 public:
  /// The result is the sum of the clipped gradients, divided by `divisor`. The arguments outlive the clipper.
  Clipper(const ClippingSink::Setup& setup, std::span<const Batch> batches, double clip_norm, int64_t divisor,
          Device& device, const Mesh& mesh);

  ClippingSink& sink(int micro_batch);
  /// After every layer of every stage has taken its norms.
  void choose_factors();
  Tensor factors(int micro_batch) const { return factors_.row_range({micro_batch, micro_batch + 1}); }

 private:
  /// Runs `collective` between two pieces of the compute stream's work.
  void meanwhile(Stream& stream, const std::function<void()>& collective);

  ClippingSink::Setup setup_;
  std::span<const Batch> batches_;
  double clip_norm_, share_;
  Device& device_;
  const Mesh& mesh_;
  std::vector<std::optional<ClippingSink>> sinks_;
  Lease lease_;
  Tensor factors_;
};

}  // namespace trainer
