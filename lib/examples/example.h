#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "config/sections.h"
#include "examples/remarks.h"
#include "readers/rows.h"

namespace trainer {

/// Text that the model is given, and text that it learns to write after it.
struct Turn {
  std::string prompt;
  std::string completion;
};

/// What a record says, before tokenizing. It holds text, turns or ids; a record with nothing to learn holds none.
struct Example {
  std::string_view text;
  std::vector<Turn> turns;
  std::vector<int64_t> ids;
  std::vector<bool> ignored;  ///< for each id, whether `labels` or a mask excludes it; empty without either
  Remarks remarks;
};

/// Reads records in the way that the data section asks. One serves one thread.
struct ExampleReader {
  WantedFields wanted;
  std::string closing;  ///< what the template puts after the content of a completion

  /// The result's views last until the next call. A record that does not fit is a RowError.
  std::function<Example(const Row&)> read;
};

/// Whether rows are read as conversations.
bool is_chat(const DataConfig& config);

/// How such rows are written, as a chat template for Transformers. `bos` is the text of the tokenizer's, if it adds
/// one.
std::string chat_template(const DataConfig& config, const std::string& bos);

/// Settings that contradict each other, and faulty templates, are a SettingError.
ExampleReader example_reader(const DataConfig& config);

}  // namespace trainer
