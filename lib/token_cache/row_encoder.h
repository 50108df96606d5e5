#pragma once

#include <optional>

#include "chat/answers.h"
#include "examples/example.h"
#include "token_cache/encode.h"

namespace trainer {

/// Turns rows into tokens, on one thread. The encoding must outlive it.
class RowEncoder {
 public:
  explicit RowEncoder(const Encoding& encoding);

  /// Appends the row's tokens to `run`. `piece` says whether a row of text opens its document. What is wrong with the
  /// row is a RowError.
  void append(const Row& row, Piece piece, TokenRun& run);

 private:
  void append_ids(const std::vector<int64_t>& ids, const std::vector<bool>& ignored, TokenRun& run) const;
  void append_text(std::string_view text, Piece piece, bool last, TokenRun& run);
  void append_example(Example& example, TokenRun& run);
  void append_turns(const std::vector<Turn>& turns, bool adds_eos, TokenRun& run);
  void append_conversation(Conversation conversation, Remarks& remarks, TokenRun& run);
  void append_pair(const Pair& pair, TokenRun& run);
  void append_labelled(const LabelledText& text, TokenRun& run);
  void open_document(TokenRun& run);
  void drop_second_bos(size_t start, TokenRun& run) const;
  void close_document(size_t start, TokenRun& run) const;
  int32_t eos() const;
  bool holds_eos(std::string_view text);
  void check_text_ids(const TokenRun& run, size_t from) const;
  Tokenizer::Encoder& encoder();
  bool has_chat();
  const ChatTemplate& chat();

  const Encoding* encoding_;
  ExampleReader examples_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Tokenizer::Encoder> encoder_;
  std::optional<std::optional<ChatTemplate>> chat_;  ///< once it has been looked for
};

}  // namespace trainer
