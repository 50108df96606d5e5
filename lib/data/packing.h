#pragma once

#include <optional>

#include "data/dataset.h"
#include "data/document_split.h"
#include "data/pieces.h"
#include "token_cache/token_store.h"

namespace trainer {

/// A corpus laid out as sequences.
class Packed {
 public:
  using Form = PackingForm;

  /// Except for `concat`, keeps an index beside the store's files, and may take only some of its `rows`.
  Packed(TokenStore store, Form form, int64_t length, const RowSplit& rows = {});
  /// One side of a split, as `concat`.
  Packed(TokenStore store, DocumentSplit split, Side side, int64_t length);

  const TokenStore& store() const { return store_; }
  Form form() const { return form_; }
  int64_t length() const { return length_; }
  Truncation truncation() const;
  int64_t size() const { return size_; }
  Sequence sequence(int64_t index) const;
  int64_t tokens(Range sequences) const;
  /// The documents of a sequence. Not for `concat`.
  std::vector<int64_t> documents(int64_t index) const;
  std::string fingerprint() const;

 private:
  struct Start;
  static void write_starts(CacheFileWriter& starts, const CacheFile& pieces, int64_t blanks);
  Start start_of(int64_t index) const;
  std::vector<DocumentPiece> pieces_of(int64_t index) const;

  TokenStore store_;
  Form form_;
  int64_t length_;
  RowSplit rows_;
  std::optional<DocumentSplit> split_;
  Side side_ = Side::kept;
  int64_t joined_tokens_;  ///< of `concat`
  int64_t size_;
  std::optional<CacheFile> pieces_;  ///< as write_pieces leaves them
  std::optional<CacheFile> starts_;  ///< a Start for each sequence, and one for the end
};

}  // namespace trainer
