#pragma once

#include "data/dataset.h"

namespace trainer {

class Packed;

/// Some of the sequences of one packed corpus.
class Subset {
 public:
  /// The corpus is cut into `held_out` equal stretches, and the seed picks one sequence of each for validation.
  struct Selection {
    Side side = Side::kept;
    int64_t held_out = 0;
    uint64_t seed = 0;
    std::optional<int64_t> limit;
  };

  Subset(std::shared_ptr<const Packed> corpus, const Selection& selection);

  int64_t size() const { return size_; }
  int64_t tokens() const { return tokens_; }
  Sequence sequence(int64_t index) const;
  std::string fingerprint() const;
  Subset first(int64_t count) const;

  const Packed& corpus() const { return *corpus_; }
  /// Where a sequence lies in the corpus.
  int64_t position(int64_t index) const;

 private:
  int64_t held_out_position(int64_t stretch) const;
  int64_t count_tokens() const;

  std::shared_ptr<const Packed> corpus_;
  Selection selection_;
  int64_t size_;
  int64_t tokens_;
};

}  // namespace trainer
