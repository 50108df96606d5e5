#include "data/dataset.h"

#include <algorithm>

#include "base/error.h"
#include "data/packing.h"
#include "data/pairs.h"
#include "data/subset.h"
#include "token_cache/digest.h"

namespace trainer {

Dataset::Dataset(std::vector<Part> parts) : parts_(std::move(parts)) {
  for (const Part& part : parts_) {
    size_ += part.sequences->size();
    tokens_ += part.sequences->tokens();
  }
}

Sequence Dataset::sequence(int64_t index) const {
  size_t part = 0;
  while (part + 1 < parts_.size() && index >= parts_[part].sequences->size()) index -= parts_[part++].sequences->size();
  Sequence sequence = parts_[part].sequences->sequence(index);
  if (!parts_[part].has_pairs) return sequence;
  return split_pairs(std::move(sequence), parts_[part].labels_prompts);
}

std::string Dataset::fingerprint() const {
  if (parts_.size() == 1) return parts_.front().sequences->fingerprint();
  Digest digest;
  for (const Part& part : parts_) digest.add(part.sequences->fingerprint());
  return digest.hex();
}

bool Dataset::is_private() const { return parts_.front().sequences->corpus().form() == Packed::Form::records; }

std::vector<Dataset> Dataset::sources() const {
  std::vector<Dataset> sources;
  sources.reserve(parts_.size());
  for (const Part& part : parts_) sources.emplace_back(std::vector{part});
  return sources;
}

int64_t sequence_length(const DataConfig& config, int64_t context) {
  constexpr int64_t longest_default = 2048;
  const int64_t length = config.sequence_length.value_or(std::min(context, longest_default));
  if (length <= context) return length;
  throw SettingError("data.sequence_length", "is {}, but the model's context is {}; use that or less", length, context);
}

void adopt_data(DataConfig& config, const DataConfig& recorded) {
  if (!config.packing) config.packing = recorded.packing;
  if (!config.chat_date) config.chat_date = recorded.chat_date;
  if (!config.version) config.version = recorded.version;
}

void resolve_data(DataConfig& config, const DataSets& data) {
  if (!config.packing) config.packing = data.packing;
  if (!config.chat_date) config.chat_date = data.chat_date;
  if (!config.version) config.version = DataConfig::newest_version;
}

}  // namespace trainer
