#include "base/terminal.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "base/files.h"
#include "base/format.h"

namespace trainer::terminal {
namespace {

int columns_of(int descriptor) {
  constexpr int usual = 80;
  winsize size{};
  if (::ioctl(descriptor, TIOCGWINSZ, &size) != 0) return 0;
  return size.ws_col > 0 ? size.ws_col : usual;
}

/// mpirun gives a rank a pipe, and copies that to its own standard error. It is the parent of the ranks on its host.
int open_terminal_of_mpirun() {
  const fs::path parent = format_text("/proc/{}", ::getppid());
  std::error_code ignored;
  const bool is_relayed = fs::is_fifo("/proc/self/fd/2", ignored) &&
                          fs::read_symlink(parent / "exe", ignored).filename().string().starts_with("prte");
  if (!is_relayed || !fs::is_character_file(parent / "fd/2", ignored)) return -1;
  return ::open((parent / "fd/2").c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC);
}

std::string repeated(std::string_view piece, int64_t times) {
  std::string text;
  while (times-- > 0) text += piece;
  return text;
}

}  // namespace

int columns() {
  if (const char* given = std::getenv(columns_variable)) {
    return static_cast<int>(std::clamp(std::strtol(given, nullptr, 10), 0L, 1000L));
  }
  if (const char* kind = std::getenv("TERM"); kind != nullptr && std::string_view(kind) == "dumb") return 0;
  static const int descriptor = ::isatty(STDERR_FILENO) != 0 ? STDERR_FILENO : open_terminal_of_mpirun();
  return columns_of(descriptor);
}

std::string bar_line(std::string_view label, double from, double to, std::vector<std::string> fields, int width) {
  constexpr int64_t shortest = 5;
  constexpr int64_t longest = 30;
  const auto room = [&] {
    int64_t left = width - 2 - std::ssize(label);
    for (const std::string& field : fields) left -= 2 + std::ssize(field);
    return left;
  };
  while (room() < shortest && fields.size() > 1) fields.erase(fields.end() - 2);
  // In steps, so that the bar keeps its length while the figures beside it change theirs.
  const int64_t cells = std::clamp(room() / shortest * shortest, int64_t{0}, longest);
  const auto cell = [&](double fraction) {
    return std::lround(std::clamp(fraction, 0.0, 1.0) * static_cast<double>(cells));
  };
  std::string line = format_text("{} {}{}{}", label, repeated("─", cell(from)), repeated("█", cell(to) - cell(from)),
                                 repeated("─", cells - cell(to)));
  for (const std::string& field : fields) line += "  " + field;
  return line;
}

std::string printable(std::string_view text, std::string_view kept) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    // U+0080 to U+009F are control codes too.
    if (byte == 0xC2 && i + 1 < text.size() && (static_cast<uint8_t>(text[i + 1]) & 0xE0) == 0x80) {
      shown += format_text("\\xc2\\x{:02x}", static_cast<uint8_t>(text[++i]));
    } else if ((byte >= 0x20 && byte != 0x7F) || kept.find(text[i]) != std::string_view::npos) {
      shown += text[i];
    } else {
      shown += byte == '\n' ? "\\n" : format_text("\\x{:02x}", byte);
    }
  }
  return shown;
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-./,:@+").find(c) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  const bool has_codes = printable(text) != text;
  std::string inner;
  for (const char c : text) {
    if (has_codes && (c == '\'' || c == '\\')) inner += '\\';
    inner += !has_codes && c == '\'' ? std::string("'\\''") : std::string(1, c);
  }
  return format_text("{}'{}'", has_codes ? "$" : "", printable(inner));
}

}  // namespace trainer::terminal
