#pragma once

#include <map>

#include "comm/group.h"
#include "model/token_rows.h"
#include "privacy/pair_sums.h"
#include "state/units.h"

namespace trainer {

/// Which gradients of a stage are formed for each record, in a buffer: those of vectors and adapters, which are small,
/// and with Clipping::keep all but an embedding's. The others' norms come from their operands, which are then held.
/// Context ranks form the head's too, since its operands have a different number of rows on each.
struct ClippingPlan {
  ClippingPlan(const Decoder& decoder, std::span<const Unit> units, Range layers, Clipping method, DType type,
               int context_degree = 1);

  std::span<const ParamSpec> parameters;
  std::map<int, Range> formed;      ///< columns of the buffer for the parameter's Spread
  std::array<int64_t, 2> widths{};  ///< of the two buffers
  /// With `defer` in bf16, a record's scaled operands are rounded. Squared norms then carry a bound on that error, and
  /// are multiplied by 1 + margin, so that the rounded gradient keeps within the clip norm.
  float margin = 0;
  int head;              ///< layer
  int tied = -1;         ///< a trained parameter that is both embedding and head, if this stage has either
  TokenRows token_rows;  ///< the embedding's, which may be that parameter
};

/// The sink of one micro-batch under DP-SGD. It takes the gradients of its records' summed losses, finds each record's
/// squared norm over this rank's parameters, and once it is given the records' factors, adds up the scaled gradients.
class ClippingSink : public GradientSink {
 public:
  struct Setup {
    const ClippingPlan& plan;
    Kernels kernels;
    Arena& arena;
    PairSums::Sizes sizes;
    int tensor_rank;
    Group* context_group = nullptr;  ///< for batches that are split over one
    Stream* exchange = nullptr;      ///< on which it works
  };

  ClippingSink(const Setup& setup, const Batch& batch);

  bool keeps_records_apart() const override { return true; }
  bool holds(int param) const override { return wants(param) && !setup_.plan.formed.contains(param); }
  /// Forms the records' gradients of all that it does not hold.
  void flush(const Kernels& kernels, ParamViews& views) override;
  /// Ends the layer's backward pass. Returns whether the operands must live until `apply`.
  bool take_norms(int layer);

  /// Each record's part of the gradients that every tensor rank has a part of. The caller sums them in place. Context
  /// ranks first sum all that they have formed.
  Tensor replicated();
  /// The head's gradient of the tied parameter at each token's id, fp32 [tokens, hidden]. The first stage needs it.
  Tensor tied_rows() const { return tied_rows_; }
  /// After both: adds to each record's element of `squares`, fp64.
  void add_squares(const Tensor& squares);

  /// Adds the layer's clipped gradients to `views`.
  void apply(int layer, std::span<const int> parameters, const Tensor& factors, ParamViews& views);

 private:
  /// Held operands that share their right side, with the left sides side by side.
  struct Operands {
    Tensor left, right;
    const op::Scatter* scatter;  ///< instead of `left`
    const Boundaries* records;
    std::vector<Entry> entries;
  };

  std::vector<Operands> operands_of(int layer) const;
  Tensor formed(int param) const;
  void sum_pairs(const Operands& operands, Lease& scratch);
  void add_formed(std::span<const int> parameters, const Tensor& factors, ParamViews& views);
  void find_tied_rows(int layer, Lease& scratch);
  void gather_tied_rows();
  /// Whether this rank is the one that counts and applies what several have whole.
  bool answers_for(Spread spread) const;
  /// `own`, or with context ranks a copy that has their rows too.
  Tensor all_rows(const Tensor& own, Lease& scratch) const;
  void among_context(const std::function<void(Group&, Stream&)>& collective) const;

  Setup setup_;
  const Batch& batch_;
  Lease lease_;
  std::array<Tensor, 2> formed_;  ///< [records, width], by Spread
  std::vector<bool> written_;     ///< by parameter
  PairSums of_all_, of_scored_;   ///< for operands that have all rows, and the scored ones
  Tensor tied_rows_, tied_squares_;
  Tensor tied_ids_;                         ///< each token's row of the tied parameter
  std::map<int, std::vector<Entry>> held_;  ///< by layer
  std::vector<bool> applied_;               ///< by parameter
};

}  // namespace trainer
