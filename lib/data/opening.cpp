#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "data/dataset.h"
#include "data/overlap.h"
#include "data/packing.h"
#include "data/split_files.h"
#include "examples/example.h"
#include "token_cache/token_cache.h"

// From the data section to its two data sets.
namespace trainer {
namespace {

constexpr const char* train_key = "data.train";
constexpr const char* validation_key = "data.validation";

TokenStore open_store(const char* key, const std::vector<fs::path>& files, const Encoding& encoding) {
  TokenStore store = cached_tokens(files, encoding);
  if (store.summary().tokens > 0) return store;
  const DataConfig& config = encoding.config;
  throw SettingError(key, "is empty: {} has no text, ids or completions",
                     list_of(std::string_view(key) == train_key ? config.train : config.validation, "and"));
}

/// What auto comes to. Without `store`, by the settings alone.
Packing packing_for(const DataConfig& config, const std::optional<TokenStore>& store, int64_t length) {
  if (config.packing) return *config.packing;
  bool has_examples = config.prompt || is_chat(config) || (store && store->summary().ignored > 0);
  // Such a template may as well join the fields of an article, which must not lose its end.
  if (config.completion && !config.prompt) has_examples = !store || store->summary().longest <= length;
  return has_examples ? Packing::documents : Packing::concat;
}

/// Says what is not learnt as the files have it.
void log_losses(const char* key, const Packed& corpus) {
  const TokenStore::Summary& summary = corpus.store().summary();
  summary.remarks.log(key);
  const Packed::Truncation cut = corpus.truncation();
  if (cut.documents == 0) return;
  log::warning("{}: truncated {} of {} to {} tokens, which drops {}{}; raise data.sequence_length to keep more", key,
               format_count(cut.documents),
               counted(summary.documents, corpus.form() == Packed::Form::records ? "record" : "example"),
               corpus.length(), counted(cut.tokens, "token"),
               cut.emptied > 0 ? format_text(" and leaves {} with no target", format_count(cut.emptied)) : "");
}

std::shared_ptr<const Packed> pack(const char* key, const TokenStore& store, Packing packing, int64_t length) {
  const auto form = packing == Packing::concat      ? Packed::Form::concat
                    : packing == Packing::documents ? Packed::Form::documents
                                                    : Packed::Form::single;
  auto corpus = std::make_shared<const Packed>(store, form, length);
  log_losses(key, *corpus);
  return corpus;
}

void warn_of_copies(const Overlap& overlap) {
  if (overlap.shared == 0) return;
  log::warning("data.validation: data.train has a copy of {} of its {}, so its loss is too low; remove the duplicates",
               format_count(overlap.shared), counted(overlap.documents, "document"));
}

void hold_out_documents(DataSets& sets, const TokenStore& store, const DocumentSplit& split, const DataConfig& config,
                        int64_t length) {
  sets.validation = Dataset(std::make_shared<const Packed>(store, split, Side::held_out, length), {});
  sets.train =
      Dataset(std::make_shared<const Packed>(store, split, Side::kept, length), {.limit = config.max_sequences});
  warn_of_copies(overlap_within(store, split.name(), [&] { return split.held_out_documents(); }));
}

void hold_out_sequences(DataSets& sets, const std::shared_ptr<const Packed>& corpus, const DataConfig& config,
                        uint64_t seed) {
  const double fraction = config.validation_fraction;
  if (corpus->size() < 2) {
    throw SettingError(validation_key,
                       "is {}, but data.train makes only one sequence; add data, lower "
                       "data.sequence_length, or name a validation file",
                       fraction);
  }
  const int64_t held_out =
      std::clamp<int64_t>(std::llround(fraction * static_cast<double>(corpus->size())), 1, corpus->size() - 1);
  const Dataset& validation = sets.validation.emplace(corpus, Dataset::Selection{Side::held_out, held_out, seed});
  sets.train = Dataset(corpus, {Side::kept, held_out, seed, config.max_sequences});
  if (corpus->form() != Packed::Form::concat) {
    return warn_of_copies(overlap_within(corpus->store(), validation.fingerprint(), [&] {
      std::vector<int64_t> documents;
      for (int64_t i = 0; i < held_out; ++i) {
        const Range range = corpus->documents(validation.position(i));
        for (int64_t document = range.begin; document < range.end; ++document) documents.push_back(document);
      }
      return documents;
    }));
  }
  if (config.is_version_1()) return;
  log::info("data.validation: with {}, no whole ones make up {} of the tokens, so stretches of them are held out.",
            counted(corpus->store().summary().documents, "document"), fraction);
}

DataSets open_public_data(const Encoding& encoding, const SplitFiles& files, const DataRequest& request) {
  const DataConfig& config = encoding.config;
  const int64_t length = request.sequence_length;
  std::optional<TokenStore> validation;
  std::optional<TokenStore> train;
  if (!files.validation.empty()) validation = open_store(validation_key, files.validation, encoding);
  if (!request.validation_only || config.validation_fraction > 0) train = open_store(train_key, files.train, encoding);

  DataSets sets{.packing = packing_for(config, train ? train : validation, length)};
  if (validation) sets.validation = Dataset(pack(validation_key, *validation, sets.packing, length), {});
  if (!train) return sets;
  if (validation && !files.are_shared) warn_of_copies(overlap_of(*train, *validation));
  const auto corpus = pack(train_key, *train, sets.packing, length);
  if (config.validation_fraction <= 0) {
    sets.train = Dataset(corpus, {.limit = config.max_sequences});
    return sets;
  }
  // The other packings never cut a document, so their sequences are whole documents already.
  const bool by_documents = sets.packing == Packing::concat && !config.is_version_1();
  if (const auto split =
          by_documents ? DocumentSplit::make(*train, config.validation_fraction, request.seed) : std::nullopt) {
    hold_out_documents(sets, *train, *split, config, length);
  } else {
    hold_out_sequences(sets, corpus, config, request.seed);
  }
  if (request.validation_only) sets.train.reset();
  return sets;
}

void refuse_private_rows(const TokenStore& records, const TokenStore& validation, const DataConfig& config) {
  if (records.summary().fingerprint == validation.summary().fingerprint) {
    refuse_private_validation("is a copy of the private data.train");
  }
  const Overlap overlap = overlap_of(records, validation);
  if (overlap.shared == 0) return;
  // A run of version 1 may have spent its budget with this validation data, and cannot resume with any other.
  if (config.is_version_1()) {
    return log::warning("data.validation has private records of data.train, which the guarantee does not cover");
  }
  refuse_private_validation(format_text("shares {} of its {} with the private data.train, the first being number {}",
                                        format_count(overlap.shared), counted(overlap.documents, "row"),
                                        overlap.first + 1));
}

DataSets open_private_data(const Encoding& encoding, const SplitFiles& files, const DataRequest& request) {
  const DataConfig& config = encoding.config;
  Encoding discreet = encoding;
  discreet.is_private = true;
  std::optional<TokenStore> records;
  std::optional<TokenStore> validation;
  // An evaluation needs no records, but is checked against those that it can find.
  if (!files.train.empty()) records = open_store(train_key, files.train, discreet);
  if (!files.validation.empty()) validation = open_store(validation_key, files.validation, encoding);
  if (records && validation) refuse_private_rows(*records, *validation, config);

  DataSets sets{.packing = packing_for(config, validation, request.sequence_length)};
  if (validation)
    sets.validation = Dataset(pack(validation_key, *validation, sets.packing, request.sequence_length), {});
  if (request.validation_only) return sets;
  sets.train = Dataset(std::make_shared<const Packed>(*records, Packed::Form::records, request.sequence_length),
                       {.limit = config.max_sequences});
  return sets;
}

/// Refuses a data set with no target, and describes any other.
std::string check(const char* key, const Dataset& data) {
  for (int64_t i = 0; i < data.size(); ++i) {
    if (std::ranges::max(data.sequence(i).targets) < 0) continue;
    if (data.is_private()) return format_text("{}: {}, private", key, counted(data.size(), "record"));
    return format_text("{}: {} in {}", key, counted(data.tokens(), "token"), counted(data.size(), "sequence"));
  }
  throw SettingError(key,
                     "has no token to predict among its {}; add data, or raise data.sequence_length so that "
                     "completions fit",
                     data.is_private() ? counted(data.size(), "record") : counted(data.tokens(), "token"));
}

void warn_of_idle_settings(const DataConfig& config, const SplitFiles& files) {
  const DataConfig defaults;
  if (config.text_field != defaults.text_field && (config.completion || is_chat(config))) {
    log::warning("data.text_field has no effect, since the templates say which fields are read");
  }
  if (config.messages_field != defaults.messages_field && !is_chat(config)) {
    log::warning("data.messages_field has no effect without data.chat or a role's template");
  }
  const auto is_text = [&](const fs::path& file) { return is_plain_text(file, config); };
  if (config.split_text != defaults.split_text && !files.train.empty() && std::ranges::none_of(files.train, is_text) &&
      std::ranges::none_of(files.validation, is_text)) {
    log::warning("data.split_text has no effect, since it splits only text files and the data has none");
  }
}

}  // namespace

DataSets open_data(const DataConfig& config, const DataRequest& request) {
  ensure(request.sequence_length > 0 && request.vocabulary > 0, "the sequence length and the vocabulary are known");
  example_reader(config);  // faulty templates are refused before anything is downloaded
  if (request.is_private) refuse_private_fraction(config);
  const SplitFiles files = find_split_files(config, request);
  warn_of_idle_settings(config, files);
  const auto tokenizer = loaded_once([load = request.tokenizer] {
    Tokenizer loaded = load();
    if (!loaded.bos_dispute().empty()) log::warning("{}", loaded.bos_dispute());
    return loaded;
  });
  const Encoding encoding{config, tokenizer, request.vocabulary, files.train};
  DataSets sets = (request.is_private ? open_private_data : open_public_data)(encoding, files, request);
  std::string summary = sets.train ? check(train_key, *sets.train) : "";
  if (sets.validation) summary += (sets.train ? "; " : "") + check(validation_key, *sets.validation);
  if (!summary.empty()) log::info("{}", summary);
  return sets;
}

void log_private_losses(const DataSets& data) {
  if (data.train && data.train->is_private()) log_losses(train_key, data.train->corpus());
}

void inspect_data(const DataSets& data) {
  for (const auto* set : {&data.train, &data.validation}) {
    if (*set) (*set)->corpus().store().verify();
  }
  log_private_losses(data);
}

}  // namespace trainer
