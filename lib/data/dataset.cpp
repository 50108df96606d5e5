#include "data/dataset.h"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "data/digest.h"
#include "data/example.h"
#include "data/packing.h"
#include "data/sources.h"
#include "data/token_cache.h"

namespace trainer {

Dataset::Dataset(std::shared_ptr<const Packed> corpus, const Selection& selection)
    : corpus_(std::move(corpus)),
      selection_(selection),
      size_(std::min(selection.side == Side::kept ? corpus_->size() - selection.held_out : selection.held_out,
                     selection.limit.value_or(corpus_->size()))),
      tokens_(count_tokens()) {}

int64_t Dataset::held_out_position(int64_t stretch) const {
  const Range range = even_part(corpus_->size(), selection_.held_out, stretch);
  const uint64_t draw = Random(selection_.seed, Purpose::validation_split).bits(stretch);
  return range.begin + static_cast<int64_t>(draw % range.size());
}

int64_t Dataset::position(int64_t index) const {
  if (selection_.side == Side::held_out) return held_out_position(index);
  // The held-out sequence of stretch s has position - s kept ones before it, a number that never falls as s grows.
  const auto stretches = std::views::iota(int64_t{0}, selection_.held_out);
  const auto after =
      std::ranges::partition_point(stretches, [&](int64_t s) { return held_out_position(s) - s <= index; });
  return index + static_cast<int64_t>(after - stretches.begin());
}

int64_t Dataset::count_tokens() const {
  const int64_t end = position(size_ - 1) + 1;
  int64_t held_out = 0;
  for (int64_t stretch = 0; stretch < (selection_.side == Side::kept ? end - size_ : size_); ++stretch) {
    const int64_t at = held_out_position(stretch);
    held_out += corpus_->tokens({at, at + 1});
  }
  return selection_.side == Side::kept ? corpus_->tokens({0, end}) - held_out : held_out;
}

Sequence Dataset::sequence(int64_t index) const {
  ensure(index >= 0 && index < size_, "a sequence's index is within its data set");
  return corpus_->sequence(position(index));
}

std::string Dataset::fingerprint() const {
  Digest digest;
  digest.add(corpus_->fingerprint()).add(size_).add(static_cast<int64_t>(selection_.side)).add(selection_.held_out);
  return digest.add(selection_.held_out > 0 ? static_cast<int64_t>(selection_.seed) : 0).hex();
}

bool Dataset::is_private() const { return corpus_->form() == Packed::Form::records; }

namespace {

std::string counted(int64_t count, std::string_view noun) {
  return std::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

/// The same under each of a file's names.
std::string identity_of(const fs::path& file) {
  struct stat status{};
  if (::stat(files_behind(file).front().c_str(), &status) != 0) return file.string();
  return std::format("{} {}", status.st_dev, status.st_ino);
}

/// Refuses private files whose rows would not be one record each.
void check_private_files(const std::string& key, const std::vector<fs::path>& files, TextSplit split) {
  std::set<std::string> seen;
  for (const fs::path& file : files) {
    if (split == TextSplit::none && is_plain_text(file)) {
      throw SettingError(key,
                         "has the text file {}, which has no records to protect; set data.split_text to lines or "
                         "paragraphs, or give each record a row of a .jsonl, .csv or .parquet file",
                         file.string());
    }
    if (seen.insert(identity_of(file)).second) continue;
    throw SettingError(key,
                       "has {} more than once, so its records would be protected less than epsilon says; name each "
                       "file once, and see that no globs overlap",
                       file.string());
  }
}

TokenStore open_store(const std::string& key, const std::vector<std::string>& entries, const Encoding& encoding,
                      Network network) {
  const std::vector<fs::path> files = find_data_files(key, entries, network);
  if (encoding.is_private) check_private_files(key, files, encoding.config.split_text);
  TokenStore store = cached_tokens(files, encoding);
  if (store.summary().tokens > 0) return store;
  throw SettingError(key, "is empty: {} has no text, ids or completions", list_of(entries, "and"));
}

std::shared_ptr<const Packed> pack(const std::string& key, TokenStore store, Packing packing, int64_t length) {
  const TokenStore::Summary summary = store.summary();
  if (summary.skipped > 0) log::warning("{}: skipped {} with no completion", key, counted(summary.skipped, "row"));
  const auto form = packing == Packing::concat ? Packed::Form::concat : Packed::Form::documents;
  auto corpus = std::make_shared<const Packed>(std::move(store), form, length);
  if (const auto& cut = corpus->truncation(); cut.documents > 0) {
    log::warning("{}: truncated {} of {} to {} tokens, which drops {}{}; raise data.sequence_length to keep more", key,
                 format_count(cut.documents), counted(summary.documents, "example"), length,
                 counted(cut.tokens, "token"),
                 cut.emptied > 0 ? std::format(" and leaves {} with no target", format_count(cut.emptied)) : "");
  }
  return corpus;
}

int64_t held_out_count(double fraction, int64_t sequences) {
  if (fraction <= 0) return 0;
  if (sequences < 2) {
    throw SettingError("data.validation",
                       "is {}, but data.train makes only one sequence; add data, lower "
                       "data.sequence_length, or name a validation file",
                       fraction);
  }
  return std::clamp<int64_t>(std::llround(fraction * static_cast<double>(sequences)), 1, sequences - 1);
}

/// Refuses a data set with no target, and describes any other.
std::string check(const std::string& key, const Dataset& data) {
  for (int64_t i = 0; i < data.size(); ++i) {
    if (std::ranges::max(data.sequence(i).targets) < 0) continue;
    if (data.is_private()) return std::format("{}: {}, private", key, counted(data.size(), "record"));
    return std::format("{}: {} in {}", key, counted(data.tokens(), "token"), counted(data.size(), "sequence"));
  }
  throw SettingError(key,
                     "has no token to predict among its {}; add data, or raise data.sequence_length so that "
                     "completions fit",
                     data.is_private() ? counted(data.size(), "record") : counted(data.tokens(), "token"));
}

[[noreturn]] void refuse_private_validation(std::string_view fault) {
  throw SettingError("data.validation",
                     "{}, and its loss is published without noise; name files that are public, or set it to null",
                     fault);
}

/// Under whatever name. An evaluation needs no training files, so those that are not there are passed over.
void refuse_shared_files(const DataConfig& config, const DataRequest& request) {
  std::set<std::string> private_files;
  for (const std::string& entry : config.train) {
    try {
      const Network network = request.validation_only ? Network::cache_only : request.network;
      for (const fs::path& file : find_data_files("data.train", {entry}, network))
        private_files.insert(identity_of(file));
    } catch (const InputError&) {
      if (!request.validation_only) throw;
    }
  }
  for (const fs::path& file : find_data_files("data.validation", config.validation, request.network)) {
    if (!private_files.contains(identity_of(file))) continue;
    refuse_private_validation(std::format("has {}, which is also in the private data.train", file.string()));
  }
}

DataSets open_private_data(const Encoding& encoding, const DataRequest& request) {
  const DataConfig& config = encoding.config;
  refuse_private_fraction(config);
  if (!config.validation.empty()) refuse_shared_files(config, request);
  DataSets sets{.packing = config.packing.value_or(Packing::concat)};
  std::shared_ptr<const Packed> records;
  if (!request.validation_only) {
    Encoding discreet = encoding;
    discreet.is_private = true;
    records = std::make_shared<const Packed>(open_store("data.train", config.train, discreet, request.network),
                                             Packed::Form::records, request.sequence_length);
    sets.train = Dataset(records, {.limit = config.max_sequences});
  }
  if (config.validation.empty()) return sets;
  TokenStore store = open_store("data.validation", config.validation, encoding, request.network);
  if (records && store.summary().fingerprint == records->store().summary().fingerprint) {
    refuse_private_validation("is a copy of the private data.train");
  }
  sets.validation = Dataset(pack("data.validation", std::move(store), sets.packing, request.sequence_length), {});
  return sets;
}

DataSets open_public_data(const Encoding& encoding, const DataRequest& request) {
  const DataConfig& config = encoding.config;
  DataSets sets{.packing = config.packing.value_or(Packing::concat)};
  const auto open_corpus = [&](const std::string& key, const std::vector<std::string>& entries) {
    return pack(key, open_store(key, entries, encoding, request.network), sets.packing, request.sequence_length);
  };
  if (!config.validation.empty()) sets.validation = Dataset(open_corpus("data.validation", config.validation), {});
  if (request.validation_only && config.validation_fraction <= 0) return sets;
  const auto corpus = open_corpus("data.train", config.train);
  const int64_t held_out = held_out_count(config.validation_fraction, corpus->size());
  if (held_out > 0) sets.validation = Dataset(corpus, {Side::held_out, held_out, request.seed});
  if (!request.validation_only)
    sets.train = Dataset(corpus, {Side::kept, held_out, request.seed, config.max_sequences});
  return sets;
}

}  // namespace

int64_t sequence_length(const DataConfig& config, int64_t context) {
  constexpr int64_t longest_default = 2048;
  const int64_t length = config.sequence_length.value_or(std::min(context, longest_default));
  if (length <= context) return length;
  throw SettingError("data.sequence_length", "is {}, but the model's context is {}; use that or less", length, context);
}

void refuse_private_fraction(const DataConfig& config) {
  if (config.validation_fraction > 0) refuse_private_validation("is a fraction of the private records");
}

void adopt_data(DataConfig& config, const DataConfig& recorded) {
  if (!config.packing) config.packing = recorded.packing;
  if (!config.version) config.version = recorded.version;
}

void settle_data(DataConfig& config, const DataSets& data) {
  config.packing = data.packing;
  if (!config.version) config.version = DataConfig::newest_version;
}

DataSets open_data(const DataConfig& config, const DataRequest& request) {
  ensure(request.sequence_length > 0 && request.vocabulary > 0, "the sequence length and the vocabulary are known");
  example_reader(config);  // faulty templates are refused before anything is downloaded
  const Encoding encoding{config, loaded_once(request.tokenizer), request.vocabulary};
  DataSets sets = request.is_private ? open_private_data(encoding, request) : open_public_data(encoding, request);
  std::string summary = sets.train ? check("data.train", *sets.train) : "";
  if (sets.validation) summary += (sets.train ? "; " : "") + check("data.validation", *sets.validation);
  if (!summary.empty()) log::info("{}", summary);
  return sets;
}

}  // namespace trainer
