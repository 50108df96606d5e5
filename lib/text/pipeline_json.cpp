// Reads tokenizer.json, and vocab.json with merges.txt, into a Pipeline.

#include <simdjson.h>

#include <algorithm>

#include "text/pipeline.h"
#include "text/unicode.h"

namespace trainer::text {
namespace {

using simdjson::dom::array;
using simdjson::dom::element;
using simdjson::dom::object;

constexpr size_t most_steps = 64;

template <class T>
T as(element value, std::string_view what) {
  T result;
  if (value.get(result) == simdjson::SUCCESS) return result;
  throw InputError("{} has the wrong type: {:.60}", what, simdjson::minify(value));
}

/// Nothing if the key is absent or null.
template <class T>
std::optional<T> maybe(element parent, std::string_view key) {
  element value;
  if (parent[key].get(value) != simdjson::SUCCESS || value.is_null()) return std::nullopt;
  return as<T>(value, key);
}

template <class T = std::string_view>
T field(element parent, std::string_view key) {
  if (const auto value = maybe<T>(parent, key)) return *value;
  throw InputError("\"{}\" is missing from {:.60}", key, simdjson::minify(parent));
}

bool flag(element parent, std::string_view key, bool otherwise = false) {
  return maybe<bool>(parent, key).value_or(otherwise);
}

[[noreturn]] void refuse(std::string_view what, std::string_view name, std::string_view supported) {
  throw InputError("the {} \"{}\" is not supported; use a tokenizer with {}", what, name, supported);
}

std::string one_character(std::string_view text, std::string_view what) {
  if (text.empty() || text.size() != char_size(text[0])) refuse(what, text, "a single character there");
  return std::string(text);
}

element parse(simdjson::dom::parser& parser, const std::string& json) {
  element root;
  if (const auto error = parser.parse(json).get(root)) {
    throw InputError("not valid JSON ({}); download or save it again", simdjson::error_message(error));
  }
  return root;
}

/// A step, or the steps that a Sequence lists under `list_key`.
std::vector<element> flatten(std::optional<element> step, std::string_view list_key) {
  if (!step) return {};
  if (field(*step, "type") != "Sequence") return {*step};
  std::vector<element> steps;
  for (const element inner : field<array>(*step, list_key)) {
    for (const element leaf : flatten(inner, list_key)) steps.push_back(leaf);
    if (steps.size() > most_steps) throw InputError("\"{}\" lists more than {} steps", list_key, most_steps);
  }
  return steps;
}

step::Normalizer read_normalizer(element step) {
  const std::string_view type = field(step, "type");
  if (type == "NFC") return step::Nfc{};
  if (type == "Prepend") return step::Prepend{std::string(field(step, "prepend"))};
  if (type != "Replace") refuse("normalizer", type, "NFC, Prepend or Replace");
  const auto pattern = maybe<std::string_view>(field<element>(step, "pattern"), "String");
  if (!pattern) refuse("Replace pattern", "Regex", "a String there");
  return step::Replace{one_character(*pattern, "Replace pattern"),
                       one_character(field(step, "content"), "Replace content")};
}

/// "always", "first" or "never". Older files have only add_prefix_space.
std::string_view prepend_scheme(element step) {
  if (!flag(step, "add_prefix_space", true)) return "never";
  const auto scheme = maybe<std::string_view>(step, "prepend_scheme").value_or("always");
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    refuse("prepend_scheme", scheme, "always, first or never");
  }
  return scheme;
}

step::Splitter read_split(element step) {
  const auto given = field<element>(step, "pattern");
  const auto behavior = maybe<std::string_view>(step, "behavior").value_or("");
  const auto source = maybe<std::string_view>(given, "Regex");
  if (!source) {
    const bool after = behavior == "MergedWithPrevious";
    if (!after && behavior != "MergedWithNext")
      refuse("Split behavior", behavior, "a Regex, or MergedWithPrevious or MergedWithNext for a String");
    if (flag(step, "invert")) refuse("Split option", "invert", "that option off for a String");
    return step::SplitAt{one_character(field(given, "String"), "Split pattern"), after};
  }
  if (behavior == "Isolated" && (source == "[0-9]" || source == "[0-9][0-9][0-9]"))
    return step::DigitGroups{static_cast<size_t>(std::ranges::count(*source, '['))};
  WordPattern pattern(*source);
  // A known pattern matches all text, so removing what it does not match removes nothing.
  const bool keeps_matches = behavior == "Removed" && flag(step, "invert") && pattern.is_known();
  if (behavior != "Isolated" && !keeps_matches) refuse("Split behavior", behavior, "Isolated");
  return pattern;
}

void add_splitters(element step, std::vector<step::Splitter>& splitters, BpeOptions& options) {
  const std::string_view type = field(step, "type");
  const bool follows_bytes = options.byte_level;
  if (type == "ByteLevel") {
    options.byte_level = true;
    if (flag(step, "add_prefix_space")) splitters.emplace_back(step::EnsurePrefix{" "});
    if (flag(step, "use_regex", true)) splitters.emplace_back(WordPattern(gpt2_pattern));
  } else if (type == "Metaspace") {
    const std::string mark = one_character(field(step, "replacement"), "Metaspace replacement");
    const std::string_view scheme = prepend_scheme(step);
    splitters.emplace_back(step::Replace{" ", mark});
    if (scheme != "never") splitters.emplace_back(step::EnsurePrefix{mark, scheme == "first"});
    if (flag(step, "split", true)) splitters.emplace_back(step::SplitAt{mark});
  } else if (type == "Digits") {
    splitters.emplace_back(step::Runs{is_numeric, flag(step, "individual_digits"), follows_bytes});
    options.cuts_characters = follows_bytes;
  } else if (type == "Punctuation") {
    const auto behavior = maybe<std::string_view>(step, "behavior").value_or("Isolated");
    if (behavior != "Isolated" && behavior != "Contiguous")
      refuse("Punctuation behavior", behavior, "Isolated or Contiguous");
    splitters.emplace_back(step::Runs{is_punctuation, behavior == "Isolated"});
  } else if (type == "Split") {
    splitters.emplace_back(read_split(step));
  } else {
    refuse("pre-tokenizer", type, "ByteLevel, Split, Digits, Punctuation or Metaspace");
  }
  const bool takes_bytes =
      type == "Digits" || (type == "Split" && std::holds_alternative<step::DigitGroups>(splitters.back()));
  if (follows_bytes && !takes_bytes) refuse("pre-tokenizer", type, "no step after ByteLevel but those for digits");
}

void read_decoder(element step, Pipeline::Steps& steps) {
  const std::string_view type = field(step, "type");
  if (type == "Metaspace") {
    steps.space_mark = field(step, "replacement");
    steps.strips_first_space = prepend_scheme(step) != "never";
  } else if (type == "Replace" && field(step, "content") == " ") {
    steps.space_mark = field(field<element>(step, "pattern"), "String");
  } else if (type == "Strip" && field(step, "content") == " ") {
    steps.strips_first_space = field<int64_t>(step, "start") > 0;
  } else if (type != "ByteLevel" && type != "ByteFallback" && type != "Fuse") {
    refuse("decoder", type, "ByteLevel, Metaspace, ByteFallback, Fuse, or Replace and Strip of a space");
  }
}

void read_post_processor(element step, Definition& definition) {
  const std::string_view type = field(step, "type");
  if (type == "ByteLevel") return;
  if (type != "TemplateProcessing") refuse("post-processor", type, "ByteLevel or TemplateProcessing");
  std::optional<std::string>* role = &definition.bos;
  for (const element item : field<array>(step, "single")) {
    const auto special = maybe<element>(item, "SpecialToken");
    if (!special) {
      role = &definition.eos;
      continue;
    }
    const auto entry = field<element>(field<element>(step, "special_tokens"), field(*special, "id"));
    for (const element token : field<array>(entry, "tokens")) {
      const auto text = as<std::string_view>(token, "a template's token");
      if (*role) refuse("template's second token", text, "at most one token on each side of the text");
      *role = text;
    }
  }
}

Vocabulary read_vocabulary(object tokens) {
  Vocabulary vocabulary;
  for (const auto [token, id] : tokens) vocabulary.add(token, as<int64_t>(id, "a token's id"));
  if (vocabulary.size() == 0) throw InputError("the vocabulary is empty");
  return vocabulary;
}

MergeRule split_rule(std::string_view rule, size_t index) {
  const size_t space = rule.find(' ');
  if (std::ranges::count(rule, ' ') != 1) {
    throw InputError("merge {} is \"{:.60}\"; it must be two tokens with a space between them", index + 1, rule);
  }
  return {rule.substr(0, space), rule.substr(space + 1)};
}

Bpe read_model(element model, BpeOptions options) {
  // The oldest files name no type.
  const auto type = maybe<std::string_view>(model, "type").value_or("BPE");
  if (type != "BPE") refuse("model", type, "a BPE model");
  if (maybe<double>(model, "dropout").value_or(0) != 0) refuse("BPE option", "dropout", "dropout set to null");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!maybe<std::string_view>(model, key).value_or("").empty()) refuse("BPE option", key, "that option empty");
  }
  options.byte_fallback = flag(model, "byte_fallback");
  options.ignore_merges = flag(model, "ignore_merges");
  options.fuse_unknown = flag(model, "fuse_unk");
  options.unknown = maybe<std::string_view>(model, "unk_token");
  std::vector<MergeRule> rules;
  for (const element rule : field<array>(model, "merges")) {
    if (!rule.is_array()) {
      rules.push_back(split_rule(as<std::string_view>(rule, "a merge"), rules.size()));
    } else if (array(rule).size() != 2 || rule.at(0).get(rules.emplace_back()[0]) || rule.at(1).get(rules.back()[1])) {
      throw InputError("the merge {:.60} must be a pair of tokens", simdjson::minify(rule));
    }
  }
  return {read_vocabulary(field<object>(model, "vocab")), rules, std::move(options)};
}

}  // namespace

Definition read_tokenizer_json(const std::string& json) {
  simdjson::dom::parser parser;
  const element root = parse(parser, json);
  const auto steps_of = [&](const char* key, const char* list) { return flatten(maybe<element>(root, key), list); };
  Definition definition;
  Pipeline::Steps steps;
  BpeOptions options;
  for (const element step : steps_of("normalizer", "normalizers")) steps.normalizers.push_back(read_normalizer(step));
  for (const element step : steps_of("pre_tokenizer", "pretokenizers")) add_splitters(step, steps.splitters, options);
  for (const element step : steps_of("post_processor", "processors")) read_post_processor(step, definition);
  for (const element step : steps_of("decoder", "decoders")) read_decoder(step, steps);
  if (const auto added = maybe<array>(root, "added_tokens")) {
    // Hugging Face tokenizers numbers these in order, whatever ids the file states.
    for (const element token : *added) {
      definition.added.push_back({.content = std::string(field(token, "content")),
                                  .single_word = flag(token, "single_word"),
                                  .lstrip = flag(token, "lstrip"),
                                  .rstrip = flag(token, "rstrip"),
                                  .normalized = flag(token, "normalized", !flag(token, "special"))});
    }
  }
  definition.codec = std::make_unique<Pipeline>(std::move(steps), read_model(field<element>(root, "model"), options));
  return definition;
}

Definition read_vocab_and_merges(const std::string& vocab_json, std::string_view merges, const Settings& settings) {
  const std::string& kind = settings.tokenizer_class;
  const bool is_qwen = kind == "Qwen2Tokenizer";
  const bool composes = is_qwen || kind == "GPTNeoXTokenizer";
  if (!composes && !kind.empty() && kind != "GPT2Tokenizer" && kind != "CodeGenTokenizer") {
    refuse("tokenizer_class", kind,
           "a tokenizer.json, or the class GPT2Tokenizer, CodeGenTokenizer, GPTNeoXTokenizer or Qwen2Tokenizer");
  }
  Pipeline::Steps steps;
  if (composes) steps.normalizers.emplace_back(step::Nfc{});
  if (is_qwen) steps.splitters.emplace_back(WordPattern(qwen_pattern));
  if (settings.add_prefix_space) steps.splitters.emplace_back(step::EnsurePrefix{" "});
  if (!is_qwen) steps.splitters.emplace_back(WordPattern(gpt2_pattern));

  if (find_invalid_utf8(merges) != std::string_view::npos) throw InputError("merges.txt is not valid UTF-8");
  std::vector<MergeRule> rules;
  for (size_t at = 0, end = 0; at < merges.size(); at = end + 1) {
    end = std::min(merges.find('\n', at), merges.size());
    std::string_view line = merges.substr(at, end - at);
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!line.empty() && !(at == 0 && line.starts_with("#version"))) rules.push_back(split_rule(line, rules.size()));
  }
  simdjson::dom::parser parser;
  Bpe bpe(read_vocabulary(as<object>(parse(parser, vocab_json), "the vocabulary")), rules, {.byte_level = true});

  Definition definition{.eos = "<|endoftext|>"};
  if (settings.add_bos.value_or(false)) definition.bos = settings.bos.value_or("<|endoftext|>");
  if (!settings.eos) definition.added.push_back({.content = "<|endoftext|>"});
  definition.codec = std::make_unique<Pipeline>(std::move(steps), std::move(bpe));
  return definition;
}

}  // namespace trainer::text
