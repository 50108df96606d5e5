#include "readers/formats.h"

#include <array>
#include <optional>
#include <ranges>

#include "base/error.h"
#include "config/spelling.h"
#include "readers/characters.h"
#include "readers/text_stream.h"

namespace trainer {
namespace {

std::optional<DataFormat> format_named(std::string_view extension) {
  using enum DataFormat;
  constexpr auto formats = std::to_array<std::pair<std::string_view, DataFormat>>(
      {{".jsonl", jsonl}, {".ndjson", jsonl}, {".json", json}, {".csv", csv}, {".tsv", tsv}, {".parquet", parquet}});
  for (const auto& [name, format] : formats) {
    if (name == extension) return format;
  }
  return std::nullopt;
}

/// Whether it starts as {"key": or [{"key": does, in either kind of quotes.
bool starts_as_json(std::string_view text) {
  const auto take = [&](std::string_view symbols) {
    text = trimmed(text);
    const bool found = text.find_first_of(symbols) == 0;
    if (found) text.remove_prefix(1);
    return found;
  };
  take("[");
  if (!take("{") || !take("\"'")) return false;
  text.remove_prefix(std::min(text.find_first_of("\"'\n"), text.size()));
  return take("\"'") && take(":");
}

/// Whether its first line is a row of single words, one of which is `column`.
bool starts_as_table(std::string_view text, std::string_view column) {
  const std::string_view line = text.substr(0, text.find('\n'));
  return std::ranges::any_of(std::string_view(",\t;|"), [&](char separator) {
    bool has_column = false;
    for (const auto part : std::views::split(line, separator)) {
      std::string cell(part.begin(), part.end());
      std::erase(cell, '"');
      if (trimmed(cell).find(' ') != std::string_view::npos) return false;
      has_column = has_column || same_name(cell, column);
    }
    return has_column && line.find(separator) != std::string_view::npos;
  });
}

/// What the file seems to be instead of text, or empty.
std::string true_nature(const fs::path& path, std::string_view start, const DataConfig& config) {
  if (starts_as_json(start)) return "starts as JSON does";
  if (starts_as_table(start, config.text_field)) return "starts with the header of a table";
  if (start.starts_with("{\\rtf") || start.starts_with("%PDF-")) return "is RTF or PDF, which must be saved as text";
  if (start.starts_with("version https://git-lfs")) return "is a Git LFS pointer, which `git lfs pull` replaces";
  for (fs::path name = lower_case(path.filename().string()); name.has_extension(); name = name.stem()) {
    const std::string extension = name.extension();
    if (format_named(extension) || extension == ".tab" || extension == ".psv") {
      return format_text("has {} in its name", extension);
    }
  }
  return "";
}

}  // namespace

DataFormat format_of(const fs::path& path, const DataConfig& config) {
  return config.format.value_or(format_named(format_extension(path)).value_or(DataFormat::text));
}

void refuse_disguised(const fs::path& path, std::string_view start, const DataConfig& config) {
  if (config.format || config.is_version_1()) return;
  const std::string nature = true_nature(path, start, config);
  if (nature.empty()) return;
  throw SettingError("data.format",
                     "is auto, which would learn {} as plain text, but it {}; set it to jsonl, json, csv, tsv or "
                     "parquet, or to text if that is meant",
                     path.string(), nature);
}

}  // namespace trainer
