#include "data/pieces.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/format.h"
#include "base/random.h"

namespace trainer {
namespace {

/// Best fit looks at so many neighbouring documents at once, so that its memory does not grow with the corpus.
constexpr size_t window = 1 << 16;

/// Best-fit decreasing: from the longest piece down, each joins the fullest sequence that has room for it. A sequence
/// keeps its pieces in their order, and sequences follow each other as their first pieces do. `pieces`
/// stay as they are unless that saves a sequence.
void arrange_by_best_fit(std::vector<DocumentPiece>& pieces, int64_t length) {
  std::vector<size_t> longest_first(pieces.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::ranges::stable_sort(longest_first, std::greater{}, [&](size_t i) { return pieces[i].tokens.size(); });
  std::vector<std::vector<size_t>> sequences;
  std::multimap<int64_t, size_t> by_room;
  for (const size_t piece : longest_first) {
    const int64_t size = pieces[piece].tokens.size();
    auto fullest = by_room.lower_bound(size);
    if (fullest == by_room.end()) {
      fullest = by_room.emplace(length, sequences.size());
      sequences.emplace_back();
    }
    const auto [room, sequence] = *fullest;
    sequences[sequence].push_back(piece);
    by_room.erase(fullest);
    by_room.emplace(room - size, sequence);
  }
  if (std::ssize(sequences) >= std::ranges::count(pieces, 1, &DocumentPiece::opens_sequence)) return;
  for (std::vector<size_t>& sequence : sequences) std::ranges::sort(sequence);
  std::ranges::sort(sequences);
  std::vector<DocumentPiece> arranged;
  for (const std::vector<size_t>& sequence : sequences) {
    for (const size_t piece : sequence) {
      arranged.emplace_back(pieces[piece]).opens_sequence = piece == sequence.front() ? 1 : 0;
    }
  }
  pieces = std::move(arranged);
}

class Arrangement {
 public:
  Arrangement(CacheFileWriter& file, PackingForm form, int64_t length) : file_(&file), form_(form), length_(length) {}

  void add(DocumentPiece piece) {
    if (form_ == PackingForm::next_fit || form_ == PackingForm::best_fit) {
      piece.opens_sequence = piece.tokens.size() > room_ ? 1 : 0;
      room_ = (piece.opens_sequence != 0 ? length_ : room_) - piece.tokens.size();
    }
    pending_.push_back(piece);
    if (pending_.size() == window) flush();
  }

  void flush() {
    if (form_ == PackingForm::best_fit) arrange_by_best_fit(pending_, length_);
    file_->append<DocumentPiece>(pending_);
    pending_.clear();
    if (form_ == PackingForm::best_fit) room_ = 0;
  }

 private:
  CacheFileWriter* file_;
  PackingForm form_;
  int64_t length_;
  int64_t room_ = 0;
  std::vector<DocumentPiece> pending_;
};

}  // namespace

std::string RowSplit::name() const {
  return held_out == 0 ? "" : format_text("-{}-{}-{}", side == Side::kept ? "kept" : "held", held_out, seed);
}

int64_t count_rows(const TokenStore& store) {
  return store.summary().documents - store.summary().remarks[Remark::further_example];
}

void write_pieces(CacheFileWriter& file, const TokenStore& store, PackingForm form, int64_t length,
                  const RowSplit& rows) {
  const Remarks& remarks = store.summary().remarks;
  const Random random(rows.seed, Purpose::validation_split);
  const auto flag_at = [&](int64_t token) { return store.ignored({token, token + 1}).front(); };
  // Plain text would have been concatenated but for the examples beside it, and must not lose its end to them.
  const bool cuts_text = form == PackingForm::best_fit && remarks.has_found_examples();
  Arrangement arrangement(file, form, length);
  Truncation truncation;
  int64_t row = -1;
  store.for_each_document([&](int64_t document, Range whole) {
    if (rows.held_out > 0) {
      if (flag_at(whole.begin) != TokenRun::continues_row) ++row;
      const bool is_held_out = std::cmp_less(random.permuted(row, count_rows(store)), rows.held_out);
      if (is_held_out != (rows.side == Side::held_out)) return;
    }
    while (cuts_text && whole.size() > length && flag_at(whole.begin) == 0) {
      arrangement.add({document, {whole.begin, whole.begin + length}});
      whole.begin += length;
    }
    const Range kept = whole.overlap({0, whole.begin + length});
    if (kept != whole) {
      ++truncation.documents;
      truncation.tokens += whole.end - kept.end;
      const bool is_emptied = std::ranges::count(store.ignored({kept.begin + 1, kept.end}), 0) == 0;
      truncation.emptied += is_emptied ? 1 : 0;
      // Every later turn of a long conversation would be one more sequence with nothing to learn.
      if (is_emptied && flag_at(whole.begin) == TokenRun::continues_row) return;
    }
    arrangement.add({document, kept});
  });
  arrangement.flush();
  file.append_one(truncation);
}

}  // namespace trainer
