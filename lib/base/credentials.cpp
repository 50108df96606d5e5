#include "base/credentials.h"

#include <algorithm>
#include <cctype>

namespace trainer {
namespace {

constexpr std::string_view hidden = "***";

/// `address` follows "://". A password may hold a bare / or @, so its end is the last @.
std::string without_login_or_query(std::string_view address) {
  std::string shown;
  const size_t login_end = address.rfind('@');
  if (login_end != std::string_view::npos && address.find_first_of(":@") < address.find('/')) {
    shown = hidden;
    address.remove_prefix(login_end);
  }
  const size_t query = address.find('?');
  if (address.find('=', query) == std::string_view::npos) return shown.append(address);
  const size_t punctuation = address.find_last_not_of("'\",;:.)]}") + 1;
  return shown.append(address.substr(0, query + 1)).append(hidden).append(address.substr(punctuation));
}

void hide_tokens(std::string& text) {
  constexpr std::string_view prefix = "hf_";
  constexpr int shortest = 30;
  for (size_t at = text.find(prefix); at != std::string::npos; at = text.find(prefix, at + 1)) {
    const auto begin = text.begin() + static_cast<ptrdiff_t>(at + prefix.size());
    const auto end = std::find_if_not(begin, text.end(), [](unsigned char c) { return std::isalnum(c) != 0; });
    if (end - begin >= shortest) text.replace(begin, end, hidden);
  }
}

}  // namespace

std::string without_credentials(std::string_view text) {
  constexpr std::string_view mark = "://";
  std::string shown;
  for (size_t at = text.find(mark); at != std::string_view::npos; at = text.find(mark)) {
    shown += text.substr(0, at + mark.size());
    text.remove_prefix(at + mark.size());
    const std::string_view address = text.substr(0, std::min(text.find_first_of(" \t\n"), text.find(mark)));
    shown += without_login_or_query(address);
    text.remove_prefix(address.size());
  }
  hide_tokens(shown.append(text));
  return shown;
}

}  // namespace trainer
