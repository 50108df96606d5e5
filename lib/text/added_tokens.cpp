#include "text/added_tokens.h"

#include <algorithm>

#include "text/unicode.h"

namespace trainer::text {
namespace {

uint64_t edge_of(uint32_t node, char byte) { return uint64_t{node} << 8 | static_cast<uint8_t>(byte); }

/// The two bytes from `offset` on; past the end, the second is zero.
size_t pair_at(std::string_view text, size_t offset) {
  const char second = offset + 1 < text.size() ? text[offset + 1] : '\0';
  return static_cast<uint8_t>(text[offset]) * 256U + static_cast<uint8_t>(second);
}

}  // namespace

void AddedTokens::add(AddedToken token) {
  if (token.content.empty()) return;
  uint32_t node = 0;
  for (const char byte : token.content) {
    const auto [edge, is_new] = edges_.try_emplace(edge_of(node, byte), token_of_node_.size());
    if (is_new) token_of_node_.push_back(-1);
    node = edge->second;
  }
  token_of_node_[node] = static_cast<int32_t>(tokens_.size());
  std::fill_n(&starts_[pair_at(token.content, 0)], token.content.size() == 1 ? 256 : 1, 1);
  longest_ = std::max(longest_, token.content.size());
  strips_ = strips_ || token.lstrip || token.rstrip;
  all_start_with_bracket_ = all_start_with_bracket_ && token.content[0] == '<';
  tokens_.push_back(std::move(token));
}

const AddedToken* AddedTokens::longest_at(std::string_view text, size_t offset) const {
  const AddedToken* token = nullptr;
  for (uint32_t node = 0; offset < text.size(); ++offset) {
    const auto edge = edges_.find(edge_of(node, text[offset]));
    if (edge == edges_.end()) break;
    node = edge->second;
    if (token_of_node_[node] >= 0) token = &tokens_[token_of_node_[node]];
  }
  return token;
}

AddedTokens::Found AddedTokens::next(std::string_view text, const Found& last, size_t done) const {
  if (tokens_.empty()) return {};
  // As in Hugging Face tokenizers, the search goes on from a token's own end, even inside what it swallowed.
  for (size_t at = last.end; at < text.size(); ++at) {
    if (all_start_with_bracket_) at = std::min(text.find('<', at), text.size() - 1);
    if (starts_[pair_at(text, at)] == 0) continue;
    const AddedToken* token = longest_at(text, at);
    if (token == nullptr) continue;
    const size_t end = at + token->content.size();
    if (token->single_word && ((at > 0 && word_character_.matches_at(text, char_start(text, at - 1))) ||
                               word_character_.matches_at(text, end))) {
      at = end - 1;
      continue;
    }
    Found found{token, at, end, end, std::max(end, last.spaces_end)};
    if (token->lstrip) {
      found.begin = std::max(at, done);
      while (found.begin > done && is_white_space(char_before(text, found.begin))) {
        found.begin = char_start(text, found.begin - 1);
      }
    }
    if (token->rstrip) {
      size_t& spaces = found.spaces_end;
      while (spaces < text.size() && is_white_space(char_at(text, spaces))) spaces += char_size(text[spaces]);
      found.stripped_end = spaces;
    }
    return found;
  }
  return {};
}

bool AddedTokens::allow_cut(std::string_view text, size_t offset, size_t margin) const {
  if (strips_ && is_white_space(char_before(text, offset))) return false;
  for (size_t at = offset - margin - longest_; at <= offset + margin; ++at) {
    const AddedToken* token = starts_[pair_at(text, at)] != 0 ? longest_at(text, at) : nullptr;
    if (token == nullptr || at + token->content.size() + margin < offset) continue;
    // A token may start at the cut, unless it or a shorter one looks at the character before it.
    if (at != offset || margin > 0 || std::ranges::any_of(tokens_, &AddedToken::single_word)) return false;
  }
  return true;
}

}  // namespace trainer::text
