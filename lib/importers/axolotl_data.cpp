#include <algorithm>
#include <utility>

#include "base/error.h"
#include "config/describe.h"
#include "config/spelling.h"
#include "importers/equivalents.h"

namespace trainer {
namespace {

constexpr int most_data_sets = 200;

/// One entry of datasets, test_datasets or pretraining_dataset.
struct DataSet {
  std::string prefix;  ///< of its settings' names, as in "datasets.0."
  std::vector<std::string> files;
  bool is_guessed = false;  ///< whether the files' names are
  /// How its rows are read: from a key of the data section to its value, and the settings behind that.
  std::map<std::string, std::pair<std::string, std::string>> reading;
};

Yaml scalar(const std::string& text, const std::string& key = "") {
  return {.kind = Yaml::Kind::scalar, .text = text, .quoted = true, .key = key};
}

std::vector<std::string> texts_of(const Yaml* value) {
  if (value == nullptr) return {};
  if (value->kind == Yaml::Kind::scalar) return {value->text};
  std::vector<std::string> texts;
  std::ranges::transform(value->items, std::back_inserter(texts), &Yaml::text);
  return texts;
}

/// A path is a file, a folder, a hub id, or the name of a loader for data_files.
void find_files(Translation& t, DataSet& data) {
  const std::string path = t.text(data.prefix + "path");
  const std::vector<std::string> named = texts_of(t.find(data.prefix + "data_files"));
  const std::string split = t.text(data.prefix + "split");
  if (split.find_first_of("[+") != std::string::npos) {
    t.unsupported(data.prefix + "split", "whole files are read; data.max_sequences limits a run");
  }
  const auto is_among = [](const std::string& word, const char* words) {
    return std::ranges::count(words_of(words), lower_case(word)) > 0;
  };
  std::error_code missing;
  const bool is_file = is_among(fs::path(path).extension(), ".json .jsonl .csv .tsv .txt .parquet .gz .zst");
  const bool is_on_hub = !is_file && std::ranges::count(path, '/') == 1 && path.find_first_of("./~") != 0 &&
                         !path.ends_with('/') && !fs::exists(path, missing);
  if (path.find("://") != std::string::npos) {
    t.unsupported(data.prefix + "path", "data is read from files and from the hub; download it first");
  } else if (is_on_hub) {
    const std::string revision = t.text(data.prefix + "revision");
    const std::string root = format_text("hf://datasets/{}{}{}/", path, revision.empty() ? "" : "@", revision);
    for (const std::string& name : named) data.files.push_back(root + name);
    const std::string subset = t.text(data.prefix + "name");
    data.is_guessed = named.empty();
    if (!data.is_guessed) return;
    data.files = {format_text("{}{}/{}-*.parquet", root, subset.empty() || subset == "default" ? "**" : subset,
                              split.empty() ? "train" : split.substr(0, split.find_first_of("[+")))};
  } else if (!named.empty()) {
    data.files = named;
  } else if (!path.empty()) {
    data.files = {is_file ? path : (fs::path(path) / "*").string()};
  }
}

/// A type that is a map holds a prompt of the user's own, whose fields have fixed names.
void read_own_prompt(Translation& t, DataSet& data) {
  const std::string type = data.prefix + "type.";
  const auto text = [&](const std::string& name, const std::string& otherwise) {
    return t.has_any(type + name) ? t.text(type + name) : otherwise;
  };
  const std::string format = text("format", text("no_input_format", "{instruction} {input} "));
  const std::string system = t.text(type + "system_prompt");
  const std::string written = (system.empty() ? "" : text("system_format", "{system}")) + format;
  const std::map<std::string, std::string> fields{
      {"{system}", with_doubled_braces(system)},
      {"{instruction}", "{" + text("field_instruction", "instruction") + "}"},
      {"{input}", "{" + text("field_input", "input") + "}"}};
  std::string prompt;
  for (std::string_view rest = written; !rest.empty();) {
    const auto field = std::ranges::find_if(fields, [&](const auto& entry) { return rest.starts_with(entry.first); });
    const size_t length = field != fields.end() ? field->first.size() : rest.starts_with("{{") ? 2 : 1;
    prompt += field != fields.end() ? field->second : rest.substr(0, length);
    rest.remove_prefix(length);
  }
  if (text("no_input_format", format) != format) {
    t.unsupported(type + "no_input_format", "one prompt serves all rows, and a missing field is empty");
  }
  t.unsupported(type + "field_system", "name that field in data.prompt");
  data.reading["prompt"] = {prompt, format_text("{0}*format {0}system_prompt {0}field_in*", type)};
  data.reading["completion"] = {"{" + text("field_output", "output") + "}", type + "field_output"};
}

void read_conversations(Translation& t, DataSet& data) {
  const std::string& at = data.prefix;
  const std::string chosen = t.has_any(at + "chat_template") ? at + "chat_template" : "chat_template";
  const std::string name = t.word(chosen, "tokenizer_default");
  if (name == "chatml" || name == "llama3") {
    data.reading["chat"] = {name, chosen};
  } else if (name.starts_with("tokenizer_default")) {
    data.reading["chat"] = {"auto", chosen + " " + at + "type"};
  } else {
    t.unsupported(format_text("{0} {0}_jinja", chosen),
                  "this config uses the model's own template; for another, name a .jinja file in data.chat");
  }
  if (t.config().preference) {
    t.only(at + "field_messages", "prompt conversations",
           "a pair's prompt is in prompt or conversations; rename that field");
  } else if (const std::string field = t.text(at + "field_messages"); !field.empty()) {
    data.reading["messages_field"] = {field, at + "field_messages"};
  }
  t.only(format_text("{0}message_field_role {0}message_property_mappings.role", at), "role from",
         "a message's role is in role or from");
  t.only(format_text("{0}message_field_content {0}message_property_mappings.content", at), "content value",
         "a message's text is in content or value");
  t.only(at + "field_tools", "tools", "a conversation's tools are in tools");
  t.only(format_text("{0}train_on_eos {0}train_on_eot", at), "turn", "the end of each learnt turn is learnt");
  t.only(at + "message_field_training", "weight train training loss", "a message's weight turns its loss off");
  const std::map<std::string, std::string> known_roles{{"roles_to_train", "assistant gpt"},
                                                       {"roles.assistant", "assistant gpt"},
                                                       {"roles.user", "user human"},
                                                       {"roles.system", "system"},
                                                       {"roles.tool", "tool observation"}};
  for (const auto& [setting, roles] : known_roles) {
    const auto is_known = [&](const std::string& role) { return std::ranges::count(words_of(roles), role) > 0; };
    if (std::ranges::all_of(texts_of(t.find(at + setting)), is_known))
      t.not_needed(at + setting, "it is so here already");
    t.unsupported(at + setting, "roles have OpenAI's or ShareGPT's names, and the assistant's turns are learnt");
  }
}

/// A type is a template's name and a form of rows, as in chatml.intel.
void read_pairs(Translation& t, DataSet& data) {
  const std::string setting = data.prefix + "type";
  const std::string type = t.has_any(setting + ".*") ? "" : t.word(setting);
  const std::string chat = type.substr(0, type.find('.'));
  if (chat == "chat_template") read_conversations(t, data);
  if (chat == "chatml" || chat == "llama3") data.reading["chat"] = {chat, setting};
  if (data.reading.contains("chat") && !type.ends_with(".intel")) t.not_needed(setting, "the rows' form is recognised");
  t.only(data.prefix + "field_chosen", "chosen", "a pair's answers are in chosen and rejected");
  t.only(data.prefix + "field_rejected", "rejected", "a pair's answers are in chosen and rejected");
  t.unsupported(format_text("{0} {0}.*", setting),
                "rows need chosen and rejected; data.prompt builds a prompt from other fields");
}

void find_reading(Translation& t, DataSet& data, const char* otherwise) {
  const std::string setting = data.prefix + "type";
  if (t.config().preference) return read_pairs(t, data);
  if (t.has_any(setting + ".*")) return read_own_prompt(t, data);
  const std::string type = t.word(setting, otherwise);
  if (type == "completion" || type == "pretrain") {
    const std::string field = t.first_of(format_text("{0}field {0}text_column", data.prefix));
    if (!field.empty()) data.reading["text_field"] = {t.text(field), field};
  } else if (type == "chat_template" || type == "sharegpt") {
    read_conversations(t, data);
  } else if (type == "alpaca") {
    t.not_needed(setting,
                 "its rows are recognised, and get Alpaca's prompt, or the model's chat template if it has one");
  } else if (!type.empty()) {
    t.unsupported(setting, "write that prompt in data.prompt and data.completion");
  }
  t.not_needed(setting, "the rows' form is recognised");
}

std::vector<DataSet> read_data_sets(Translation& t, const std::string& list) {
  if (t.find(list) != nullptr) t.refuse(list, "a list of maps, each with a path");
  std::vector<DataSet> sets;
  for (int i = 0; t.has_any(format_text("{}.{}.*", list, i)); ++i) {
    if (i == most_data_sets) throw InputError("{} lists more than {} data sets, which is the limit", list, i);
    DataSet data{.prefix = format_text("{}.{}.", list, i)};
    find_files(t, data);
    find_reading(t, data, list == "pretraining_dataset" ? "pretrain" : "");
    if (!data.files.empty()) sets.push_back(std::move(data));
  }
  t.not_needed(format_text("{0}.*.ds_type {0}.*.trust_remote_code", list), "the files' names say how they are read");
  t.unsupported(format_text("{0}.*.shards* {0}.*.skip {0}.*.weight", list), "every row is trained on, once an epoch");
  return sets;
}

bool read_alike(const DataSet& a, const DataSet& b) {
  return std::ranges::equal(a.reading, b.reading, [](const auto& x, const auto& y) {
    return x.first == y.first && x.second.first == y.second.first;
  });
}

/// Where the data sets are not all read alike, each entry is a map with its own settings.
void set_files(Translation& t, const std::string& key, const std::vector<DataSet>& sets, bool alike) {
  if (sets.empty()) return;
  Yaml entries{.kind = Yaml::Kind::list};
  std::string sources;
  for (const DataSet& data : sets) {
    sources += format_text(" {0}path {0}data_files {0}name {0}split {0}revision", data.prefix);
    Yaml files{.kind = Yaml::Kind::list, .key = "files"};
    for (const std::string& file : data.files) files.items.push_back(scalar(file));
    Yaml entry{.kind = Yaml::Kind::map, .items = {files}};
    for (const auto& [name, setting] : data.reading) {
      if (alike) t.set("data." + name, scalar(setting.first), setting.second);
      entry.items.push_back(scalar(setting.first, name));
      if (!alike) sources += " " + setting.second;
    }
    const std::vector<Yaml> added = alike ? files.items : std::vector{entry};
    entries.items.insert(entries.items.end(), added.begin(), added.end());
  }
  t.set(key, entries, sources, std::ranges::any_of(sets, &DataSet::is_guessed) ? "if it is stored as Parquet" : "");
}

}  // namespace

bool translate_axolotl_data(Translation& t) {
  const bool pretrains = t.has_any("pretraining_dataset.*");
  if (pretrains) t.not_needed("datasets.*", "overridden by pretraining_dataset");
  std::vector<DataSet> train = read_data_sets(t, pretrains ? "pretraining_dataset" : "datasets");
  std::vector<DataSet> test = read_data_sets(t, "test_datasets");
  std::string chat;
  for (std::vector<DataSet>* sets : {&train, &test}) {
    for (DataSet& data : *sets) {
      const auto own = data.reading.find("chat");
      if (own == data.reading.end()) continue;
      if (chat.empty()) chat = own->second.first;
      if (std::exchange(own->second.first, chat) != chat)
        t.unsupported(own->second.second, "a run has one chat template");
    }
  }
  std::vector<DataSet> all = train;
  all.insert(all.end(), test.begin(), test.end());
  const bool alike = std::ranges::all_of(all, [&](const DataSet& data) { return read_alike(data, all.front()); });
  set_files(t, "data.train", train, alike);
  set_files(t, "data.validation", test, alike);
  const double held_out = t.number("val_set_size").value_or(0);
  if (held_out >= 1) t.unsupported("val_set_size", "give data.validation a fraction, not a number of rows");
  const bool holds_out = test.empty() && held_out > 0 && held_out < 1;
  if (holds_out) t.copy("data.validation", "val_set_size");
  t.not_needed("val_set_size", "nothing is held out");
  t.not_needed("chat_template chat_template_jinja", "no data set of conversations uses it");

  carry(t, "data.sequence_length", "512");
  carry(t, "data.cache");
  t.copy_map("data.chat_variables", "chat_template_kwargs");
  const bool packs = t.is_on("sample_packing") == true;
  t.set("data.packing", packs ? "documents" : pretrains ? "concat" : "none", "sample_packing");
  if (const auto in_order = t.is_on("curriculum_sampling")) {
    t.set("data.shuffle", *in_order ? "false" : "true", "curriculum_sampling");
  }
  return holds_out || !test.empty();
}

}  // namespace trainer
