#include "token_cache/required_fields.h"

#include <algorithm>
#include <map>

#include "examples/example.h"
#include "readers/fields.h"
#include "readers/json_syntax.h"

namespace trainer {
namespace {

class FieldSearch {
 public:
  explicit FieldSearch(const DataConfig& config) : config_(&config), wanted_(example_reader(config).wanted) {
    if (config.prompt) templates_.emplace_back("data.prompt", *config.prompt);
    templates_.emplace_back("data.completion", *config.completion);
  }

  /// The first complaint about a field that no row has had so far, or empty.
  std::string complaint() const {
    for (const Template& form : templates_) {
      for (const RowField& field : form.fields()) {
        const auto found = complaints_.find(&field);
        if (found != complaints_.end() && !found->second.empty()) return found->second;
      }
    }
    return "";
  }

  /// Returns a complaint if no row of this file has any field of some template. Empty if the file cannot be read.
  std::optional<std::string> search(const fs::path& file) {
    std::vector<std::string> unfilled(templates_.size());
    const auto are_filled = [&] { return std::ranges::all_of(unfilled, &std::string::empty); };
    try {
      const auto reader = open_rows(file, wanted_, *config_);
      for (bool is_first = true; is_first || !are_filled() || !complaint().empty(); is_first = false) {
        const std::optional<Row> row = reader->next();
        if (!row) break;
        if (row->kind != Row::Kind::record) return std::nullopt;
        const JsonValue value = parse_json(parser_, row->content);
        for (size_t i = 0; i < templates_.size(); ++i) {
          const bool fills = visit(templates_[i], file, *row, value);
          if (fills) unfilled[i].clear();
          if (!fills && is_first)
            unfilled[i] = absence(templates_[i], templates_[i].fields().front(), file, *row, value);
        }
      }
    } catch (const InputError&) {
      return std::nullopt;
    }
    return are_filled() ? "" : *std::ranges::find_if_not(unfilled, &std::string::empty);
  }

 private:
  static std::string absence(const Template& form, const RowField& field, const fs::path& file, const Row& row,
                             JsonValue value) {
    return format_text("{} {}; no other row has it either, so correct the rows or {}", place_of(file, row),
                       field.absence(value), form.key());
  }

  /// Whether the row has any of the template's fields.
  bool visit(const Template& form, const fs::path& file, const Row& row, JsonValue value) {
    bool fills = false;
    for (const RowField& field : form.fields()) {
      if (field.find(value)) {
        fills = true;
        complaints_[&field].clear();
      } else if (!complaints_.contains(&field)) {
        complaints_[&field] = absence(form, field, file, row, value);
      }
    }
    return fills;
  }

  const DataConfig* config_;
  WantedFields wanted_;
  std::vector<Template> templates_;
  std::map<const RowField*, std::string> complaints_;  ///< empty once a row has had the field
  simdjson::dom::parser parser_;
};

}  // namespace

void require_fields(const std::vector<fs::path>& files, const Encoding& encoding) {
  if (!encoding.config.completion) return;
  FieldSearch search(encoding.config);
  for (const fs::path& file : files) {
    const std::optional<std::string> complaint = search.search(file);
    if (!complaint) return;  // Encoding will come upon the same fault, and report it in its turn.
    if (!complaint->empty()) throw InputError("{}", *complaint);
  }
  for (const fs::path& file : encoding.related_files) {
    if (!search.complaint().empty() && std::ranges::count(files, file) == 0) search.search(file);
  }
  if (!search.complaint().empty()) throw InputError("{}", search.complaint());
}

}  // namespace trainer
