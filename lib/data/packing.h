#pragma once

#include <optional>

#include "config/sections.h"
#include "data/dataset.h"
#include "data/token_store.h"

namespace trainer {

/// A corpus laid out as sequences, in its own order.
class Packed {
 public:
  /// `records` has one sequence for each document, and then one with no target for each row that was skipped for want
  /// of a completion: their number must not tell what the rows hold.
  enum class Form { concat, documents, records };

  /// What became of documents longer than a sequence.
  struct Truncation {
    int64_t documents = 0;
    int64_t tokens = 0;
    int64_t emptied = 0;  ///< documents left with no target
  };

  /// Except for `concat`, keeps an index beside the store's files.
  Packed(TokenStore store, Form form, int64_t length);

  const TokenStore& store() const { return store_; }
  Form form() const { return form_; }
  const Truncation& truncation() const { return truncation_; }
  int64_t size() const { return size_; }
  Sequence sequence(int64_t index) const;
  int64_t tokens(Range sequences) const;
  std::string fingerprint() const;

 private:
  struct Start;
  Start start_of(int64_t index) const;
  void write_index(const fs::path& path) const;

  TokenStore store_;
  Form form_;
  int64_t length_;
  int64_t size_;
  Truncation truncation_;
  std::optional<File> index_;  ///< the Truncation, then a Start for each sequence and one for the end
};

}  // namespace trainer
