#include "text/pipeline.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace trainer::text {
namespace {

bool is_ascii_digit(char byte) { return byte >= '0' && byte <= '9'; }

/// Whether the character that begins at `offset` is of the class.
bool holds_at(const step::Runs& runs, std::string_view text, size_t offset) {
  if (is_ascii(text[offset]) && runs.holds == is_numeric) return is_ascii_digit(text[offset]);
  return runs.holds(runs.of_bytes ? static_cast<uint8_t>(text[offset]) : char_at(text, offset));
}

template <class Visit>
void split_runs(std::string_view text, const step::Runs& runs, const Visit& visit) {
  size_t done = 0;
  bool held_last = false;
  const bool seeks_digits = runs.holds == is_numeric;
  for (size_t at = 0; at < text.size(); at += runs.of_bytes ? 1 : char_size(text[at])) {
    while (seeks_digits && !held_last && at + 1 < text.size() && is_ascii(text[at]) && !is_ascii_digit(text[at])) ++at;
    const bool holds = holds_at(runs, text, at);
    if ((holds != held_last || (holds && runs.individual)) && at > 0) {
      visit(text.substr(done, at - done));
      done = at;
    }
    held_last = holds;
  }
  visit(text.substr(done));
}

template <class Visit>
void split_groups(std::string_view text, size_t size, const Visit& visit) {
  size_t done = 0;
  for (size_t end = 1, digits = 0; end <= text.size(); ++end) {
    digits = is_ascii_digit(text[end - 1]) ? digits + 1 : 0;
    if (digits < size) continue;
    if (end - size > done) visit(text.substr(done, end - size - done));
    visit(text.substr(end - size, size));
    done = end;
    digits = 0;
  }
  if (done < text.size()) visit(text.substr(done));
}

template <class Visit>
void split_at(std::string_view text, const step::SplitAt& split, const Visit& visit) {
  while (!text.empty()) {
    const size_t found = std::min(text.find(split.mark, split.after ? 0 : 1), text.size());
    const std::string_view piece = text.substr(0, found + (split.after ? split.mark.size() : 0));
    visit(piece);
    text.remove_prefix(piece.size());
  }
}

template <class Step, class Steps>
bool has(const Steps& steps) {
  return std::ranges::any_of(steps, [](const auto& step) { return std::holds_alternative<Step>(step); });
}

/// The part of a window that reaches at least `reach` bytes to each side, in whole characters.
Window narrowed(Window window, size_t reach) {
  const size_t begin = char_start(window.text, window.offset - reach);
  const size_t last = char_start(window.text, window.offset + reach - 1);
  return {window.text.substr(begin, last + char_size(window.text[last]) - begin), window.offset - begin};
}

}  // namespace

bool Pipeline::add_normalized(const AddedToken& token) {
  if (token.content.empty()) return true;
  std::vector<std::string> buffers(steps_.normalizers.size());
  AddedToken sought = token;
  sought.content = normalize(token.content, After::nothing, buffers);
  normalized_tokens_.add(std::move(sought));
  return true;
}

std::string_view Pipeline::normalize(std::string_view text, After after, std::vector<std::string>& buffers) const {
  for (size_t i = 0; i < steps_.normalizers.size(); ++i) {
    if (const auto* replace = std::get_if<step::Replace>(&steps_.normalizers[i])) {
      text = replace_all(text, replace->from, replace->to, buffers[i]);
    } else if (const auto* prepend = std::get_if<step::Prepend>(&steps_.normalizers[i])) {
      if (after != After::text) text = buffers[i].assign(prepend->prefix).append(text);
    } else {
      text = to_nfc(text, buffers[i]);
    }
  }
  return text;
}

void Pipeline::encode(std::string_view text, After after, Scratch& scratch, std::vector<int32_t>& ids) const {
  scratch.buffers.resize(steps_.normalizers.size() + steps_.splitters.size());
  normalized_tokens_.split(normalize(text, after, scratch.buffers), ids, [&](std::string_view stretch, size_t offset) {
    split(0, stretch, offset == 0 ? after : After::token, scratch, ids);
  });
}

void Pipeline::split(size_t level, std::string_view text, After after, Scratch& scratch,
                     std::vector<int32_t>& ids) const {
  if (level == steps_.splitters.size()) return bpe_.encode(text, scratch.words, ids);
  const step::Splitter& splitter = steps_.splitters[level];
  std::string& buffer = scratch.buffers[steps_.normalizers.size() + level];
  const bool is_last = level + 1 == steps_.splitters.size();
  const auto pass_on = [&](std::string_view piece) {
    if (is_last) return bpe_.encode(piece, scratch.words, ids);
    split(level + 1, piece, std::exchange(after, After::token), scratch, ids);
  };
  if (const auto* pattern = std::get_if<WordPattern>(&splitter)) {
    pattern->split(text, scratch.regex, pass_on);
  } else if (const auto* runs = std::get_if<step::Runs>(&splitter)) {
    split_runs(text, *runs, pass_on);
  } else if (const auto* groups = std::get_if<step::DigitGroups>(&splitter)) {
    split_groups(text, groups->size, pass_on);
  } else if (const auto* replace = std::get_if<step::Replace>(&splitter)) {
    pass_on(replace_all(text, replace->from, replace->to, buffer));
  } else if (const auto* ensure = std::get_if<step::EnsurePrefix>(&splitter)) {
    const bool applies = after == After::nothing || (after == After::token && !ensure->only_first);
    pass_on(applies && !text.starts_with(ensure->prefix) ? buffer.assign(ensure->prefix).append(text) : text);
  } else {
    split_at(text, std::get<step::SplitAt>(splitter), pass_on);
  }
}

std::string Pipeline::decode(std::string_view token) const {
  if (bpe_.options().byte_level) return unspell_bytes(token);
  if (const auto byte = fallback_byte(token); byte && bpe_.options().byte_fallback) return {*byte};
  std::string buffer;
  return std::string(steps_.space_mark.empty() ? token : replace_all(token, steps_.space_mark, " ", buffer));
}

// NFC can shrink text to a third, and the characters at the window's ends are lost.
size_t Pipeline::reach() const { return 3 * (vocabulary().longest() + normalized_tokens_.longest() + 32); }

Pipeline::Place Pipeline::locate(std::string& text, size_t& offset) const {
  Place place = Place::inside_word;
  bool is_split = false;
  for (const step::Splitter& splitter : steps_.splitters) {
    const Window near = narrowed({text, offset}, vocabulary().longest() + 8);
    if (const auto* pattern = std::get_if<WordPattern>(&splitter)) {
      if (!pattern->is_known()) return Place::unknown;
      if (place == Place::between_words) continue;
      if (pattern->is_boundary(text, offset)) {
        place = Place::between_words;
      } else if (!pattern->is_one_run(near.text)) {
        return Place::unknown;
      }
      is_split = true;
    } else if (const auto* runs = std::get_if<step::Runs>(&splitter)) {
      const bool before = holds_at(*runs, text, runs->of_bytes ? offset - 1 : char_start(text, offset - 1));
      if (before != holds_at(*runs, text, offset) || (before && runs->individual)) place = Place::between_words;
      if (place == Place::inside_word && bpe_.options().ignore_merges) return Place::unknown;
      is_split = true;
    } else if (std::holds_alternative<step::DigitGroups>(splitter)) {
      if (place == Place::inside_word && std::ranges::any_of(near.text, is_ascii_digit)) return Place::unknown;
      is_split = true;
    } else if (const auto* replace = std::get_if<step::Replace>(&splitter)) {
      if (replace->to.size() < replace->from.size()) return Place::unknown;
      std::string buffer;
      offset = replace_all(std::string_view(text).substr(0, offset), replace->from, replace->to, buffer).size();
      text = std::string(replace_all(text, replace->from, replace->to, buffer));
    } else if (const auto* ensure = std::get_if<step::EnsurePrefix>(&splitter)) {
      // A continuation gets no prefix, though the piece that starts there may have had one.
      if (is_split && !ensure->only_first) return Place::unknown;
    } else {
      const auto& [mark, after] = std::get<step::SplitAt>(splitter);
      if (after ? near.text.substr(0, near.offset).ends_with(mark) : near.text.substr(near.offset).starts_with(mark))
        place = Place::between_words;
      if (place == Place::inside_word && near.text.find(mark) != std::string_view::npos) return Place::unknown;
      is_split = true;
    }
  }
  return place;
}

bool Pipeline::can_cut(Window window, const AddedTokens& verbatim) const {
  const size_t word_reach = vocabulary().longest() + 8;
  // Normalize each side alone, from and up to characters that NFC does not join to their predecessors.
  const bool composes = has<step::Nfc>(steps_.normalizers);
  const auto is_joined = [&](size_t at) { return composes && !is_nfc_boundary(char_at(window.text, at)); };
  if (is_joined(window.offset)) return false;
  size_t begin = 0;
  size_t end = char_start(window.text, window.text.size() - 1);
  while (is_joined(begin)) begin += char_size(window.text[begin]);
  while (is_joined(end)) end = char_start(window.text, end - 1);
  std::vector<std::string> buffers(steps_.normalizers.size());
  std::string text(normalize(window.text.substr(begin, window.offset - begin), After::text, buffers));
  size_t offset = text.size();
  text += normalize(window.text.substr(window.offset, end - window.offset), After::text, buffers);
  if (std::min(offset, text.size() - offset) <= word_reach + normalized_tokens_.longest()) return false;

  // A prefix that follows a verbatim token may be the start of a normalized one.
  const size_t margin = has<step::Prepend>(steps_.normalizers) ? 3 * normalized_tokens_.longest() : 0;
  if (!verbatim.allow_cut(window.text, window.offset, margin)) return false;
  if (!normalized_tokens_.allow_cut(text, offset, 0)) return false;
  const bool no_token_near = verbatim.allow_cut(window.text, window.offset, composes ? 3 * word_reach : word_reach) &&
                             normalized_tokens_.allow_cut(text, offset, word_reach);
  const Place place = locate(text, offset);
  if (place != Place::inside_word) return place == Place::between_words;
  const Window near = narrowed({text, offset}, word_reach);
  return no_token_near && bpe_.is_seam(near.text, near.offset);
}

}  // namespace trainer::text
