#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "config/sections.h"
#include "examples/remarks.h"
#include "readers/rows.h"

namespace trainer {

struct Conversation;
struct Pair;

/// Text that the model is given, and text that it learns to write after it.
struct Turn {
  std::string prompt;
  std::string completion;
};

/// What a record says, before tokenizing. It holds text, turns, a conversation, a pair or ids; a record with nothing to
/// learn holds none.
struct Example {
  std::string_view text;
  std::vector<Turn> turns;
  std::shared_ptr<Conversation> conversation;  ///< `turns` beside it stand in for it where there is no chat template
  std::shared_ptr<Pair> pair;
  std::vector<int64_t> ids;
  std::vector<bool> ignored;  ///< for each id, whether `labels` or a mask excludes it; empty without either
  Remarks remarks;
};

/// Reads records in the way that the data section asks. One serves one thread.
struct ExampleReader {
  WantedFields wanted;
  std::string closing;      ///< what the template puts after the content of a completion
  bool takes_text = false;  ///< whether a file of plain text can be read

  /// The result's views last until the next call. A record that does not fit is a RowError.
  std::function<Example(const Row&)> read;
};

/// Whether the config names a chat template, be it auto.
bool is_chat(const DataConfig& config);

/// Settings that contradict each other, and faulty templates, are a SettingError.
ExampleReader example_reader(const DataConfig& config);

}  // namespace trainer
