#pragma once

#include <optional>

#include "data/dataset.h"
#include "data/document_split.h"
#include "token_cache/token_store.h"

namespace trainer {

/// A corpus laid out as sequences, in its own order.
class Packed {
 public:
  /// `single` has one sequence for each document. So has `records`, and then one with no target for each row that was
  /// skipped for want of a completion: their number must not tell what the rows hold. Fingerprints hold these values.
  enum class Form { concat, documents, records, single };

  /// What became of documents longer than a sequence.
  struct Truncation {
    int64_t documents = 0;
    int64_t tokens = 0;
    int64_t emptied = 0;  ///< documents left with no target
  };

  /// Except for `concat`, keeps an index beside the store's files.
  Packed(TokenStore store, Form form, int64_t length);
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
  Range documents(int64_t index) const;
  std::string fingerprint() const;

 private:
  struct Start;
  static void write_index(CacheFileWriter& index, const TokenStore& store, Form form, int64_t length);
  Start start_of(int64_t index) const;

  TokenStore store_;
  Form form_;
  int64_t length_;
  std::optional<DocumentSplit> split_;
  Side side_ = Side::kept;
  int64_t joined_tokens_;  ///< of `concat`
  int64_t size_;
  std::optional<CacheFile> index_;  ///< a Start for each sequence and one for the end, and then the Truncation
};

}  // namespace trainer
