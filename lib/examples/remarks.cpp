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
    {Remark::empty_file, "skipped", "file", "with no rows or text"},
    {Remark::empty, "skipped", "row", "with no text"},
    {Remark::unanswered, "skipped", "row", "with no completion"},
    {Remark::absent_field, "in", "row", "a field of the templates is left out, and counts as null", log::Level::info},
    {Remark::trailing_messages, "in", "conversation", "the messages after the last answer are dropped"},
    {Remark::tools, "in", "conversation",
     "\"tools\" is left out; describe them in a system message for the model to see"},
    {Remark::reasoning, "in", "conversation",
     "the reasoning is left out; move it into \"content\" for it to be learnt"},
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
