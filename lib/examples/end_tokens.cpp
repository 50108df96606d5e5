#include "examples/end_tokens.h"

#include <ranges>

#include "examples/example.h"
#include "readers/characters.h"

namespace trainer {

std::vector<int32_t> taught_end_tokens(const DataConfig& config, const Tokenizer& tokenizer) {
  std::vector<int32_t> closing;
  Tokenizer::Encoder(tokenizer).append(example_reader(config).closing, closing, Piece::continuation);
  std::vector<int32_t> ends;
  for (const int32_t& id : std::views::reverse(closing)) {
    if (id == tokenizer.eos() || trimmed(tokenizer.decode({&id, 1})).empty()) continue;
    if (tokenizer.is_special(id)) ends.push_back(id);
    break;
  }
  if (tokenizer.eos()) ends.push_back(*tokenizer.eos());
  return ends;
}

}  // namespace trainer
