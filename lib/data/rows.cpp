#include "data/rows.h"

#include "base/error.h"
#include "config/spelling.h"
#include "data/characters.h"
#include "data/text_stream.h"

namespace trainer {
namespace {

/// The whole file is one document.
class TextReader final : public RowReader {
 public:
  explicit TextReader(const fs::path& path) : stream_(path) {}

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

}  // namespace

std::string place_of(const fs::path& path, const Row& row) {
  return std::format("{}{}: row {}", path.string(), row.line > 0 ? std::format(":{}", row.line) : "", row.number);
}

std::vector<fs::path> files_behind(const fs::path& path) {
  const std::string extension = path.extension().string();
  if (!same_name(extension, ".bin") && !same_name(extension, ".idx")) return {path};
  const bool lower = extension == lower_case(extension);
  return {fs::path(path).replace_extension(lower ? ".idx" : ".IDX"),
          fs::path(path).replace_extension(lower ? ".bin" : ".BIN")};
}

std::unique_ptr<RowReader> open_rows(const fs::path& path, const WantedFields& wanted) {
  if (const auto files = files_behind(path); files.size() == 2) {
    return open_megatron(File(files[0], File::Mode::read), File(files[1], File::Mode::read));
  }
  const std::string extension = format_extension(path);
  if (extension == ".json" || extension == ".jsonl" || extension == ".ndjson") return open_json(path, wanted);
  if (extension == ".csv" || extension == ".tsv") return open_csv(path, wanted);
  if (extension == ".parquet") return open_parquet(path, wanted);
  return std::make_unique<TextReader>(path);
}

}  // namespace trainer
