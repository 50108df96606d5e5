#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "config/sections.h"
#include "hub/repository.h"
#include "text/tokenizer.h"

namespace trainer {

struct Sequence {
  std::vector<int32_t> tokens;   ///< at least one, at most sequence_length
  std::vector<int32_t> targets;  ///< targets[i]: the token that position i must predict, or -1; all may be -1
  std::vector<int32_t> starts;   ///< offsets where attention and positions start afresh; always begins with 0
  /// For preference pairs, the length of each one's prompt. Pair i is parts 2i and 2i + 1 of `starts`: the prompt with
  /// the chosen answer, then the prompt's last token with the rejected one. The second goes on from the first's prompt.
  std::vector<int32_t> prompts;
};

class Packed;

/// The two sides of a corpus of which a part is held out for validation.
enum class Side { kept, held_out };

/// Sequences read from the token cache on demand. Copies are cheap, and threads may share one.
class Dataset {
 public:
  /// Which of a corpus's sequences a data set holds. The corpus is cut into `held_out` equal stretches, and the seed
  /// picks one sequence of each for validation.
  struct Selection {
    Side side = Side::kept;
    int64_t held_out = 0;
    uint64_t seed = 0;
    std::optional<int64_t> limit;
  };

  Dataset(std::shared_ptr<const Packed> corpus, const Selection& selection);

  int64_t size() const { return size_; }
  Sequence sequence(int64_t index) const;

  /// The input tokens of all sequences.
  int64_t tokens() const { return tokens_; }

  /// Of the content, not of paths or times.
  std::string fingerprint() const;

  /// Whether each sequence is a private record. Of such data, nothing but `size` may be logged or written to a run.
  bool is_private() const;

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

struct DataSets {
  std::optional<Dataset> train;
  std::optional<Dataset> validation;
  Packing packing = Packing::concat;  ///< data.packing, or what auto came to
};

struct DataRequest {
  int64_t sequence_length = 0;
  int64_t vocabulary = 0;
  uint64_t seed = 0;
  std::function<Tokenizer()> tokenizer;  ///< called at most once, on any thread, and only if some row holds text
  bool validation_only = false;
  Network network = Network::allowed;  ///< cache_only suits a rank that comes after the one that downloads
  bool is_private = false;             ///< data.train holds private records, and data.validation must hold none of them
  fs::path output;                     ///< of the run, whose files the data's globs must not match; may be empty
};

/// data.sequence_length, or its default, for a model that takes `context` tokens. A longer one is a SettingError.
int64_t sequence_length(const DataConfig& config, int64_t context);

/// For private data: a fraction in data.validation is a SettingError.
void refuse_private_fraction(const DataConfig& config);

/// Gives `config` the packing and the version of a recorded run, where it leaves them open.
void adopt_data(DataConfig& config, const DataConfig& recorded);

/// Fills in what `config` left open when `data` was opened with it.
void resolve_data(DataConfig& config, const DataSets& data);

/// Builds the token cache if need be, and logs a summary. A data set that is returned has at least one target.
DataSets open_data(const DataConfig& config, const DataRequest& request);

/// For the data's owner, never for a run: says how many private records are cut or skipped.
void log_private_losses(const DataSets& data);

/// The same, after checking all of the cached tokens.
void inspect_data(const DataSets& data);

}  // namespace trainer
