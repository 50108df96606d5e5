#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace trainer {

/// What the user must hear of a row or a file, and what else is counted while they are read.
enum class Remark {
  // The forms that rows were found to have.
  messages,
  sharegpt,
  prompt_text,
  prompt_messages,
  alpaca,
  alpaca_text,
  text_beside_example,
  // Rows that are not learnt as they stand.
  empty_file,
  empty,
  unanswered,
  absent_field,
  trailing_messages,
  split_conversation,
  equal_sides,
  truncated_pair,
  long_prompt,
  // These are only counted.
  further_example,  ///< a document that comes from the same row as the one before
  dated,            ///< a row written by a template that asks for the date
  chat,             ///< a row written by a chat template
};

/// How often each was made.
class Remarks {
 public:
  int64_t& operator[](Remark remark) { return counts_[static_cast<size_t>(remark)]; }
  int64_t operator[](Remark remark) const { return counts_[static_cast<size_t>(remark)]; }
  Remarks& operator+=(const Remarks& other);

  /// Whether some rows were found to have prompts or messages.
  bool has_found_examples() const {
    return (*this)[Remark::chat] + (*this)[Remark::prompt_text] + (*this)[Remark::alpaca_text] > 0;
  }

  /// A line for each that was made, after `key`.
  void log(std::string_view key) const;

 private:
  std::array<int64_t, static_cast<size_t>(Remark::chat) + 1> counts_{};
};

/// "1 row", "1,000 rows"
std::string counted(int64_t count, std::string_view noun);

}  // namespace trainer
