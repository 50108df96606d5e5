#pragma once

#include <string>
#include <variant>
#include <vector>

#include "text/bpe.h"
#include "text/codec.h"
#include "text/word_pattern.h"

namespace trainer::text {

/// The steps of a tokenizer.json, as Hugging Face tokenizers runs them.
namespace step {

struct Nfc {};
/// Replaces one character.
struct Replace {
  std::string from;
  std::string to;
};
struct Prepend {
  std::string prefix;
};
using Normalizer = std::variant<Nfc, Replace, Prepend>;

/// Puts `prefix` before each piece, or only before the document's first, that does not start with it.
struct EnsurePrefix {
  std::string prefix;
  bool only_first = false;
};
/// Starts a new piece at each `mark`.
struct SplitBefore {
  std::string mark;
};
/// Sets apart each digit, or each run of digits.
struct Digits {
  bool individual = false;
};
using Splitter = std::variant<WordPattern, Digits, Replace, EnsurePrefix, SplitBefore>;

}  // namespace step

/// Normalizes text, picks out the normalized added tokens, splits the rest into words, and encodes those with BPE.
class Pipeline final : public Codec {
 public:
  struct Steps {
    std::vector<step::Normalizer> normalizers;
    std::vector<step::Splitter> splitters;
    std::string space_mark;  ///< decodes as a space, if not empty
    bool strips_first_space = false;
  };

  Pipeline(Steps steps, Bpe bpe) : steps_(std::move(steps)), bpe_(std::move(bpe)) {}

  const Vocabulary& vocabulary() const override { return bpe_.vocabulary(); }
  bool add_normalized(const AddedToken& token) override;
  void encode(std::string_view text, After after, Scratch& scratch, std::vector<int32_t>& ids) const override;
  std::string decode(std::string_view token) const override;
  bool strips_first_space() const override { return steps_.strips_first_space; }
  size_t reach() const override;
  bool can_cut(Window window, const AddedTokens& verbatim) const override;

 private:
  enum class Place { between_words, inside_word, unknown };

  std::string_view normalize(std::string_view text, After after, std::vector<std::string>& buffers) const;
  void split(size_t level, std::string_view text, After after, Scratch& scratch, std::vector<int32_t>& ids) const;
  /// What the splitters make of the offset. The window is normalized, and is rewritten as they would rewrite it.
  Place locate(std::string& text, size_t& offset) const;

  Steps steps_;
  Bpe bpe_;
  AddedTokens normalized_tokens_;
};

}  // namespace trainer::text
