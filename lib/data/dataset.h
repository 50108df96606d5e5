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

class Subset;

/// The two sides of a corpus of which a part is held out for validation.
enum class Side { kept, held_out };

/// Sequences read from the token cache on demand: those of one source after another. Copies are cheap, and threads may
/// share one.
class Dataset {
 public:
  struct Part {
    std::shared_ptr<const Subset> sequences;
    std::string name;
    std::optional<double> share;  ///< of the training tokens, if the sources have weights
    bool has_pairs = false;       ///< as in DataConfig
    bool labels_prompts = false;
  };

  explicit Dataset(std::vector<Part> parts);

  int64_t size() const { return size_; }
  Sequence sequence(int64_t index) const;

  /// The input tokens of all sequences.
  int64_t tokens() const { return tokens_; }

  /// Of the content, not of paths or times.
  std::string fingerprint() const;

  /// Whether each sequence is a private record. Of such data, nothing but `size` may be logged or written to a run.
  bool is_private() const;

  const std::vector<Part>& parts() const { return parts_; }
  /// Each source on its own.
  std::vector<Dataset> sources() const;
  /// That of its first source, which is by default the source's first path.
  const std::string& name() const { return parts_.front().name; }

 private:
  std::vector<Part> parts_;
  int64_t size_ = 0;
  int64_t tokens_ = 0;
};

struct DataSets {
  std::optional<Dataset> train;
  std::optional<Dataset> validation;
  std::optional<Packing> packing;    ///< data.packing, or what auto came to if that is one for the whole run
  std::optional<int64_t> chat_date;  ///< if a chat template asked for the date
  bool has_conversations = false;    ///< whether a chat template wrote some of the training rows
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

/// For private data: a fraction in data.validation, or a source with a weight, is a SettingError.
void refuse_private_settings(const DataConfig& config);

/// Gives `config` the packing, the date and the version of a recorded run, where it leaves them open.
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
