#include "config/layers.h"

#include "config/options.h"

namespace trainer {
namespace {

constexpr size_t longest_chain = 32;

bool is_section(std::string_view key) {
  return !key.empty() && std::ranges::any_of(all_options(), [&](const Option& o) { return section_of(o.key) == key; });
}

std::string_view last_part(std::string_view key) { return key.substr(key.rfind('.') + 1); }

/// Lays one file, or one --set, over the settings.
class Layer {
 public:
  /// `file` is empty for --set.
  Layer(Settings& settings, std::string file) : settings_(settings), file_(std::move(file)) {}

  void apply(const std::string& key, const Yaml& value) {
    const std::string origin = origin_of(value);
    if (const auto [first, fresh] = lines_.emplace(key, value.line); !fresh) {
      throw InputError("{}: {} is given twice, first on line {}; keep one", origin, key, first->second);
    }
    const Option* option = find_option(key);
    if (value.kind == Yaml::Kind::null && !value.spelt) refuse_blank(key, option, origin);
    if (option != nullptr && value.kind == Yaml::Kind::null) {
      settings_.erase(key);
    } else if (option != nullptr) {
      set(key, value);
    } else if (is_section(key)) {
      apply_section(key, value);
    } else if (key != "extends" || file_.empty()) {
      throw UnknownKey(format_text("{}: unknown key {}", origin, yaml_scalar(key.substr(0, 80))), key);
    }
  }

  std::string origin_of(const Yaml& value) const {
    return file_.empty() ? "--set" : format_text("{}:{}", file_, value.line);
  }

 private:
  /// Such a line is unfinished, or its keys are commented out. To take it for null would turn off privacy, for one.
  static void refuse_blank(const std::string& key, const Option* option, const std::string& origin) {
    if (option != nullptr || key == "extends") {
      throw InputError("{}: {} has no value; give it {}, write null for its default, or remove it", origin, key,
                       option != nullptr ? option->type.expects : "a file");
    }
    if (!is_section(key)) return;
    throw InputError("{0}: {1} has no value; give it keys, or write {1}: null to do without the section", origin, key);
  }

  void apply_section(const std::string& section, const Yaml& value) {
    if (value.kind == Yaml::Kind::null) {
      std::erase_if(settings_, [&](const auto& s) { return s.first == section || section_of(s.first) == section; });
      return;
    }
    if (value.kind != Yaml::Kind::map) {
      const auto first = std::ranges::find(all_options(), section, [](const Option& o) { return section_of(o.key); });
      throw InputError("{}: {} is a section, and takes keys rather than a value; write {}: {{{}: ...}}{}",
                       origin_of(value), section, section, last_part(first->key),
                       section == "train" ? ". Data goes in data.train: files, or hf://datasets/OWNER/NAME/GLOB" : "");
    }
    settings_[section].origin = origin_of(value);
    for (const Yaml& item : value.items) apply(section + "." + item.key, item);
  }

  void set(const std::string& key, const Yaml& value) {
    if (key == "train.steps" || key == "train.epochs") {
      if (std::exchange(has_length_, true)) {
        throw InputError("{}: train.steps and train.epochs are both given; keep one", origin_of(value));
      }
      settings_.erase("train.steps");
      settings_.erase("train.epochs");
    }
    settings_[key] = {value, origin_of(value)};
    if (const auto section = section_of(key); !section.empty()) {
      settings_.try_emplace(std::string(section), Setting{.origin = origin_of(value)});
    }
  }

  Settings& settings_;
  std::string file_;
  std::map<std::string, int> lines_;
  bool has_length_ = false;
};

/// `chain` holds the files that led here, and `file` last.
void apply_file(Settings& settings, std::vector<fs::path> chain) {
  const fs::path file = chain.back();
  const Yaml root = read_yaml(file);
  if (root.kind != Yaml::Kind::map) {
    throw InputError("{} is not a run config: it must hold keys such as model, data and output", file.string());
  }
  Layer layer(settings, file.string());
  if (const auto extends = std::ranges::find(root.items, "extends", &Yaml::key);
      extends != root.items.end() && extends->kind != Yaml::Kind::null) {
    const std::string origin = layer.origin_of(*extends);
    if (extends->text.empty()) throw InputError("{}: extends must be the path of one file", origin);
    const fs::path base = file.parent_path() / expand_home(extends->text);
    if (std::error_code error; !fs::is_regular_file(base, error)) {
      throw InputError("{}: extends names {}, which is no file; the path starts at this file's folder", origin,
                       base.string());
    }
    if (std::ranges::any_of(chain, [&](const fs::path& seen) { return fs::equivalent(seen, base); })) {
      throw InputError("{}: extends leads back to {}; break the cycle", origin, base.string());
    }
    if (chain.size() == longest_chain) throw InputError("{}: extends chains over {} files", origin, longest_chain);
    chain.push_back(base);
    apply_file(settings, std::move(chain));
  }
  for (const Yaml& item : root.items) layer.apply(item.key, item);
}

void apply_override(Settings& settings, const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals + 1 == assignment.size()) {
    throw InputError("--set {} has no value; write KEY=VALUE, such as --set train.steps=100", assignment);
  }
  const std::string key = assignment.substr(0, equals);
  Layer(settings, "").apply(key, parse_yaml(assignment.substr(equals + 1), "--set " + key));
}

}  // namespace

Settings merge_layers(const fs::path& file, std::span<const std::string> overrides) {
  Settings settings;
  apply_file(settings, {file});
  for (const std::string& assignment : overrides) apply_override(settings, assignment);
  return settings;
}

Settings parse_layer(const std::string& text, const std::string& origin) {
  Settings settings;
  Layer layer(settings, origin);
  const Yaml root = parse_yaml(text, origin);
  for (const Yaml& item : root.items) layer.apply(item.key, item);
  return settings;
}

std::string suggest_key(std::string_view key) {
  const std::string lower = lower_case(key);
  const std::string_view name = last_part(lower);
  if (name == "<<") return "YAML's merge key is not read: share settings with extends";
  if (name == "extends") return "extends belongs at the top level of a file";
  std::vector<std::string> keys{"extends"};
  std::vector<std::string> misplaced;
  for (const Option& option : all_options()) {
    for (const std::string_view candidate : {std::string_view(option.key), section_of(option.key)}) {
      if (candidate.empty()) continue;
      (last_part(candidate) == name ? misplaced : keys).emplace_back(candidate);
    }
  }
  return format_text("did you mean {}?", nearest(lower, misplaced.empty() ? keys : misplaced));
}

UnknownKey::UnknownKey(std::string complaint, std::string_view key)
    : InputError("{}; {}", complaint, suggest_key(key)),
      complaint_(std::move(complaint)),
      name_(last_part(lower_case(key))) {
  const auto is_ours = [&](const Option& option) { return last_part(option.key) == name_; };
  if (is_section(name_) || std::ranges::any_of(all_options(), is_ours)) name_.clear();
}

}  // namespace trainer
