#include "privacy/clipper.h"

#include <algorithm>

namespace trainer {

Clipper::Clipper(const ClippingSink::Setup& setup, std::span<const Batch> batches, double clip_norm, int64_t divisor,
                 Device& device, const Mesh& mesh)
    : setup_(setup),
      batches_(batches),
      clip_norm_(clip_norm / std::sqrt(1 + setup.plan.margin)),
      share_(1 / static_cast<double>(divisor)),
      device_(device),
      mesh_(mesh),
      sinks_(batches.size()) {}

ClippingSink& Clipper::sink(int micro_batch) {
  std::optional<ClippingSink>& sink = sinks_[micro_batch];
  return sink ? *sink : sink.emplace(setup_, batches_[micro_batch]);
}

void Clipper::meanwhile(Stream& stream, const std::function<void()>& collective) {
  stream.follow(device_.compute());
  collective();
  device_.compute().follow(stream);
}

void Clipper::choose_factors() {
  const int count = static_cast<int>(batches_.size());
  int64_t records = 0;
  for (const Batch& batch : batches_) records = std::max(records, batch.records.count());
  lease_ = setup_.arena.open();
  const Tensor squares = lease_.take(DType::fp64, count, records);
  factors_ = lease_.take(DType::fp32, count, records);
  setup_.kernels.zero(squares);

  for (int i = 0; i < count; ++i) {
    const Tensor replicated = sink(i).replicated();
    meanwhile(device_.exchange(), [&] { mesh_.tensor->all_reduce(device_.exchange(), replicated); });
    if (const Tensor rows = sink(i).tied_rows(); rows && mesh_.ends->size() > 1) {
      meanwhile(device_.transfer(), [&] {
        mesh_.ends->rank() == 0 ? mesh_.ends->receive(device_.transfer(), rows, 1)
                                : mesh_.ends->send(device_.transfer(), rows, 0);
      });
    }
    sink(i).add_squares(squares.row_range({i, i + 1}));
  }
  meanwhile(device_.exchange(), [&] {
    mesh_.tensor->all_reduce(device_.exchange(), squares);
    mesh_.context->all_reduce(device_.exchange(), squares);
  });
  meanwhile(device_.transfer(), [&] { mesh_.pipeline->all_reduce(device_.transfer(), squares); });
  for (int i = 0; i < count; ++i) {
    setup_.kernels.run(op::ChooseFactors{{},
                                         factors(i),
                                         squares.row_range({i, i + 1}),
                                         batches_[i].whole_scored_records.on_device,
                                         clip_norm_,
                                         share_,
                                         batches_[i].pairs.count() == 0});
  }
}

}  // namespace trainer
