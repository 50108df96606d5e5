#include "data/token_store.h"

#include <algorithm>

#include "data/digest.h"

namespace trainer {
namespace {

template <class T>
std::vector<T> read_array(const File& file, Range range) {
  std::vector<T> values(range.size());
  file.read(range.begin * int64_t{sizeof(T)}, values.data(), range.size() * int64_t{sizeof(T)});
  return values;
}

template <class T>
void write_array(const File& file, int64_t index, const std::vector<T>& values) {
  file.write(index * int64_t{sizeof(T)}, values.data(), std::ssize(values) * int64_t{sizeof(T)});
}

TokenStore::Summary read_summary(const fs::path& folder) {
  return read_array<TokenStore::Summary>(File(folder / "summary", File::Mode::read), {0, 1})[0];
}

class Writer {
 public:
  Writer(const fs::path& folder, int64_t vocabulary)
      : summary_{.token_size = vocabulary <= 65536 ? 2 : 4},
        summary_file_(folder / "summary", File::Mode::create),
        tokens_(folder / "tokens", File::Mode::create),
        ignored_(folder / "ignored", File::Mode::create),
        boundaries_(folder / "boundaries", File::Mode::create) {
    write_array<int64_t>(boundaries_, 0, {0});
  }

  void append(const TokenRun& run) {
    if (summary_.token_size == 2) {
      write_array(tokens_, summary_.tokens, std::vector<uint16_t>(run.tokens.begin(), run.tokens.end()));
    } else {
      write_array(tokens_, summary_.tokens, run.tokens);
    }
    token_digest_.add_run<int32_t>(run.tokens);
    append_flags(run.ignored);
    append_ends(run.ends);
    summary_.tokens += std::ssize(run.tokens);
    summary_.skipped += run.skipped;
  }

  void finish() {
    const std::string hex = Digest().add(token_digest_.hex()).add(flag_digest_.hex()).add(end_digest_.hex()).hex();
    std::ranges::copy(hex, summary_.fingerprint.begin());
    summary_.flags = ignored_.size();
    summary_file_.write(0, &summary_, sizeof summary_);
    for (const File* file : {&tokens_, &ignored_, &boundaries_, &summary_file_}) file->sync();
  }

 private:
  // Plain text has no flags, so their file stays empty or has holes, which read as 0.
  void append_flags(const std::vector<uint8_t>& flags) {
    std::vector<int64_t> positions;
    for (int64_t i = 0; i < std::ssize(flags); ++i) {
      if (flags[i] != 0) positions.push_back(summary_.tokens + i);
    }
    flag_digest_.add_run<int64_t>(positions);
    write_array(ignored_, summary_.tokens, flags);
    summary_.ignored += std::ssize(positions);
  }

  void append_ends(const std::vector<int64_t>& ends) {
    std::vector<int64_t> positions;
    for (const int64_t end : ends) {
      if (summary_.tokens + end > last_end_) positions.push_back(last_end_ = summary_.tokens + end);
    }
    end_digest_.add_run<int64_t>(positions);
    write_array(boundaries_, summary_.documents + 1, positions);
    summary_.documents += std::ssize(positions);
  }

  Digest token_digest_;
  Digest flag_digest_;
  Digest end_digest_;
  TokenStore::Summary summary_;
  int64_t last_end_ = 0;
  File summary_file_;
  File tokens_;
  File ignored_;
  File boundaries_;
};

}  // namespace

void TokenStore::write(const fs::path& folder, int64_t vocabulary,
                       const std::function<void(const TokenSink&)>& produce) {
  Writer writer(folder, vocabulary);
  produce([&](const TokenRun& run) { writer.append(run); });
  writer.finish();
}

bool TokenStore::is_whole(const fs::path& folder) {
  const auto has_size = [&](const char* name, int64_t bytes) {
    std::error_code missing;
    return static_cast<int64_t>(fs::file_size(folder / name, missing)) == bytes;
  };
  if (!has_size("summary", sizeof(Summary))) return false;
  const Summary summary = read_summary(folder);
  return has_size("tokens", summary.tokens * summary.token_size) && has_size("ignored", summary.flags) &&
         has_size("boundaries", (summary.documents + 1) * 8);
}

TokenStore::TokenStore(const fs::path& folder)
    : summary_(read_summary(folder)),
      tokens_(folder / "tokens", File::Mode::read),
      ignored_(folder / "ignored", File::Mode::read),
      boundaries_(folder / "boundaries", File::Mode::read) {}

std::vector<int32_t> TokenStore::tokens(Range range) const {
  if (summary_.token_size == 4) return read_array<int32_t>(tokens_, range);
  const auto narrow = read_array<uint16_t>(tokens_, range);
  return {narrow.begin(), narrow.end()};
}

std::vector<uint8_t> TokenStore::ignored(Range range) const {
  auto flags = read_array<uint8_t>(ignored_, range.overlap({0, summary_.flags}));
  flags.resize(range.size());
  return flags;
}

std::vector<int64_t> TokenStore::boundaries(Range documents) const {
  return read_array<int64_t>(boundaries_, {documents.begin, documents.end + 1});
}

}  // namespace trainer
