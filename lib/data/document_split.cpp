#include "data/document_split.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/format.h"
#include "base/random.h"

namespace trainer {

struct DocumentSplit::Entry {
  int64_t document = 0;
  Range tokens;
  int64_t held_out_before = 0;
};

/// One pass takes each document with the chance that spreads the tokens still wanted over those still to come. The
/// result lies between half and two and a half times the wanted number, unless one short document is more than that.
void DocumentSplit::write_index(CacheFileWriter& index, const TokenStore& store, double fraction, uint64_t seed) {
  constexpr int64_t short_document = 1 << 16;
  const int64_t total = store.summary().tokens;
  const int64_t wanted = std::max<int64_t>(std::llround(fraction * static_cast<double>(total)), 2);
  const int64_t least = std::max<int64_t>(wanted / 2, 2);
  const int64_t longest = std::max(2 * wanted, std::min(total / 10, short_document));
  int64_t to_come = 0;
  store.for_each_document([&](int64_t, Range tokens) { to_come += tokens.size() <= longest ? tokens.size() : 0; });

  const Random random(seed, Purpose::validation_split);
  int64_t held_out = 0;
  if (to_come >= wanted) {
    store.for_each_document([&](int64_t document, Range tokens) {
      const int64_t size = tokens.size();
      if (size > longest) return;
      const double draw = random.uniform(document) * static_cast<double>(to_come);
      to_come -= size;
      const int64_t missing = wanted - held_out;
      const bool takes = held_out < least
                             ? draw < static_cast<double>(std::max(missing, size)) || held_out + to_come < least
                             : draw < static_cast<double>(missing) && size <= 2 * missing;
      if (!takes || held_out + size == total) return;
      index.append_one(Entry{document, tokens, held_out});
      held_out += size;
    });
  }
  index.append_one(Entry{store.summary().documents, {total, total}, held_out});
}

DocumentSplit::DocumentSplit(std::string name, CacheFile index, int64_t total)
    : name_(std::move(name)),
      index_(std::move(index)),
      documents_(index_.count<Entry>() - 1),
      total_(total),
      held_out_(index_.at<Entry>(documents_).held_out_before) {}

std::optional<DocumentSplit> DocumentSplit::make(const TokenStore& store, double fraction, uint64_t seed) {
  const std::string name = format_text("split-{}-{}", fraction, seed);
  const auto write = [=](CacheFileWriter& index) { write_index(index, store, fraction, seed); };
  DocumentSplit split(name, store.derived(name, write), store.summary().tokens);
  if (std::min(split.tokens(Side::kept), split.tokens(Side::held_out)) < 2) return std::nullopt;
  return split;
}

/// The held-out document of that number, or the kept tokens between it and the one before.
DocumentSplit::Run DocumentSplit::run(Side side, int64_t number) const {
  const auto entries = index_.read<Entry>({std::max<int64_t>(number - 1, 0), number + 1});
  const Entry& entry = entries.back();
  if (side == Side::held_out) return {entry.tokens, entry.tokens.begin - entry.held_out_before};
  return {{number == 0 ? 0 : entries.front().tokens.end, entry.tokens.begin}, entry.held_out_before};
}

std::vector<Range> DocumentSplit::locate(Side side, Range stretch) const {
  const auto numbers = std::views::iota(int64_t{0}, documents_ + 1);
  const auto first = std::ranges::partition_point(numbers, [&](int64_t number) {
    const Run found = run(side, number);
    return found.tokens.end - found.others_before <= stretch.begin;
  });
  std::vector<Range> ranges;
  for (int64_t number = *first; !stretch.empty(); ++number) {
    const Run found = run(side, number);
    ranges.push_back(stretch.shifted(found.others_before).overlap(found.tokens));
    stretch.begin += ranges.back().size();
  }
  return ranges;
}

std::vector<int64_t> DocumentSplit::held_out_documents() const {
  std::vector<int64_t> documents;
  for (const Entry& entry : index_.read<Entry>({0, documents_})) documents.push_back(entry.document);
  return documents;
}

}  // namespace trainer
