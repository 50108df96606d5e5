#include "engine/gradient_rule.h"

#include "base/error.h"
#include "privacy/clipper.h"

namespace trainer {
namespace {

/// DP-SGD: clips each record's gradient, and adds noise to their sum.
class ClipAndAddNoise : public GradientRule {
 public:
  ClipAndAddNoise(const RankPlan& plan, Device& device, const Mesh& mesh, const Kernels& kernels, Arena& arena,
                  const SecretKey& secret)
      : plan_(plan),
        device_(device),
        mesh_(mesh),
        clipping_(plan.decoder, plan.units, plan.layers, plan.layout.clipping, plan.recipe.type, mesh.shape.context),
        setup_{clipping_,
               kernels,
               arena,
               {plan.recipe.sequence_tokens(), plan.layout.clipping_tile, plan.layout.clipping_tiles},
               mesh.tensor->rank(),
               mesh.context.get(),
               &device.exchange()},
        noise_(secret,
               plan.recipe.privacy->noise_multiplier.value_or(0) * clip_norm_ /
                   static_cast<double>(plan.recipe.batch_size),
               device, kernels) {
    ensure(plan.recipe.privacy->noise_multiplier || device.is_dry(), "a private run knows its noise");
  }

  bool sums() const override { return false; }
  /// Nothing that one record's gradient depends on may depend on the others.
  void begin_round(StepContext& context, int64_t step, std::span<const Batch> batches) override {
    context.target_weight = 1;
    context.dropout = noise_.dropout(step);
    clipper_.emplace(setup_, batches, clip_norm_, plan_.recipe.batch_size, device_, mesh_);
  }
  void end_round() override { clipper_.reset(); }
  GradientSink& sink(GradientSink& /*own*/, int micro_batch) override { return clipper_->sink(micro_batch); }
  bool take_norms(int layer, int micro_batch) override { return clipper_->sink(micro_batch).take_norms(layer); }
  void join_norms() override { clipper_->choose_factors(); }
  void flush(GradientSink& /*own*/, int layer, int batch, const Kernels& /*kernels*/, ParamViews& views) override {
    clipper_->sink(batch).apply(layer, plan_.decoder.layers[layer]->parameters, clipper_->factors(batch), views);
  }
  void before_update(Store& store, int unit, int64_t step) override {
    for (const Slice& slice : store.begin_change(unit)) noise_.add(slice, step);
  }

 private:
  const RankPlan& plan_;
  Device& device_;
  const Mesh& mesh_;
  double clip_norm_ = plan_.recipe.privacy->clip_norm;
  ClippingPlan clipping_;
  ClippingSink::Setup setup_;
  Noise noise_;
  std::optional<Clipper> clipper_;  ///< during a round
};

}  // namespace

std::unique_ptr<GradientRule> make_gradient_rule(const RankPlan& rank_plan, Device& device, const Mesh& mesh,
                                                 const Kernels& kernels, Arena& arena, const SecretKey& secret) {
  if (!rank_plan.recipe.privacy) return std::make_unique<GradientRule>();
  return std::make_unique<ClipAndAddNoise>(rank_plan, device, mesh, kernels, arena, secret);
}

}  // namespace trainer
