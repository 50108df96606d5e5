#include "examples/example.h"

#include <iterator>
#include <memory>
#include <utility>

#include "chat/template_source.h"
#include "examples/layout.h"
#include "readers/characters.h"
#include "readers/json_syntax.h"

namespace trainer {

namespace {

/// Rows that hold a whole document, as text or as ids.
class Documents final : public RowLayout {
 public:
  explicit Documents(const DataConfig& config) : text_(config.text_field) {
    if (config.is_version_1()) return;
    for (const char* name : {"completion_mask", "assistant_masks", "assistant_mask", "loss_mask"})
      masks_.emplace_back(name);
  }

  WantedFields wanted() const override {
    std::vector<std::string> names = text_.roots();
    names.insert(names.end(), {ids_.name(), labels_.name(), attended_.name()});
    std::ranges::transform(masks_, std::back_inserter(names), &RowField::name);
    return {names, text_.name()};
  }

  bool takes_text() const override { return true; }

  Example read(JsonValue row) override {
    const auto text = text_.name() == ids_.name() ? std::nullopt : text_.find(row);
    if (text && text->is_string() && !std::string_view(*text).empty()) {
      refuse_unused_mask(row);
      return {.text = std::string_view(*text)};
    }
    if (text && text->is_array() && text_.name() != "text") return read_ids(row, text_);
    if (text && !text->is_string() && !text->is_null()) {
      throw RowError("has {} in \"{}\", which must be text", kind_of(*text), text_.name());
    }
    if (ids_.find(row)) return read_ids(row, ids_);
    text_.get(row,
              "name the one with the text in data.text_field, or the messages in data.messages_field, or set "
              "data.completion");
    return {};
  }

 private:
  std::vector<int64_t> integers(JsonValue value, const RowField& field) {
    std::vector<int64_t> numbers;
    for (const JsonValue item : list_in(value, field, spare_)) {
      if (item.get(numbers.emplace_back()) == simdjson::SUCCESS) continue;
      throw RowError("has {} in \"{}\", which must hold whole numbers", excerpt(simdjson::minify(item)), field.name());
    }
    return numbers;
  }

  static void check_size(size_t values, size_t ids, const RowField& field) {
    if (values == ids) return;
    throw RowError("has {} ids but {} values in \"{}\"; they must be as many", ids, values, field.name());
  }

  /// A list with one number a token, or none if the row has no such list.
  std::vector<int64_t> companion(JsonValue row, const RowField& field, size_t size) {
    const auto value = field.find(row);
    if (!value || !(value->is_array() || (value->is_string() && std::string_view(*value).starts_with('[')))) return {};
    std::vector<int64_t> numbers = integers(*value, field);
    check_size(numbers.size(), size, field);
    return numbers;
  }

  /// For each id, whether `labels` or a mask keeps it from being a target. Empty if the row has neither.
  std::vector<bool> exclusions(JsonValue row, const std::vector<int64_t>& labels, size_t size) {
    std::vector<bool> excluded(labels.size());
    for (size_t i = 0; i < labels.size(); ++i) excluded[i] = labels[i] == no_label;
    for (const RowField& mask : masks_) {
      const auto value = mask.find(row);
      if (!value) continue;
      const simdjson::dom::array flags = list_in(*value, mask, spare_);
      if (flags.size() == 0 && !value->is_array()) continue;
      check_size(std::distance(flags.begin(), flags.end()), size, mask);
      excluded.resize(size);
      for (size_t i = 0; const JsonValue flag : flags) {
        if (!flag_in(flag, mask)) excluded[i] = true;
        ++i;
      }
    }
    return excluded;
  }

  Example read_ids(JsonValue row, const RowField& field) {
    const std::vector<int64_t> ids = integers(*field.find(row), field);
    const std::vector<int64_t> labels = companion(row, labels_, ids.size());
    const std::vector<int64_t> attended = companion(row, attended_, ids.size());
    const std::vector<bool> excluded = exclusions(row, labels, ids.size());
    Example example;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (!attended.empty() && attended[i] == 0) continue;
      example.ids.push_back(ids[i]);
      if (!labels.empty() && labels[i] != no_label && labels[i] != ids[i]) {
        throw RowError("has the label {} for the id {}; a label is its id, unshifted, or -100", labels[i], ids[i]);
      }
      if (!excluded.empty()) example.ignored.push_back(excluded[i]);
    }
    return example;
  }

  /// The text of a row whose ids say which tokens count would teach its prompt too.
  void refuse_unused_mask(JsonValue row) {
    if (masks_.empty() || !ids_.find(row)) return;
    std::vector<bool> ignored;
    try {
      ignored = read_ids(row, ids_).ignored;
    } catch (const RowError&) {
      return;  // Such as the labels of a classifier.
    }
    if (ignored.empty() || std::find(ignored.begin() + 1, ignored.end(), true) == ignored.end()) return;
    throw RowError(
        "has both \"{0}\" and \"input_ids\" of which only some are to be learnt; set data.text_field to input_ids, or "
        "data.completion to \"{{{0}}}\" to learn all of the text",
        text_.name());
  }

  static constexpr int64_t no_label = -100;

  RowField text_;
  RowField ids_{"input_ids"};
  RowField labels_{"labels"};
  RowField attended_{"attention_mask"};
  std::vector<RowField> masks_;
  simdjson::dom::parser spare_;
};

/// Rows whose fields fill a prompt and a completion.
class Instructions final : public RowLayout {
 public:
  explicit Instructions(const DataConfig& config)
      : prompt_("data.prompt", config.prompt.value_or("")), completion_("data.completion", *config.completion) {
    if (completion_.fields().empty()) {
      throw SettingError("data.completion", "is {}, which names no field; put one in braces, as in \"{{output}}\"",
                         excerpt(*config.completion));
    }
    if (config.prompt && prompt_.fields().empty()) {
      throw SettingError("data.prompt", "is {}, which names no field; put one in braces, as in \"{{instruction}}\"",
                         excerpt(*config.prompt));
    }
    for (const std::string& literal : completion_.literals()) fixed_size_ += literal.size();
  }

  WantedFields wanted() const override {
    WantedFields wanted;
    for (const Template* part : {&prompt_, &completion_}) {
      for (const RowField& field : part->fields()) std::ranges::copy(field.roots(), std::back_inserter(wanted.names));
    }
    return wanted;
  }

  std::string closing() const override { return completion_.literals().back(); }

  Example read(JsonValue row) override {
    Turn turn{prompt_.fill(row), completion_.fill(row)};
    Example example;
    if (turn.completion.size() == fixed_size_) {
      example.remarks[Remark::unanswered] = 1;
      return example;
    }
    if (!prompt_.is_filled_by(row) || !completion_.is_filled_by(row)) example.remarks[Remark::absent_field] = 1;
    example.turns.push_back(std::move(turn));
    return example;
  }

 private:
  Template prompt_;
  Template completion_;
  size_t fixed_size_ = 0;  ///< of a completion whose fields are all empty
};

std::unique_ptr<RowLayout> layout_of(const DataConfig& config) {
  named_template(config);  // for its faults
  if (config.is_version_1() && config.chat && !uses_roles(config)) {
    throw SettingError("data.chat", "is {}, but data.version 1 has only chatml, llama3 and the roles' templates",
                       *config.chat);
  }
  if (config.has_pairs) return pair_layout(config);
  if (config.prompt && !config.completion) {
    throw SettingError("data.prompt", "is set without data.completion; add one, such as \"{{output}}\"");
  }
  if (config.completion) return std::make_unique<Instructions>(config);
  auto documents = std::make_unique<Documents>(config);
  const DataConfig defaults;
  const bool names_text = config.is_version_1() || (config.text_field != defaults.text_field &&
                                                    config.messages_field == defaults.messages_field);
  if (config.is_text_only || (names_text && !is_chat(config))) return documents;
  return known_forms(config, std::move(documents));
}

/// JSON readers disagree on which of the two counts.
void refuse_repeated_fields(simdjson::dom::object row, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    int count = 0;
    for (const auto field : row) count += field.key == name ? 1 : 0;
    if (count > 1) throw RowError("has the field {} twice; keep one", excerpt(name));
  }
}

}  // namespace

bool is_chat(const DataConfig& config) { return config.chat || uses_roles(config); }

ExampleReader example_reader(const DataConfig& config) {
  const std::shared_ptr<RowLayout> layout = layout_of(config);
  const auto unique = config.is_version_1() ? std::vector<std::string>{} : layout->wanted().all_names();
  return {layout->wanted(), layout->closing(), layout->takes_text(),
          [layout, unique, parser = std::make_shared<simdjson::dom::parser>()](const Row& row) {
            const JsonValue value = parse_json(*parser, row.content);
            refuse_repeated_fields(value, unique);
            return row.kind == Row::Kind::remainder ? Example{} : layout->read(value);
          }};
}

}  // namespace trainer
