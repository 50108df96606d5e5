#include "text/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>
#include <string>

#include "base/error.h"

namespace trainer::text {
namespace {

/// PCRE2's \s takes in U+180E, which is not white space to Unicode or to Hugging Face tokenizers.
std::string with_unicode_white_space(std::string_view pattern) {
  std::string result;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    pattern.remove_prefix(item.size());
  }
  return result;
}

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

template <class T>
std::shared_ptr<void> own(T* object, void (*release)(T*)) {
  if (object == nullptr) throw std::bad_alloc();
  return std::shared_ptr<T>(object, release);
}

}  // namespace

Regex::Workspace::Workspace() : match_data_(own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free)) {}

Regex::Regex(std::string_view pattern) {
  const std::string source = with_unicode_white_space(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (code == nullptr) throw InputError("the regular expression {} is wrong: {}", pattern, message_of(error));
  code_ = own(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  // A search backs over a whole run of spaces, which the default limit ends at ten million.
  limits_ = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(static_cast<pcre2_match_context*>(limits_.get()), uint32_t{1} << 30);
}

std::optional<Regex::Match> Regex::search(std::string_view text, size_t from, Workspace& workspace) const {
  return run(text, from, 0, workspace);
}

bool Regex::matches_at(std::string_view text, size_t offset) const {
  Workspace workspace;
  return run(text, offset, PCRE2_ANCHORED, workspace).has_value();
}

std::optional<Regex::Match> Regex::run(std::string_view text, size_t from, unsigned options,
                                       Workspace& workspace) const {
  auto* data = static_cast<pcre2_match_data*>(workspace.match_data_.get());
  const int status =
      pcre2_match(static_cast<const pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                  from, options | PCRE2_NO_UTF_CHECK, data, static_cast<pcre2_match_context*>(limits_.get()));
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) throw InputError("the tokenizer's regular expression gave up on this text: {}", message_of(status));
  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data);
  return Match{offsets[0], offsets[1]};
}

}  // namespace trainer::text
