#include "text/tokenizer_files.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

namespace trainer::text {
namespace {

using nlohmann::json;

constexpr const char* json_name = "tokenizer.json";
constexpr const char* vocab_name = "vocab.json";
constexpr const char* merges_name = "merges.txt";
constexpr const char* sentencepiece_name = "tokenizer.model";
constexpr const char* config_name = "tokenizer_config.json";
constexpr const char* roles_name = "special_tokens_map.json";
constexpr const char* added_name = "added_tokens.json";

/// In order of preference.
constexpr std::array main_names{json_name, vocab_name, sentencepiece_name};
constexpr auto all_names =
    std::to_array<std::string_view>({json_name, vocab_name, merges_name, sentencepiece_name, config_name, roles_name,
                                     added_name, "chat_template.jinja", "additional_chat_templates/tool_use.jinja"});

constexpr int most_nesting = 64;

json parse_object(const std::string& content) {
  json root = json::parse(content, [](int depth, json::parse_event_t /*event*/, json& /*value*/) {
    if (depth > most_nesting) throw InputError("the JSON is nested more than {} deep", most_nesting);
    return true;
  });
  if (!root.is_object()) throw InputError("the JSON must be an object, not {}", root.type_name());
  for (auto item = root.begin(); item != root.end();) item = item->is_null() ? root.erase(item) : std::next(item);
  return root;
}

/// A token is written as its text or as an object.
AddedToken token_from(const json& value, int64_t id = -1) {
  if (!value.is_object()) return {.content = value.get<std::string>(), .id = id};
  return {.content = value.at("content").get<std::string>(),
          .id = id,
          .single_word = value.value("single_word", false),
          .lstrip = value.value("lstrip", false),
          .rstrip = value.value("rstrip", false),
          .normalized = value.value("normalized", !value.value("special", false))};
}

void read_roles(const json& root, Settings& settings) {
  for (const char* role :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (root.contains(role)) settings.special.push_back(token_from(root[role]));
  }
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    if (!root.contains(list)) continue;
    for (const json& token : root[list]) settings.special.push_back(token_from(token));
  }
  if (root.contains("bos_token")) settings.bos = token_from(root["bos_token"]).content;
  if (root.contains("eos_token")) settings.eos = token_from(root["eos_token"]).content;
}

/// Returns whether the config lists the added tokens, which makes the two older files beside it obsolete.
bool read_config(const json& root, Settings& settings) {
  read_roles(root, settings);
  settings.tokenizer_class = root.value("tokenizer_class", "");
  if (settings.tokenizer_class.ends_with("Fast")) settings.tokenizer_class.resize(settings.tokenizer_class.size() - 4);
  if (root.contains("add_bos_token")) settings.add_bos = root["add_bos_token"].get<bool>();
  settings.add_prefix_space = root.value("add_prefix_space", false);
  if (!root.contains("added_tokens_decoder")) return false;
  for (const auto& [key, token] : root["added_tokens_decoder"].items()) {
    int64_t id = 0;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end) {
      throw InputError("added_tokens_decoder has the key \"{}\", which is not an id", key);
    }
    settings.added.push_back(token_from(token, id));
  }
  return true;
}

void read_added(const json& root, Settings& settings) {
  for (const auto& [content, id] : root.items()) {
    const bool special = std::ranges::count(settings.special, content, &AddedToken::content) > 0;
    settings.added.push_back({.content = content, .id = id.get<int64_t>(), .normalized = !special});
  }
}

}  // namespace

std::span<const std::string_view> TokenizerFiles::names() { return all_names; }

TokenizerFiles TokenizerFiles::read(const fs::path& file_or_folder) {
  TokenizerFiles files;
  files.path_ = file_or_folder;
  if (std::error_code error; fs::is_directory(file_or_folder, error)) {
    const auto* main = std::ranges::find_if(main_names, [&](auto name) { return fs::exists(file_or_folder / name); });
    if (main == main_names.end()) {
      throw InputError("{} holds no tokenizer: it needs {}, {} with {}, or {}", file_or_folder.string(), json_name,
                       vocab_name, merges_name, sentencepiece_name);
    }
    files.path_ /= *main;
  }
  if (files.path_.filename() == merges_name) files.path_.replace_filename(vocab_name);
  files.main_ = files.path_.filename();
  std::string content = read_text(files.path_);
  if (content.starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the tokenizer; run `git lfs pull`", files.path_.string());
  }
  const auto* rank = std::ranges::find(main_names, files.main_);
  if (rank == main_names.end()) {
    const size_t first = content.find_first_not_of(" \t\r\n");
    files.main_ = first != std::string::npos && content[first] == '{' ? json_name : sentencepiece_name;
  } else {
    for (const std::string_view name : all_names) {
      // A preferred definition would take this one's place once they are saved together.
      if (std::find(main_names.begin(), rank + 1, name) != rank + 1) continue;
      const fs::path path = files.path_.parent_path() / name;
      const bool needed = name == merges_name && files.main_ == vocab_name;
      if (needed || fs::exists(path)) files.contents_[std::string(name)] = read_text(path);
    }
  }
  files.contents_[files.main_] = std::move(content);
  return files;
}

TokenizerFiles TokenizerFiles::of_bytes() {
  json root = json::parse(R"({
    "version": "1.0",
    "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": true, "normalized": false,
                      "single_word": false, "lstrip": false, "rstrip": false}],
    "normalizer": null,
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    "post_processor": null,
    "model": {"type": "BPE", "vocab": {}, "merges": []}
  })");
  root["decoder"] = root["pre_tokenizer"];
  for (int id = 0; id < 256; ++id) root["model"]["vocab"][spell_bytes(std::string(1, static_cast<char>(id)))] = id;
  TokenizerFiles files;
  files.path_ = "bytes";
  files.main_ = json_name;
  files.contents_[json_name] = root.dump(2) + "\n";
  return files;
}

Settings TokenizerFiles::settings() const {
  Settings settings;
  const auto with = [&](const char* name, const auto& read) {
    if (!contents_.contains(name)) return;
    try {
      read(parse_object(contents_.at(name)), settings);
    } catch (const std::exception& error) {
      const std::string_view message = error.what();
      throw InputError("{}: {}", (path_.parent_path() / name).string(),
                       message.substr(message.starts_with("[json") ? message.find(' ') + 1 : 0));
    }
  };
  bool complete = false;
  with(config_name, [&](const json& root, Settings& result) { complete = read_config(root, result); });
  if (!complete) {
    with(roles_name, read_roles);
    with(added_name, read_added);
  }
  std::ranges::stable_sort(settings.added, {}, &AddedToken::id);
  return settings;
}

Definition TokenizerFiles::definition(const Settings& settings) const {
  const std::string& content = contents_.at(main_);
  if (main_ == json_name) return read_tokenizer_json(content);
  if (main_ == vocab_name) return read_vocab_and_merges(content, contents_.at(merges_name), settings);
  return read_sentencepiece(content, settings);
}

void TokenizerFiles::list_added(std::span<const AddedToken> tokens) {
  const auto edit = [&](const char* name, const auto& add) {
    json root = contents_.contains(name) ? json::parse(contents_.at(name)) : json::object();
    for (const AddedToken& token : tokens) {
      add(root, token,
          json{{"content", token.content},
               {"special", !token.normalized},
               {"normalized", token.normalized},
               {"single_word", token.single_word},
               {"lstrip", token.lstrip},
               {"rstrip", token.rstrip}});
    }
    contents_[name] = root.dump(2) + "\n";
  };
  if (main_ == json_name) {
    edit(json_name, [](json& root, const AddedToken& token, json entry) {
      json& listed = root["added_tokens"];
      const auto is_same = [&](const json& other) { return other.at("content") == token.content; };
      entry["id"] = token.id;
      if (std::none_of(listed.begin(), listed.end(), is_same)) listed.push_back(entry);
    });
  }
  if (contents_.contains(config_name) && parse_object(contents_.at(config_name)).contains("added_tokens_decoder")) {
    edit(config_name, [](json& root, const AddedToken& token, const json& entry) {
      root["added_tokens_decoder"].emplace(std::to_string(token.id), entry);
    });
  } else if (main_ != json_name) {
    edit(added_name,
         [](json& root, const AddedToken& token, const json& /*entry*/) { root[token.content] = token.id; });
    edit(config_name, [](json& root, const AddedToken& token, const json& /*entry*/) {
      if (!token.normalized) root["additional_special_tokens"].push_back(token.content);
    });
  }
}

std::string TokenizerFiles::fingerprint() const {
  std::string summary;
  const auto hash = [](std::string_view content) {
    const XXH128_hash_t value = XXH3_128bits(content.data(), content.size());
    return format_text("{:016x}{:016x}", value.high64, value.low64);
  };
  for (const auto& [name, content] : contents_) summary += name + hash(content);
  return hash(summary);
}

void TokenizerFiles::save(const fs::path& folder, std::optional<std::string_view> bos,
                          std::optional<std::string_view> eos) const {
  for (const auto& [name, content] : contents_) {
    fs::create_directories((folder / name).parent_path());
    write_atomically(folder / name, content);
  }
  json config = contents_.contains(config_name) ? parse_object(contents_.at(config_name)) : json::object();
  if (config.contains("tokenizer_class")) return;
  config["tokenizer_class"] = main_ == json_name    ? "PreTrainedTokenizerFast"
                              : main_ == vocab_name ? "GPT2Tokenizer"
                                                    : "LlamaTokenizer";
  if (eos) config.emplace("eos_token", *eos);
  if (bos) config.emplace("bos_token", *bos);
  config.emplace("add_bos_token", bos.has_value());
  config.emplace("clean_up_tokenization_spaces", false);
  write_atomically(folder / config_name, config.dump(2) + "\n");
}

}  // namespace trainer::text
