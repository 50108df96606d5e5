#include "readers/rows.h"

#include <utility>

#include "base/error.h"
#include "config/spelling.h"
#include "readers/characters.h"
#include "readers/formats.h"
#include "readers/text_stream.h"

namespace trainer {
namespace {

/// The whole file is one document.
class TextReader final : public RowReader {
 public:
  TextReader(const fs::path& path, const DataConfig& config) : stream_(path, config) {
    refuse_disguised(path, stream_.peek(), config);
  }

  std::optional<Row> next() override {
    if (stream_.peek().empty()) return std::nullopt;
    Row row{.kind = Row::Kind::text, .content = std::string(stream_.peek()), .line = stream_.line()};
    stream_.skip(row.content.size());
    row.last = stream_.peek().empty();
    return row;
  }

 private:
  TextStream stream_;
};

/// Each line is a document, or each run of lines between blank ones. Its last line break is not a part of it.
class SplitTextReader final : public RowReader {
 public:
  SplitTextReader(const fs::path& path, const DataConfig& config) : stream_(path, config), split_(config.split_text) {
    refuse_disguised(path, stream_.peek(), config);
  }

  std::optional<Row> next() override {
    constexpr size_t piece_size = 256 << 10;
    std::string content;
    bool ends = false;
    while (!ends && content.size() < piece_size) ends = stream_.peek().empty() || read_on(content);
    if (!in_document_) return std::nullopt;
    in_document_ = !ends;
    return Row{Row::Kind::text, std::move(content), {}, ends, line_, documents_};
  }

 private:
  /// Reads to the end of the line, or of the text at hand, and tells whether a document ends there.
  bool read_on(std::string& content) {
    const std::string_view rest = stream_.peek();
    const std::string_view part = rest.substr(0, rest.find('\n'));
    if (line_has_text_) {
      content += part;
    } else if (trimmed(part).empty() && std::ssize(indent_) < largest_row) {
      indent_ += part;
    } else {
      start_line(content);
      content.append(indent_).append(part);
    }
    stream_.skip(std::min(part.size() + 1, rest.size()));
    if (part.size() == rest.size()) return false;
    indent_.clear();
    const bool was_blank = !std::exchange(line_has_text_, false);
    return in_document_ && (split_ == TextSplit::lines || was_blank);
  }

  void start_line(std::string& content) {
    line_has_text_ = true;
    if (std::exchange(in_document_, true)) return content.push_back('\n');
    line_ = stream_.line();
    ++documents_;
  }

  TextStream stream_;
  TextSplit split_;
  std::string indent_;  ///< of a line that may yet prove blank
  bool line_has_text_ = false;
  bool in_document_ = false;
  int64_t line_ = 0;
  int64_t documents_ = 0;
};

}  // namespace

std::string place_of(const fs::path& path, const Row& row) {
  return format_text("{}{}: row {}", path.string(), row.line > 0 ? format_text(":{}", row.line) : "", row.number);
}

std::vector<fs::path> files_behind(const fs::path& path) {
  const std::string extension = path.extension().string();
  if (!same_name(extension, ".bin") && !same_name(extension, ".idx")) return {path};
  const bool lower = extension == lower_case(extension);
  return {fs::path(path).replace_extension(lower ? ".idx" : ".IDX"),
          fs::path(path).replace_extension(lower ? ".bin" : ".BIN")};
}

bool is_plain_text(const fs::path& path, const DataConfig& config) {
  return files_behind(path).size() == 1 && format_of(path, config) == DataFormat::text;
}

std::unique_ptr<RowReader> open_rows(const fs::path& path, const WantedFields& wanted, const DataConfig& config) {
  if (const auto files = files_behind(path); files.size() == 2) {
    return open_megatron(File(files[0], File::Mode::read), File(files[1], File::Mode::read));
  }
  const DataFormat format = format_of(path, config);
  if (format == DataFormat::jsonl || format == DataFormat::json) return open_json(path, wanted, config);
  if (format == DataFormat::csv || format == DataFormat::tsv) return open_csv(path, wanted, config);
  if (format == DataFormat::parquet) return open_parquet(path, wanted);
  if (config.split_text != TextSplit::none) return std::make_unique<SplitTextReader>(path, config);
  return std::make_unique<TextReader>(path, config);
}

}  // namespace trainer
