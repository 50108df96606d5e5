#pragma once

#include <optional>
#include <string_view>

#include "text/regex.h"
#include "text/unicode.h"

namespace trainer::text {

inline constexpr std::string_view gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view qwen_pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                                 R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// A regular expression that splits text into words: its matches, and the stretches between them.
/// The patterns of the common model families are recognised. They match all text, take a faster way through ASCII,
/// and tell where a text can be cut.
class WordPattern {
 public:
  explicit WordPattern(std::string_view pattern);

  bool is_known() const { return boundary_.has_value(); }

  template <class Visit>
  void split(std::string_view text, Regex::Workspace& workspace, const Visit& visit) const {
    size_t done = 0;
    for (size_t from = 0; from < text.size();) {
      size_t end = ascii_word_end_ != nullptr ? ascii_word_end_(text, from) : 0;
      if (end == 0) {
        const auto match = regex_.search(text, from, workspace);
        if (!match) break;
        if (match->begin > done) visit(text.substr(done, match->begin - done));
        done = match->begin;
        end = match->end;
      }
      if (end > done) visit(text.substr(done, end - done));
      from = end > done || end == text.size() ? end : end + char_size(text[end]);
      done = end;
    }
    if (done < text.size()) visit(text.substr(done));
  }

  /// Whether a word ends at `offset`, and both sides split alone as they do together, whatever surrounds `text`.
  bool is_boundary(std::string_view text, size_t offset) const;

  /// Whether `text` is a run of one kind of character, so that a cut in its middle only cuts one word in two.
  bool is_one_run(std::string_view text) const;

 private:
  Regex regex_;
  /// The end of the word that begins at an offset, or 0 if characters beyond ASCII have a say in it.
  size_t (*ascii_word_end_)(std::string_view, size_t) = nullptr;
  std::optional<Regex> boundary_;
  std::optional<Regex> run_;
};

}  // namespace trainer::text
