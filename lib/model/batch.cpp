#include "model/batch.h"

#include <algorithm>
#include <numeric>

namespace trainer {
namespace {

using Words = std::vector<int32_t>;

class Packer {
 public:
  explicit Packer(BatchMemory memory) : next_(memory) {}

  Tensor put(const Words& words) {
    const Tensor tensor = Tensor::dense(next_.on_device, DType::int32, 1, std::ssize(words));
    next_.on_host = std::ranges::copy(words, next_.on_host).out;
    next_.on_device += words.size();
    return tensor;
  }

  Boundaries put_boundaries(const Words& starts) {
    Boundaries boundaries{.on_host = next_.on_host};
    boundaries.on_device = put(starts);
    for (int64_t i = 0; i < boundaries.count(); ++i)
      boundaries.longest = std::max(boundaries.longest, boundaries[i].size());
    return boundaries;
  }

  /// The boundaries of `starts` within `rows`, a sorted selection of all rows.
  Boundaries put_boundaries(Words starts, const Words& rows) {
    for (int32_t& start : starts) start = static_cast<int32_t>(std::ranges::lower_bound(rows, start) - rows.begin());
    return put_boundaries(starts);
  }

  op::Grouping put_grouped(const Words& indices) {
    Words order(indices.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int32_t row) { return indices[row]; });
    Words starts;
    for (int32_t i = 0; i < std::ssize(order); ++i) {
      if (i == 0 || indices[order[i]] != indices[order[i - 1]]) starts.push_back(i);
    }
    starts.push_back(static_cast<int32_t>(order.size()));
    return {put(indices), put(order), put(starts)};
  }

 private:
  BatchMemory next_;
};

Words own_rows(TokenShare share, int64_t tokens) {
  Words rows;
  for (int piece = 0; piece < share.pieces; ++piece) {
    const int64_t count = share.own_piece(tokens, piece).size();
    const int64_t first = share.whole_piece(tokens, piece).begin + share.rank * count;
    for (int64_t row = first; row < first + count; ++row) rows.push_back(static_cast<int32_t>(row));
  }
  return rows;
}

void keep_only(Range range, std::initializer_list<Words*> lists) {
  for (Words* words : lists) *words = Words(words->begin() + range.begin, words->begin() + range.end);
}

/// Makes places among all rows places within `run`: at its nearest end, if they lie outside.
void count_within(Range run, Words& places) {
  for (int32_t& place : places)
    place = static_cast<int32_t>(std::clamp<int64_t>(place, run.begin, run.end) - run.begin);
}

/// `shared` has, for each of `starts`, the earlier rows that its tokens also see.
void put_pairs(Batch& batch, Packer& packer, const Words& starts, const std::vector<Range>& shared, Words spans,
               const Words& scored) {
  Words keys{0};
  Words row_of_key, key_of_row, second_key_of_row(starts.back(), -1);
  for (size_t part = 0; part < shared.size(); ++part) {
    for (auto row = static_cast<int32_t>(shared[part].begin); row < shared[part].end; ++row) {
      second_key_of_row[row] = static_cast<int32_t>(row_of_key.size());
      row_of_key.push_back(row);
    }
    for (int32_t row = starts[part]; row < starts[part + 1]; ++row) {
      key_of_row.push_back(static_cast<int32_t>(row_of_key.size()));
      row_of_key.push_back(row);
    }
    keys.push_back(static_cast<int32_t>(row_of_key.size()));
  }
  batch.keys = packer.put_boundaries(keys);
  const int64_t pairs = std::ssize(spans) / op::spans_of_a_pair;
  const auto zeros = [&] { return Tensor::dense(packer.put(Words(2 * pairs)).data, DType::fp32, pairs, 2); };
  spans.push_back(starts.back());
  batch.pairs = {packer.put_boundaries(spans, scored).on_device,
                 zeros(),
                 zeros(),
                 packer.put(row_of_key),
                 packer.put(key_of_row),
                 packer.put(second_key_of_row)};
}

/// The two sides of a pair share their prompt's keys, so they are long together.
void shift_long_positions(Words& positions, const Words& starts, const std::vector<Range>& shared,
                          int32_t longest_short) {
  for (size_t first = 0, end = 0; first + 1 < starts.size(); first = end) {
    end = first + (first + 2 < starts.size() && !shared[first + 1].empty() ? 2 : 1);
    const std::span own(positions.begin() + starts[first], positions.begin() + starts[end]);
    if (std::ranges::max(own) < longest_short) continue;
    for (int32_t& position : own) position += longest_short;
  }
}

}  // namespace

int64_t batch_words(int64_t tokens) { return 25 * (tokens + 1); }

Batch pack_batch(std::span<const Sequence> sequences, int64_t first_serial, int64_t serial_step, TokenShare share,
                 BatchMemory memory, ForwardHooks* hooks, int64_t longest_short) {
  Words ids, positions, serials, starts, scored, targets, scored_serials;
  Words records{0};
  Words spans;
  std::vector<Range> shared;
  const auto append = [&](int32_t id, int32_t target, int64_t serial, bool starts_afresh) {
    const auto row = static_cast<int32_t>(ids.size());
    if (starts_afresh) starts.push_back(row);
    shared.resize(std::max(shared.size(), starts.size()));
    ids.push_back(id);
    positions.push_back(static_cast<int32_t>(shared[starts.size() - 1].size()) + row - starts.back());
    serials.push_back(static_cast<int32_t>(serial));
    if (target < 0) return;
    scored.push_back(row);
    targets.push_back(target);
    scored_serials.push_back(serials.back());
  };
  for (const Sequence& sequence : sequences) {
    for (size_t pair = 0; pair < sequence.prompts.size(); ++pair) {
      const int32_t first = records.back() + sequence.starts[2 * pair];
      // The prompt's last token predicts an answer's first, so each side has a row of its own for it.
      const int32_t last = first + sequence.prompts[pair] - 1;
      spans.insert(spans.end(), {first, last, records.back() + sequence.starts[2 * pair + 1]});
      shared.insert(shared.end(), {Range{}, Range{first, last}});
    }
    for (int32_t i = 0; i < std::ssize(sequence.tokens); ++i) {
      append(sequence.tokens[i], sequence.targets[i], first_serial + i, std::ranges::binary_search(sequence.starts, i));
    }
    first_serial += serial_step;
    records.push_back(static_cast<int32_t>(ids.size()));
  }
  // Ranks take equal shares of the tokens. A filler sees only itself and has no target, so it has no effect.
  while (std::ssize(ids) % (int64_t{share.ranks} * share.context.ranks) != 0) append(0, -1, 0, true);
  starts.push_back(static_cast<int32_t>(ids.size()));
  if (longest_short > 0) shift_long_positions(positions, starts, shared, static_cast<int32_t>(longest_short));

  Packer packer(memory);
  const Range run = even_part(std::ssize(ids), share.context.ranks, share.context.rank);
  Batch batch{.tokens = run.size(), .share = share, .hooks = hooks};
  batch.whole_records = packer.put_boundaries(records);
  batch.whole_scored_records = packer.put_boundaries(records, scored);
  const auto scored_before = [&](int64_t row) { return std::ranges::lower_bound(scored, row) - scored.begin(); };
  keep_only({scored_before(run.begin), scored_before(run.end)}, {&scored, &targets, &scored_serials});
  keep_only(run, {&ids, &positions, &serials});
  for (Words* places : {&scored, &records, &spans}) count_within(run, *places);
  Words score_of_row(ids.size(), -1);
  for (int32_t i = 0; i < std::ssize(scored); ++i) score_of_row[scored[i]] = i;

  // What varies in length with the tokens comes last, so the rest keeps its addresses and its kernels can be replayed.
  batch.by_position = packer.put_grouped(positions);
  batch.positions = batch.by_position.indices;
  batch.serials = packer.put(serials);
  batch.keys = batch.sequences = packer.put_boundaries(starts);
  Words own = own_rows(share, batch.tokens);
  batch.records = packer.put_boundaries(records);
  batch.own_records = packer.put_boundaries(records, own);
  batch.scored_records = packer.put_boundaries(records, scored);
  for (int32_t& row : own) row = serials[row];
  batch.own_serials = packer.put(own);
  batch.scored = packer.put(scored);
  batch.targets = packer.put(targets);
  batch.scored_serials = packer.put(scored_serials);
  batch.score_of_row = packer.put(score_of_row);
  batch.by_id = packer.put_grouped(ids);
  batch.ids = batch.by_id.indices;
  if (!spans.empty()) put_pairs(batch, packer, starts, shared, spans, scored);
  if (hooks != nullptr) hooks->on_batch(batch);
  return batch;
}

}  // namespace trainer
