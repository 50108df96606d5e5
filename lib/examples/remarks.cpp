#include "examples/remarks.h"

#include "base/log.h"
#include "base/sizes.h"

namespace trainer {
namespace {

struct Wording {
  Remark remark;
  const char* before;
  const char* noun;
  const char* after;
  log::Level level = log::Level::warning;
};

constexpr auto wordings = std::to_array<Wording>({
    {Remark::messages, "found", "conversation", "in OpenAI's form", log::Level::info},
    {Remark::sharegpt, "found", "conversation", "in ShareGPT's form", log::Level::info},
    {Remark::prompt_text, "found", "row", "with a prompt and a completion as texts", log::Level::info},
    {Remark::prompt_messages, "found", "row", "with a prompt and a completion as messages", log::Level::info},
    {Remark::alpaca, "found", "row", "in Alpaca's form, for the chat template", log::Level::info},
    {Remark::alpaca_text, "found", "row", "in Alpaca's form, for Alpaca's prompt: the model has no chat template",
     log::Level::info},
    {Remark::text_beside_example, "in", "row",
     "the text is learnt, and not the messages, prompt or instruction beside it; data.chat: auto reads those"},
    {Remark::empty_file, "skipped", "file", "with no rows or text"},
    {Remark::empty, "skipped", "row", "with no text"},
    {Remark::unanswered, "skipped", "row", "with no completion"},
    {Remark::absent_field, "in", "row", "a field of the templates is left out, and counts as null", log::Level::info},
    {Remark::trailing_messages, "in", "conversation", "the messages after the last answer are dropped"},
    {Remark::split_conversation, "made several examples of", "conversation",
     "since the template writes an answer differently once another follows", log::Level::info},
    {Remark::equal_sides, "in", "pair", "the two sides are equal, and so show no preference"},
    {Remark::truncated_pair, "truncated", "pair", "at an answer's end; raise data.sequence_length to keep more"},
    {Remark::long_prompt, "skipped", "pair", "whose prompt leaves no room for an answer; raise data.sequence_length"},
});

}  // namespace

Remarks& Remarks::operator+=(const Remarks& other) {
  for (size_t i = 0; i < counts_.size(); ++i) counts_[i] += other.counts_[i];
  return *this;
}

void Remarks::log(std::string_view key) const {
  for (const Wording& wording : wordings) {
    const int64_t count = (*this)[wording.remark];
    if (count == 0) continue;
    log::write(wording.level,
               format_text("{}: {} {} {}", key, wording.before, counted(count, wording.noun), wording.after));
  }
}

std::string counted(int64_t count, std::string_view noun) {
  return format_text("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

}  // namespace trainer
