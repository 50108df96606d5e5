#include "chat/token_labels.h"

#include <algorithm>
#include <map>

// Tokenizers normalise, so tokens do not say which bytes they stand for. Special tokens do, and tokenizing starts
// afresh at each. So the tokens before an offset are counted by encoding the text from the last special token up to
// there.
namespace trainer {
namespace {

struct Anchor {
  size_t offset = 0;
  size_t token = 0;
};

std::vector<Anchor> find_anchors(std::string_view text, std::span<const int32_t> ids, const Tokenizer& tokenizer) {
  std::map<int32_t, std::vector<size_t>> places;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (tokenizer.is_special(ids[i])) places[ids[i]].push_back(i);
  }
  std::vector<Anchor> anchors(1);
  for (const auto& [id, tokens] : places) {
    const std::string spelling = tokenizer.decode({&id, 1}, Piece::continuation);
    std::vector<size_t> offsets;
    for (size_t at = text.find(spelling); at != std::string::npos; at = text.find(spelling, at + spelling.size())) {
      offsets.push_back(at);
    }
    // Otherwise its spelling is not always the token, as inside a longer one.
    if (offsets.size() != tokens.size()) continue;
    for (size_t i = 0; i < tokens.size(); ++i) anchors.push_back({offsets[i], tokens[i]});
  }
  std::ranges::stable_sort(anchors, {}, &Anchor::offset);
  return anchors;
}

}  // namespace

std::vector<Range> labelled_tokens(const LabelledText& text, std::span<const int32_t> ids, const Tokenizer& tokenizer,
                                   Tokenizer::Encoder& encoder) {
  const std::vector<Anchor> anchors = find_anchors(text.text, ids, tokenizer);
  const auto bytes_of = [&](std::span<const int32_t> tokens) {
    return std::ssize(tokenizer.decode(tokens, Piece::continuation));
  };
  std::vector<int32_t> stretch;
  const auto tokens_before = [&](size_t offset, bool counts_straddler) {
    const Anchor anchor = *std::prev(std::ranges::upper_bound(anchors, offset, {}, &Anchor::offset));
    stretch.clear();
    encoder.append(std::string_view(text.text).substr(anchor.offset, offset - anchor.offset), stretch,
                   anchor.offset == 0 ? Piece::first : Piece::continuation);
    auto [own, next] = std::ranges::mismatch(stretch, ids.subspan(anchor.token));
    for (int64_t left = bytes_of({own, stretch.end()}); left > 0 && next != ids.end(); ++next) {
      left -= bytes_of({&*next, 1});
      if (left < 0 && !counts_straddler) break;
    }
    return next - ids.begin();
  };
  std::vector<Range> labelled;
  labelled.reserve(text.labels.size());
  for (const Range label : text.labels)
    labelled.push_back({tokens_before(label.begin, false), tokens_before(label.end, true)});
  return labelled;
}

}  // namespace trainer
