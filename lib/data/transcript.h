#pragma once

#include <optional>
#include <string>

#include "data/dataset.h"

namespace trainer {

/// What goes around each run of tokens that are targets.
struct Marks {
  std::string open;
  std::string close;
};

/// A sequence for people to read: a line of counts, then its text, or its ids if there is no tokenizer. Control
/// characters and broken UTF-8 are escaped, so the text cannot steer a terminal.
std::string transcript(const Sequence& sequence, const std::optional<Tokenizer>& tokenizer, const Marks& marks);

}  // namespace trainer
