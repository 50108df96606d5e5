#pragma once

#include <string>

#include "data/dataset.h"
#include "token_cache/token_store.h"

/// Decides which documents share a sequence.
namespace trainer {

/// `next_fit` fills a sequence until the next document does not fit, as data.version 1 does, and `best_fit` picks those
/// that fill it. `single` has one sequence for each document. So has `records`, and then one with no target for each
/// row that was skipped for want of a completion: their number must not tell what the rows hold. Fingerprints hold
/// these values.
enum class PackingForm { concat, next_fit, records, single, best_fit };

/// What a sequence holds of a document.
struct DocumentPiece {
  int64_t document = 0;
  Range tokens;
  int64_t opens_sequence = 1;
};

/// What became of documents longer than a sequence.
struct Truncation {
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t emptied = 0;  ///< documents left with no target
};

/// One side of a corpus of which the seed picks `held_out` rows. All documents of a row are on the same side.
struct RowSplit {
  Side side = Side::kept;
  int64_t held_out = 0;
  uint64_t seed = 0;

  /// Empty if no row is held out.
  std::string name() const;
};

/// Rows may be fewer than documents, since a conversation may make several.
int64_t count_rows(const TokenStore& store);

/// Writes the pieces of one sequence after another, and then the Truncation. Not for `concat`.
void write_pieces(CacheFileWriter& file, const TokenStore& store, PackingForm form, int64_t length,
                  const RowSplit& rows);

}  // namespace trainer
