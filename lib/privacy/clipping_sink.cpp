#include "privacy/clipping_sink.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace trainer {
namespace {

using Outer = GradientSink::Outer;

size_t index_of(Spread spread) { return static_cast<size_t>(spread); }

/// The part of an entry that one record's rows make, if it has any there.
std::optional<GradientSink::Entry> part_of(GradientSink::Entry entry, int64_t record) {
  const Range wanted = (*entry.records)[record].shifted(-entry.first_row);
  Range rows;
  if (auto* outer = std::get_if<Outer>(&entry.what)) {
    rows = wanted.overlap({0, outer->left.rows});
    *outer = {outer->left.row_range(rows), outer->right.row_range(rows), outer->scale};
  } else {
    auto& sum = std::get<op::SumColumns>(entry.what);
    rows = wanted.overlap({0, sum.d_out.rows});
    sum.d_out = sum.d_out.row_range(rows);
    sum.norm.x = sum.norm.x.row_range(rows);
    sum.norm.statistics = sum.norm.statistics.row_range({rows.begin * sum.norm.heads, rows.end * sum.norm.heads});
  }
  return rows.empty() ? std::nullopt : std::optional(entry);
}

/// `visit(rows, keys)` covers each pair of a row with itself or an earlier row of its record. Short records share a
/// tile, and a long one takes several.
template <class Visit>
void visit_tiles(const Boundaries& records, int64_t tile, Visit visit) {
  for (int64_t record = 0; record < records.count();) {
    Range band = records[record++];
    while (record < records.count() && records[record].end - band.begin <= tile) band.end = records[record++].end;
    for (int64_t first = band.begin; first < band.end; first += tile) {
      const int64_t end = std::min(first + tile, band.end);
      visit(Range{first, end}, Range{band.begin, end});
    }
  }
}

}  // namespace

ClippingPlan::ClippingPlan(const Decoder& decoder, std::span<const Unit> units, Range layers, Clipping method,
                           DType type)
    : parameters(decoder.parameters), head(static_cast<int>(decoder.layers.size()) - 1) {
  const auto uses = [&](int64_t layer, int param) {
    return std::ranges::count(decoder.layers[layer]->parameters, param) > 0;
  };
  // In the units' order, so that segments which multiply as one are neighbours here too.
  for (const Unit& unit : units) {
    for (const auto& [param, span] : unit.parts[Part::trained].members) {
      const ParamSpec& spec = parameters[param];
      if (uses(0, param) && uses(head, param) && (layers.begin == 0 || layers.end > head)) tied = param;
      const bool is_here = std::ranges::any_of(unit.layers, [&](int layer) {
        return layer > 0 && layer >= layers.begin && layer < layers.end && uses(layer, param);
      });
      const bool deferred = method == Clipping::defer && !spec.is_vector() && !spec.adapter;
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
      row_squares_(lease_.take(DType::fp32, 2, batch.tokens)),
      applied_(setup.plan.parameters.size()) {
  const ClippingPlan& plan = setup.plan;
  const int64_t records = batch.records.count();
  setup.kernels.zero(row_squares_);
  if (plan.tied >= 0) tied_rows_ = lease_.take(DType::fp32, batch.tokens, plan.parameters[plan.tied].cols);
  for (size_t i = 0; i < formed_.size(); ++i) formed_[i] = lease_.take(DType::fp32, records, plan.widths[i]);
  const size_t count = plan.parameters.size();
  of_record_.assign(records, {.gradients = std::vector<Tensor>(count), .written = std::vector<bool>(count)});
  for (const auto& [param, span] : plan.formed) {
    for (int64_t record = 0; record < records; ++record)
      of_record_[record].gradients[param] = formed(param).row_range({record, record + 1});
  }
}

Tensor ClippingSink::formed(int param) const {
  return formed_[index_of(setup_.plan.parameters[param].spread)].col_range(setup_.plan.formed.at(param));
}

Tensor ClippingSink::row_squares(const Boundaries* records) const {
  const int64_t row = records == &batch_.scored_records ? 1 : 0;
  return row_squares_.row_range({row, row + 1});
}

void ClippingSink::settle(const Kernels& kernels, ParamViews& /*views*/) {
  const auto due = std::ranges::stable_partition(pending_, [&](const Entry& entry) {
    return holds(entry.param) || std::holds_alternative<op::Scatter>(entry.what);
  });
  for (int64_t record = 0; record < std::ssize(of_record_); ++record) {
    std::vector<Entry> own;
    for (const Entry& entry : due) {
      if (const auto part = part_of(entry, record)) own.push_back(*part);
    }
    accumulate(std::move(own), kernels, of_record_[record]);
  }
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

void ClippingSink::sum_pairs(const Operands& operands, const Tensor& left_tile, const Tensor& right_tile,
                             const Tensor& lengths) {
  op::SumPairs sum{.starts = operands.records->on_device, .squares = row_squares(operands.records)};
  if (operands.scatter != nullptr) {
    sum.ids = operands.scatter->groups.indices;
    sum.id_range = setup_.plan.parameters[operands.entries.front().param].local;
  } else if (const float margin = setup_.plan.margin; margin > 0) {
    // Rounding moves each right row by at most u = 2^-8 of its length, so the error e of left' * right has e^2 at most
    // u^2 times the sum that SumPairs adds. And (norm + e)^2 <= (1 + margin) (norm^2 + e^2 / margin).
    sum.lengths = lengths;
    sum.slack = 0x1p-16F / margin;
    setup_.kernels.zero(lengths);
    setup_.kernels.run(op::SumCrossTerms{{}, operands.right, operands.right, lengths});
  }
  visit_tiles(*operands.records, setup_.tile, [&](Range rows, Range keys) {
    const auto inner_products = [&](const Tensor& tile, const Tensor& side) {
      const Tensor out = tile.row_range({0, rows.size()}).col_range({0, keys.size()});
      setup_.kernels.multiply({out, {side.row_range(rows)}, transposed(side.row_range(keys))});
      return out;
    };
    if (!sum.ids) sum.left = inner_products(left_tile, operands.left);
    sum.right = inner_products(right_tile, operands.right);
    sum.first_row = rows.begin;
    sum.first_key = keys.begin;
    setup_.kernels.run(sum);
  });
}

// A tied parameter's gradient is the head's plus the embedding's, which is zero but at the record's token ids. So the
// square of their sum needs, beside their own squares, only those rows of the head's.
void ClippingSink::find_tied_rows(int layer, Lease& scratch) {
  const Kernels& kernels = setup_.kernels;
  const ParamSpec& spec = setup_.plan.parameters[setup_.plan.tied];
  const auto held = std::ranges::find(held_[layer], setup_.plan.tied, &Entry::param);
  const Outer* head = held == held_[layer].end() ? nullptr : &std::get<Outer>(held->what);
  const int64_t length = setup_.sequence_length;
  const Tensor picks = head != nullptr ? scratch.take(head->left.type, length, round_up(length, 16)) : Tensor{};
  kernels.zero(tied_rows_);
  for (int64_t record = 0; record < batch_.records.count(); ++record) {
    const Range scored = batch_.scored_records[record];
    if (scored.empty()) continue;
    const Tensor ids = batch_.ids.col_range(batch_.records[record]);
    const Tensor out = tied_rows_.row_range(batch_.records[record]);
    if (head == nullptr) {
      const Tensor table = of_record_[record].gradients[setup_.plan.tied].reshaped(spec.local.size(), spec.cols);
      kernels.run(op::Gather{{}, out, table, ids, spec.local.begin});
    } else {
      const Tensor picked = picks.row_range({0, scored.size()}).col_range({0, ids.cols});
      kernels.run(op::PickColumns{{}, picked, head->left.row_range(scored), ids, spec.local.begin});
      kernels.multiply({out, transposed(picked), {head->right.row_range(scored)}});
    }
  }
}

bool ClippingSink::measure(int layer) {
  ParamViews none;
  settle(setup_.kernels, none);
  held_[layer] = std::exchange(pending_, {});
  Lease scratch = setup_.arena.open();
  const auto tile = [&] {
    return scratch.take(DType::fp32, setup_.tile, round_up(std::max(setup_.tile, setup_.sequence_length), 16));
  };
  const Tensor left_tile = tile();
  const Tensor right_tile = tile();
  const Tensor lengths = scratch.take(DType::fp32, 1, batch_.tokens);
  for (const Operands& operands : operands_of(layer)) sum_pairs(operands, left_tile, right_tile, lengths);
  if (setup_.plan.tied >= 0 && layer == setup_.plan.head) find_tied_rows(layer, scratch);
  return !held_[layer].empty();
}

Tensor ClippingSink::replicated() {
  for (ParamViews& views : of_record_) {
    for (const auto& [param, span] : setup_.plan.formed) {
      if (!views.written[param]) setup_.kernels.zero(views.gradients[param]);
    }
  }
  return formed_[index_of(Spread::replicated)];
}

void ClippingSink::add_squares(const Tensor& squares) {
  const Kernels& kernels = setup_.kernels;
  for (const Entry& entry : held_[0]) {
    if (entry.param != setup_.plan.tied) continue;
    kernels.run(op::SumCrossTerms{{}, std::get<op::Scatter>(entry.what).x, tied_rows_, row_squares(&batch_.records)});
  }
  for (const Boundaries* records : {&batch_.records, &batch_.scored_records})
    kernels.run(op::SumRecords{{}, squares, row_squares(records), records->on_device});
  for (const Spread spread : {Spread::split, Spread::replicated}) {
    if (spread == Spread::replicated && setup_.tensor_rank > 0) continue;
    for (int64_t record = 0; record < batch_.records.count(); ++record) {
      kernels.run(op::Sum{.x = formed_[index_of(spread)].row_range({record, record + 1}),
                          .squares = true,
                          .out = reinterpret_cast<double*>(squares.address(0, record))});
    }
  }
}

void ClippingSink::apply(int layer, std::span<const int> parameters, const Tensor& factors, ParamViews& views) {
  const Kernels& kernels = setup_.kernels;
  Lease scratch = setup_.arena.open();
  if (of_record_.empty()) return;
  for (const int param : parameters) {
    if (!setup_.plan.formed.contains(param) || applied_[param]) continue;
    applied_[param] = true;
    // Every tensor rank now has the whole of this, and the store will sum theirs.
    if (setup_.plan.parameters[param].spread == Spread::replicated && setup_.tensor_rank > 0) continue;
    kernels.run(op::AddClipped{{}, views.gradients[param].flat(), formed(param), factors, views.written[param]});
    views.written[param] = true;
  }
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
