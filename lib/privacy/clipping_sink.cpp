#include "privacy/clipping_sink.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "model/ends.h"

namespace trainer {
namespace {

using Outer = GradientSink::Outer;

size_t index_of(Spread spread) { return static_cast<size_t>(spread); }

/// What two parts of one gradient add to the square of their sum, row by row.
op::DotRows cross_terms(const Tensor& a, const Tensor& b, const Tensor& squares) {
  return {.a = a, .b = b, .out = reinterpret_cast<float*>(squares.data), .scale = 2};
}

/// Extends `all` by `next`, if they are neighbouring row blocks of one larger GEMM for each record.
bool merge(op::MultiplyRecords& all, const op::MultiplyRecords& next) {
  op::MultiplyRecords both = all;
  if (all.right.data != next.right.data || all.right.cols != next.right.cols || all.scale != next.scale ||
      all.accumulate != next.accumulate || !append_columns(both.left, next.left) ||
      !append_columns(both.out, next.out)) {
    return false;
  }
  all = both;
  return true;
}

PairSums::Sizes shared_by(PairSums::Sizes sizes, const ContextShare& context) {
  sizes.rank = context.rank;
  sizes.ranks = context.ranks;
  return sizes;
}

}  // namespace

ClippingPlan::ClippingPlan(const Decoder& decoder, std::span<const Unit> units, Range layers, Clipping method,
                           DType type, int context_degree)
    : parameters(decoder.parameters), head(static_cast<int>(decoder.layers.size()) - 1) {
  const auto uses = [&](int64_t layer, int param) {
    return std::ranges::count(decoder.layers[layer]->parameters, param) > 0;
  };
  token_rows = static_cast<const Embedding&>(*decoder.layers.front()).token_rows;
  // In the units' order, so that segments which multiply as one are neighbours here too.
  for (const Unit& unit : units) {
    for (const auto& [param, span] : unit.parts[Part::trained].members) {
      const ParamSpec& spec = parameters[param];
      if (uses(0, param) && uses(head, param) && (layers.begin == 0 || layers.end > head)) tied = param;
      const bool is_here = std::ranges::any_of(unit.layers, [&](int layer) {
        return layer > 0 && layer >= layers.begin && layer < layers.end && uses(layer, param);
      });
      const bool deferred = method == Clipping::defer && !spec.is_vector() && !spec.adapter &&
                            (context_degree == 1 || !uses(head, param));
      if (deferred && type != DType::fp32) margin = 0x1p-6F;
      if (!is_here || deferred) continue;
      int64_t& width = widths[index_of(spec.spread)];
      formed[param] = Range{0, span.size()}.shifted(width);
      width += span.size();
    }
  }
}

ClippingSink::ClippingSink(const Setup& setup, const Batch& batch)
    : GradientSink(setup.plan.parameters),
      setup_(setup),
      batch_(batch),
      lease_(setup.arena.open(Use::gradients)),
      written_(setup.plan.parameters.size()),
      of_all_(setup.kernels, lease_, batch.whole_records, shared_by(setup.sizes, batch.share.context)),
      of_scored_(setup.kernels, lease_, batch.scored_records, setup.sizes),
      applied_(setup.plan.parameters.size()) {
  const ClippingPlan& plan = setup.plan;
  if (plan.tied >= 0) {
    tied_rows_ = lease_.take(DType::fp32, batch.tokens, plan.parameters[plan.tied].cols);
    tied_squares_ = lease_.take(DType::fp32, 1, batch.tokens);
    tied_ids_ =
        plan.tied == plan.token_rows.rows ? plan.token_rows.renumber(setup.kernels, lease_, batch.ids) : batch.ids;
  }
  for (size_t i = 0; i < formed_.size(); ++i)
    formed_[i] = lease_.take(DType::fp32, batch.records.count(), plan.widths[i]);
}

Tensor ClippingSink::formed(int param) const {
  return formed_[index_of(setup_.plan.parameters[param].spread)].col_range(setup_.plan.formed.at(param));
}

void ClippingSink::flush(const Kernels& kernels, ParamViews& /*views*/) {
  const auto due = std::ranges::stable_partition(pending_, [&](const Entry& entry) {
    return holds(entry.param) || std::holds_alternative<op::Scatter>(entry.what);
  });
  std::vector<op::SumColumns> sums;
  std::vector<std::pair<op::MultiplyRecords, const Boundaries*>> gemms;
  for (const auto& [param, what, records, first_row] : due) {
    if (const auto* outer = std::get_if<Outer>(&what)) {
      if (outer->left.rows == 0) continue;
      const op::MultiplyRecords gemm{outer->left, outer->right, {{}, first_row}, formed(param),
                                     {},          outer->scale, written_[param]};
      if (gemms.empty() || !merge(gemms.back().first, gemm)) gemms.emplace_back(gemm, records);
    } else {
      op::SumColumns sum = std::get<op::SumColumns>(what);
      if (sum.d_out.rows == 0) continue;
      sum.out = formed(param);
      sum.accumulate = written_[param];
      sum.records = {records->on_device, first_row};
      if (sums.empty() || !append_columns(sums.back(), sum)) sums.push_back(sum);
    }
    written_[param] = true;
  }
  for (const op::SumColumns& sum : sums) kernels.run(sum);
  for (const auto& [gemm, records] : gemms) multiply_records(kernels, gemm, *records);
  pending_.erase(due.begin(), due.end());
}

std::vector<ClippingSink::Operands> ClippingSink::operands_of(int layer) const {
  std::vector<Operands> all;
  for (const Entry& entry : held_.at(layer)) {
    ensure(entry.first_row == 0, "held operands have all of their records' rows");
    if (const auto* scatter = std::get_if<op::Scatter>(&entry.what)) {
      all.push_back({{}, scatter->x, scatter, entry.records});
    } else if (const auto& outer = std::get<Outer>(entry.what); all.empty() ||
                                                                all.back().right.data != outer.right.data ||
                                                                !append_columns(all.back().left, outer.left)) {
      all.push_back({outer.left, outer.right, nullptr, entry.records});
    }
    all.back().entries.push_back(entry);
  }
  return all;
}

bool ClippingSink::answers_for(Spread spread) const {
  return batch_.share.context.rank == 0 && (spread == Spread::split || setup_.tensor_rank == 0);
}

void ClippingSink::among_context(const std::function<void(Group&, Stream&)>& collective) const {
  setup_.exchange->follow(setup_.kernels.stream());
  collective(*setup_.context_group, *setup_.exchange);
  setup_.kernels.stream().follow(*setup_.exchange);
}

Tensor ClippingSink::all_rows(const Tensor& own, Lease& scratch) const {
  const ContextShare& context = batch_.share.context;
  if (!own || context.ranks == 1) return own;
  const Tensor all = scratch.take(own.type, context.ranks * own.rows, own.cols);
  const Tensor part = own.is_dense() ? own : all.row_range(even_part(all.rows, context.ranks, context.rank));
  setup_.kernels.copy(part, own);
  among_context([&](Group& group, Stream& stream) { group.all_gather(stream, all, part); });
  return all;
}

// A record's norm has a term for each pair of its tokens, whichever context ranks they lie on.
void ClippingSink::sum_pairs(const Operands& operands, Lease& scratch) {
  const bool of_scored = operands.records == &batch_.scored_records;
  ensure(!of_scored || batch_.share.context.ranks == 1, "context ranks hold none of the head's operands");
  const int64_t mark = scratch.mark();
  const Tensor left = all_rows(operands.left, scratch);
  const Tensor right = all_rows(operands.right, scratch);
  op::SumPairs sum;
  if (operands.scatter != nullptr) {
    sum.ids = all_rows(operands.scatter->groups.indices, scratch).flat();
    sum.id_range = setup_.plan.parameters[operands.entries.front().param].local;
  } else if (const float margin = setup_.plan.margin; margin > 0) {
    // Rounding moves each right row by at most u = 2^-8 of its length, so the error e of left' * right has e^2 at most
    // u^2 times the sum that SumPairs adds. And (norm + e)^2 <= (1 + margin) (norm^2 + e^2 / margin).
    sum.lengths = scratch.take(DType::fp32, 1, right.rows);
    sum.slack = 0x1p-16F / margin;
    setup_.kernels.run(cross_terms(right, right, sum.lengths));
  }
  (of_scored ? of_scored_ : of_all_).add(left, right, sum, scratch);
  scratch.rewind(mark);
}

void ClippingSink::gather_tied_rows() {
  const int tied = setup_.plan.tied;
  setup_.kernels.run(op::GatherFromRecords{
      {}, tied_rows_, formed(tied), tied_ids_, batch_.records.on_device, setup_.plan.parameters[tied].local.begin});
}

// A tied parameter's gradient is the head's plus the embedding's, which is zero but at the record's token ids. So the
// square of their sum needs, beside their own squares, only those rows of the head's.
void ClippingSink::find_tied_rows(int layer, Lease& scratch) {
  const Kernels& kernels = setup_.kernels;
  const ParamSpec& spec = setup_.plan.parameters[setup_.plan.tied];
  const auto held = std::ranges::find(held_[layer], setup_.plan.tied, &Entry::param);
  const Boundaries& records = batch_.records;
  const int64_t first = spec.local.begin;
  kernels.zero(tied_rows_);
  if (held == held_[layer].end()) return;
  const auto& head = std::get<Outer>(held->what);
  const Tensor picked = scratch.take(head.left.type, head.left.rows, round_up(records.longest, 16));
  kernels.run(
      op::PickColumns{{}, picked, head.left, batch_.scored_records.on_device, batch_.ids, records.on_device, first});
  multiply_records(kernels, {.left = picked, .right = head.right, .out = tied_rows_, .accumulate = true},
                   batch_.scored_records, &records);
}

bool ClippingSink::take_norms(int layer) {
  ParamViews none;
  flush(setup_.kernels, none);
  held_[layer] = std::exchange(pending_, {});
  Lease scratch = setup_.arena.open();
  for (const Operands& operands : operands_of(layer)) sum_pairs(operands, scratch);
  const ClippingPlan& plan = setup_.plan;
  if (plan.tied >= 0 && layer == plan.head && !plan.formed.contains(plan.tied)) find_tied_rows(layer, scratch);
  return !held_[layer].empty();
}

Tensor ClippingSink::replicated() {
  for (const auto& [param, span] : setup_.plan.formed) {
    if (!written_[param]) setup_.kernels.zero(formed(param));
  }
  if (batch_.share.context.ranks > 1) {
    among_context([&](Group& group, Stream& stream) {
      for (const Tensor& formed : formed_) group.all_reduce(stream, formed);
    });
  }
  if (setup_.plan.formed.contains(setup_.plan.tied)) gather_tied_rows();
  return formed_[index_of(Spread::replicated)];
}

void ClippingSink::add_squares(const Tensor& squares) {
  const Kernels& kernels = setup_.kernels;
  for (const Entry& entry : held_[0]) {
    if (entry.param != setup_.plan.tied) continue;
    kernels.run(cross_terms(std::get<op::Scatter>(entry.what).x, tied_rows_, tied_squares_));
    kernels.run(op::SumRecords{{}, squares, tied_squares_, batch_.records.on_device});
  }
  of_all_.add_to(squares);
  of_scored_.add_to(squares);
  for (const Spread spread : {Spread::split, Spread::replicated}) {
    if (!answers_for(spread)) continue;
    kernels.run(op::Sum{.x = formed_[index_of(spread)],
                        .squares = true,
                        .out = reinterpret_cast<double*>(squares.data),
                        .by_row = true});
  }
}

/// Neighbours take one kernel.
void ClippingSink::add_formed(std::span<const int> parameters, const Tensor& factors, ParamViews& views) {
  std::vector<op::AddClipped> sums;
  for (const int param : parameters) {
    if (!setup_.plan.formed.contains(param) || applied_[param]) continue;
    applied_[param] = true;
    // Where several ranks now have the whole of this, the store will sum theirs.
    if (!answers_for(setup_.plan.parameters[param].spread)) continue;
    sums.push_back({{}, views.gradients[param].flat(), formed(param), factors, views.written[param]});
    views.written[param] = true;
  }
  std::ranges::sort(sums, {}, [](const op::AddClipped& sum) { return sum.records.data; });
  for (auto next = sums.begin(); next != sums.end();) {
    op::AddClipped sum = *next++;
    for (op::AddClipped both = sum; next != sums.end() && next->accumulate == sum.accumulate &&
                                    append_columns(both.out, next->out) && append_columns(both.records, next->records);
         ++next) {
      sum = both;
    }
    setup_.kernels.run(sum);
  }
}

void ClippingSink::apply(int layer, std::span<const int> parameters, const Tensor& factors, ParamViews& views) {
  const Kernels& kernels = setup_.kernels;
  Lease scratch = setup_.arena.open();
  if (batch_.records.count() == 0) return;
  add_formed(parameters, factors, views);
  for (Operands& operands : operands_of(layer)) {
    scratch.rewind();
    const Tensor& right = operands.right;
    const Tensor scaled = scratch.take(operands.left ? right.type : DType::fp32, right.rows, right.cols);
    kernels.run(op::ScaleRecords{{}, scaled, right, factors, operands.records->on_device});
    kernels.run(op::ScaleRecords{{}, operands.left, {}, factors, operands.records->on_device});
    for (Entry& entry : operands.entries)
      (operands.left ? std::get<Outer>(entry.what).right : std::get<op::Scatter>(entry.what).x) = scaled;
    accumulate(std::move(operands.entries), kernels, views);
  }
}

}  // namespace trainer
