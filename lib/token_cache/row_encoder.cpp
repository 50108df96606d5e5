#include "token_cache/row_encoder.h"

#include <algorithm>

#include "readers/characters.h"
#include "readers/fields.h"

namespace trainer {
namespace {

/// Marks the tokens from `from` to the end of the run as not being targets.
void ignore_from(size_t from, TokenRun& run) {
  run.ignored.resize(from, 0);
  run.ignored.resize(run.tokens.size(), 1);
}

}  // namespace

RowEncoder::RowEncoder(const Encoding& encoding) : encoding_(&encoding), examples_(example_reader(encoding.config)) {}

void RowEncoder::append(const Row& row, Piece piece, TokenRun& run) {
  const size_t start = run.tokens.size();
  if (row.kind == Row::Kind::ids) {
    append_ids(row.ids, {}, run);
  } else if (row.kind == Row::Kind::text) {
    append_text(row.content, piece, row.last, run);
  } else {
    const Example example = examples_.read(row);
    if (!example.text.empty()) append_text(example.text, Piece::first, true, run);
    if (!example.turns.empty()) append_turns(example, run);
    append_ids(example.ids, example.ignored, run);
    run.remarks += example.remarks;
    if (run.tokens.size() == start) {
      if (row.kind == Row::Kind::record && example.remarks[Remark::unanswered] == 0) ++run.remarks[Remark::empty];
      return;
    }
  }
  check_text_ids(run, start);
  if (row.last) run.ends.push_back(std::ssize(run.tokens));
}

void RowEncoder::append_ids(const std::vector<int64_t>& ids, const std::vector<bool>& ignored, TokenRun& run) const {
  if (!ignored.empty()) {
    run.ignored.resize(run.tokens.size(), 0);
    run.ignored.insert(run.ignored.end(), ignored.begin(), ignored.end());
  }
  for (const int64_t id : ids) {
    if (id < 0 || id >= encoding_->vocabulary) {
      throw RowError(
          "has the token id {}, but the model's ids run from 0 to {}; tokenize it with the model's tokenizer", id,
          encoding_->vocabulary - 1);
    }
    run.tokens.push_back(static_cast<int32_t>(id));
  }
}

void RowEncoder::append_text(std::string_view text, Piece piece, bool last, TokenRun& run) {
  const size_t start = run.tokens.size();
  if (piece == Piece::first) open_document(run);
  const size_t text_start = run.tokens.size();
  encoder().append(text, run.tokens, piece);
  if (last && encoding_->config.append_eos) close_document(text_start, run);
  if (text_start > start) drop_second_bos(start, run);
}

// A prompt always gets the ids that it gets alone, as it will when the model is used. Its completion gets the ids that
// it has in the joined text, unless a token of that text straddles the two.
void RowEncoder::append_turns(const Example& example, TokenRun& run) {
  const size_t start = run.tokens.size();
  open_document(run);
  const size_t text_start = run.tokens.size();
  size_t prompt_start = start;
  Piece piece = Piece::first;
  std::vector<int32_t> prompt;
  std::vector<int32_t> joined;
  for (const Turn& turn : example.turns) {
    prompt.clear();
    joined.clear();
    encoder().append(turn.prompt, prompt, piece);
    encoder().append(turn.prompt + turn.completion, joined, piece);
    run.tokens.insert(run.tokens.end(), prompt.begin(), prompt.end());
    ignore_from(prompt_start, run);
    if (const auto [in_prompt, rest] = std::ranges::mismatch(prompt, joined); in_prompt == prompt.end()) {
      run.tokens.insert(run.tokens.end(), rest, joined.end());
    } else {
      encoder().append(turn.completion, run.tokens, Piece::continuation);
    }
    prompt_start = run.tokens.size();
    piece = Piece::continuation;
  }
  if (encoding_->config.append_eos && !holds_eos(examples_.closing)) close_document(run.ignored.size(), run);
  if (text_start > start) drop_second_bos(start, run);
}

void RowEncoder::open_document(TokenRun& run) {
  encoder();
  if (encoding_->add_bos && tokenizer_->bos()) run.tokens.push_back(*tokenizer_->bos());
}

/// For a document that was given a BOS at `start`.
void RowEncoder::drop_second_bos(size_t start, TokenRun& run) const {
  const auto second = static_cast<ptrdiff_t>(start + 1);
  if (encoding_->config.is_version_1() || second == std::ssize(run.tokens) || run.tokens[second] != run.tokens[start])
    return;
  run.tokens.erase(run.tokens.begin() + second);
  if (second < std::ssize(run.ignored)) run.ignored.erase(run.ignored.begin() + second);
}

/// Adds an EOS, unless the tokens from `start` on end with one, or with one and white space.
void RowEncoder::close_document(size_t start, TokenRun& run) const {
  for (size_t i = run.tokens.size(); i > start && !encoding_->config.is_version_1(); --i) {
    if (run.tokens[i - 1] == eos()) return;
    if (!is_blank(tokenizer_->decode({&run.tokens[i - 1], 1}))) break;
  }
  run.tokens.push_back(eos());
}

int32_t RowEncoder::eos() const {
  if (tokenizer_->eos()) return *tokenizer_->eos();
  throw SettingError("data.append_eos",
                     "is true, but the tokenizer names no EOS token; set it to false, or give "
                     "eos_token in tokenizer_config.json");
}

bool RowEncoder::holds_eos(std::string_view text) {
  std::vector<int32_t> ids;
  encoder().append(text, ids, Piece::continuation);
  return std::ranges::count(ids, eos()) > 0;
}

void RowEncoder::check_text_ids(const TokenRun& run, size_t from) const {
  if (!tokenizer_ || tokenizer_->size() <= encoding_->vocabulary) return;
  for (const int32_t& id : std::span(run.tokens).subspan(from)) {
    if (id < encoding_->vocabulary) continue;
    throw RowError(
        "has the token {}, with id {}, but the model's ids run from 0 to {}; set model.tokenizer to the "
        "model's own",
        excerpt(tokenizer_->decode({&id, 1})), id, encoding_->vocabulary - 1);
  }
}

Tokenizer::Encoder& RowEncoder::encoder() {
  if (!encoder_) encoder_.emplace(tokenizer_.emplace(encoding_->tokenizer()));
  return *encoder_;
}

}  // namespace trainer
