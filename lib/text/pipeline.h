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
/// Starts a new piece with each `mark`, which is one character, or after it.
struct SplitAt {
  std::string mark;
  bool after = false;
};
/// Sets apart each character of a class, or each run of them.
struct Runs {
  bool (*holds)(char32_t code);
  bool individual = false;
  /// After ByteLevel each byte is a character. Those that matter here are spelt as in Latin-1, so that a byte inside a
  /// character may count as the digit ½.
  bool of_bytes = false;
};
/// Sets apart each `size` ASCII digits in a row, from the left.
struct DigitGroups {
  size_t size = 1;
};
using Splitter = std::variant<WordPattern, Runs, DigitGroups, Replace, EnsurePrefix, SplitAt>;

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
