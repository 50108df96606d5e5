#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "token_cache/token_store.h"

namespace trainer {

/// Whole documents that hold about a fraction of a corpus's tokens, and the others. Each side's documents are joined in
/// their order.
class DocumentSplit {
 public:
  /// Empty if the documents are too few and too long to come near the fraction.
  static std::optional<DocumentSplit> make(const TokenStore& store, double fraction, uint64_t seed);

  int64_t tokens(Side side) const { return side == Side::held_out ? held_out_ : total_ - held_out_; }

  /// Where a stretch of one side's tokens lies in the corpus.
  std::vector<Range> locate(Side side, Range stretch) const;

  std::vector<int64_t> held_out_documents() const;

  /// Tells it from every other split of the corpus.
  const std::string& name() const { return name_; }

 private:
  struct Entry;
  /// Tokens of one side that are neighbours in the corpus.
  struct Run {
    Range tokens;
    int64_t others_before = 0;  ///< tokens of the other side
  };

  DocumentSplit(std::string name, CacheFile index, int64_t total);
  static void write_index(CacheFileWriter& index, const TokenStore& store, double fraction, uint64_t seed);
  Run run(Side side, int64_t number) const;

  std::string name_;
  CacheFile index_;  ///< an Entry for each held-out document, and one for the corpus's end
  int64_t documents_;
  int64_t total_;
  int64_t held_out_;
};

}  // namespace trainer
