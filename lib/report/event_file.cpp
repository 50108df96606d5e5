#include "report/event_file.h"

#include <algorithm>
#include <vector>

#include "base/format.h"
#include "base/terminal.h"

namespace trainer {
namespace {

constexpr std::string_view name_start = "events.out.tfevents.";
constexpr std::string_view name_end = ".trainer";

template <class Number>
std::string raw(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// CRC-32C, as TFRecord masks it.
std::string masked_checksum(std::string_view bytes) {
  static constexpr auto table = [] {
    std::array<uint32_t, 256> entries{};
    for (uint32_t i = 0; i < entries.size(); ++i) {
      entries[i] = i;
      for (int bit = 0; bit < 8; ++bit) entries[i] = entries[i] >> 1 ^ (entries[i] & 1) * 0x82F63B78U;
    }
    return entries;
  }();
  uint32_t sum = ~0U;
  for (const char byte : bytes) sum = table[(sum ^ static_cast<uint8_t>(byte)) & 0xFF] ^ sum >> 8;
  return raw<uint32_t>((~sum >> 15 | ~sum << 17) + 0xA282EAD8U);
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

// Fields of a protocol buffer. Their numbers are those of TensorBoard's event.proto, summary.proto and tensor.proto.
std::string whole_field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string double_field(int number, double value) { return varint(number << 3 | 1) + raw(value); }
std::string float_field(int number, float value) { return varint(number << 3 | 5) + raw(value); }
std::string bytes_field(int number, std::string_view bytes) {
  return varint(number << 3 | 2).append(varint(bytes.size())).append(bytes);
}

std::string summary_value(std::string_view tag, const std::string& content) {
  return bytes_field(1, bytes_field(1, tag) + content);
}

/// TensorBoard reads text as Markdown, where an indented block stays as it is.
std::string text_content(const Sample& sample) {
  std::string markdown;
  for (const auto& [title, text] : {std::pair{"Prompt", sample.prompt}, std::pair{"Completion", sample.completion}}) {
    markdown += format_text("{}:\n\n    ", title);
    for (const char c : terminal::printable(text, "\n"))
      markdown += c == '\n' ? std::string("\n    ") : std::string(1, c);
    markdown += "\n\n";
  }
  constexpr int string_type = 7;
  const std::string tensor = whole_field(1, string_type) + bytes_field(2, "") + bytes_field(8, markdown);
  const std::string metadata = bytes_field(1, bytes_field(1, "text"));
  return bytes_field(8, tensor) + bytes_field(9, metadata);
}

/// TensorBoard goes through a folder's files in the order of their names, and never gets past one that has vanished.
fs::path clear_for_next(const fs::path& folder) {
  fs::create_directories(folder);
  int64_t last = 0;
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    const std::string name = path.filename();
    if (!EventFile::is_one(path)) continue;
    last = std::max<int64_t>(last, std::strtol(&name[name_start.size()], nullptr, 10));
    fs::resize_file(path, 0);
  }
  return folder / format_text("{}{:06}{}", name_start, last + 1, name_end);
}

}  // namespace

bool EventFile::is_one(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with(name_start) && name.ends_with(name_end);
}

EventFile::EventFile(const fs::path& folder, double wall_time) : file_(clear_for_next(folder), File::Mode::create) {
  constexpr int session_starts = 1;
  add_event(wall_time, 0, bytes_field(3, "brain.Event:2"));
  add_event(wall_time, 0, bytes_field(7, whole_field(1, session_starts)));
}

void EventFile::add(const MetricsRow& row, double wall_time) {
  std::string summary;
  for (size_t i = 0; i < measures.size(); ++i) {
    if (row.values[i]) summary += summary_value(measures[i].tag, float_field(2, static_cast<float>(*row.values[i])));
  }
  for (const auto& [source, loss] : row.source_losses) {
    summary += summary_value("eval/loss_" + source, float_field(2, static_cast<float>(loss)));
  }
  if (row.sample) summary += summary_value(format_text("samples/{}", row.sample->number), text_content(*row.sample));
  add_event(wall_time, row.step, bytes_field(5, summary));
  if (buffer_.size() > 1 << 20) flush();
}

void EventFile::add_event(double wall_time, int64_t step, const std::string& content) {
  const std::string event = double_field(1, wall_time) + whole_field(2, step) + content;
  const std::string length = raw<uint64_t>(event.size());
  buffer_ += length + masked_checksum(length) + event + masked_checksum(event);
}

void EventFile::flush() {
  file_.write(size_, buffer_.data(), std::ssize(buffer_));
  size_ += std::ssize(buffer_);
  buffer_.clear();
}

}  // namespace trainer
