#include "readers/text_stream.h"

#include <simdjson.h>
#include <zlib.h>
#include <zstd.h>

#include <span>
#include <utility>

#include "base/error.h"
#include "config/spelling.h"
#include "readers/characters.h"

namespace trainer {

/// The bytes of a file as they are stored. The subclasses decompress them.
class ByteSource {
 public:
  explicit ByteSource(const fs::path& path) : file_(path, File::Mode::read) {}
  virtual ~ByteSource() = default;

  /// Fills `data`, except at the end of the file, and returns how many bytes it got.
  virtual size_t read(char* data, size_t size) {
    const int64_t got = file_.read_some(offset_, data, static_cast<int64_t>(size));
    offset_ += got;
    return got;
  }

 protected:
  const fs::path& path() const { return file_.path(); }

 private:
  File file_;
  int64_t offset_ = 0;
};

namespace {

constexpr size_t read_size = 256 << 10;

/// Reads any number of compressed frames in a row, as `cat`, pigz and pzstd make them.
class Decompressor : public ByteSource {
 public:
  using ByteSource::ByteSource;

  size_t read(char* data, size_t size) override {
    std::span<char> output(data, size);
    while (!output.empty()) {
      if (input_.empty()) input_ = {buffer_.data(), ByteSource::read(buffer_.data(), buffer_.size())};
      const bool starved = input_.empty();
      if (starved && between_frames_) break;
      const size_t room = output.size();
      between_frames_ = step(input_, output);
      if (starved && !between_frames_ && output.size() == room) fail("it is cut short");
    }
    return size - output.size();
  }

 protected:
  /// Advances both spans, and tells whether a frame has ended.
  virtual bool step(std::span<char>& input, std::span<char>& output) = 0;

  [[noreturn]] void fail(std::string_view reason) const {
    throw InputError("cannot decompress {}: {}; fetch the file again, or correct its extension", path().string(),
                     reason);
  }

 private:
  std::string buffer_ = std::string(read_size, '\0');
  std::span<char> input_;
  bool between_frames_ = true;
};

class Gzip final : public Decompressor {
 public:
  explicit Gzip(const fs::path& path) : Decompressor(path) {
    constexpr int gzip_header = 16;
    ensure(inflateInit2(&stream_, MAX_WBITS + gzip_header) == Z_OK, "zlib starts");
  }
  ~Gzip() override { inflateEnd(&stream_); }

 private:
  bool step(std::span<char>& input, std::span<char>& output) override {
    stream_.next_in = reinterpret_cast<Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = output.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    input = input.last(stream_.avail_in);
    output = output.last(stream_.avail_out);
    if (status == Z_STREAM_END) return inflateReset(&stream_) == Z_OK;
    if (status != Z_OK && status != Z_BUF_ERROR) fail(stream_.msg != nullptr ? stream_.msg : zError(status));
    return false;
  }

  z_stream stream_{};
};

class Zstd final : public Decompressor {
 public:
  explicit Zstd(const fs::path& path) : Decompressor(path) {
    constexpr int longest_window = 31;  // `zstd --long=31`, which large public corpora use
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, longest_window);
  }

 private:
  bool step(std::span<char>& input, std::span<char>& output) override {
    ZSTD_inBuffer from{input.data(), input.size(), 0};
    ZSTD_outBuffer to{output.data(), output.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &to, &from);
    if (ZSTD_isError(status) != 0) fail(ZSTD_getErrorName(status));
    input = input.subspan(from.pos);
    output = output.subspan(to.pos);
    return status == 0;
  }

  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

enum class Compression { none, gzip, zstd };

Compression compression_of(const fs::path& path) {
  const std::string extension = lower_case(path.extension().string());
  if (extension == ".gz") return Compression::gzip;
  return extension == ".zst" || extension == ".zstd" ? Compression::zstd : Compression::none;
}

std::unique_ptr<ByteSource> open_bytes(const fs::path& path) {
  const Compression compression = compression_of(path);
  if (compression == Compression::gzip) return std::make_unique<Gzip>(path);
  if (compression == Compression::zstd) return std::make_unique<Zstd>(path);
  return std::make_unique<ByteSource>(path);
}

}  // namespace

std::string format_extension(const fs::path& path) {
  return lower_case((compression_of(path) == Compression::none ? path : path.stem()).extension().string());
}

TextStream::TextStream(const fs::path& path, const DataConfig& config)
    : path_(path), source_(open_bytes(path)), allows_nul_(config.format || config.is_version_1()) {}

TextStream::~TextStream() = default;

void TextStream::skip(size_t bytes) {
  const std::string_view passed = rest_.substr(0, bytes);
  for (size_t at = passed.find('\n'); at != std::string_view::npos; at = passed.find('\n', at + 1)) ++line_;
  rest_.remove_prefix(bytes);
}

void TextStream::refill() {
  if (!source_) return;
  const size_t held = held_.size();
  buffer_.resize(held + read_size);
  held_.copy(buffer_.data(), held);
  const size_t got = source_->read(buffer_.data() + held, read_size);
  size_t end = held + got;
  if (got < read_size) {
    source_.reset();
  } else {
    end = character_start(buffer_, end - 1);
    if (buffer_[end - 1] == '\r' && buffer_[end] == '\n') --end;
    held_ = buffer_.substr(end);
  }
  buffer_.resize(end);
  if (!std::exchange(started_, true) && buffer_.starts_with(byte_order_mark)) buffer_.erase(0, byte_order_mark.size());
  unify_line_ends();
  check_encoding();
  if (!allows_nul_) refuse_nul();
  rest_ = buffer_;
}

void TextStream::unify_line_ends() {
  size_t kept = buffer_.find('\r');
  if (kept == std::string::npos) return;
  for (size_t i = kept; i < buffer_.size(); ++i) {
    const bool carriage_return = buffer_[i] == '\r';
    if (!carriage_return || buffer_[i + 1] != '\n') buffer_[kept++] = carriage_return ? '\n' : buffer_[i];
  }
  buffer_.resize(kept);
}

void TextStream::check_encoding() const {
  const auto is_text = [](std::string_view text) { return simdjson::validate_utf8(text.data(), text.size()); };
  if (is_text(buffer_)) return;
  int64_t line = line_;
  for (std::string_view rest = buffer_; is_text(rest.substr(0, rest.find('\n'))); ++line) {
    rest.remove_prefix(rest.find('\n') + 1);
  }
  throw InputError(
      "{}:{}: this is not UTF-8 text; save the file as UTF-8. Of binary files, only .gz, .zst, .parquet "
      "and Megatron's .bin are read; unpack an archive, and set data.format for Parquet by another name",
      path_.string(), line);
}

void TextStream::refuse_nul() const {
  const size_t at = buffer_.find('\0');
  if (at == std::string::npos) return;
  throw SettingError("data.format",
                     "is auto, and {}:{} has a NUL byte, as UTF-16 and archives such as .tar have; save the file as "
                     "UTF-8 or unpack it, or name its format if the NUL belongs there",
                     path_.string(), line_ + std::ranges::count(std::string_view(buffer_).substr(0, at), '\n'));
}

}  // namespace trainer
