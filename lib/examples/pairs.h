#pragma once

#include <array>
#include <string>
#include <variant>

#include "chat/conversation.h"

/// Rows that hold a prompt, a better answer and a worse one, as TRL and LLaMA-Factory have them.
namespace trainer {

/// A prompt alone, then with its chosen answer, and with its rejected one.
template <class T>
using WithSides = std::array<T, 3>;

constexpr std::array side_names{"chosen", "rejected"};

struct Pair {
  std::variant<WithSides<std::string>, WithSides<Conversation>> parts;
};

/// Whether a row has both sides.
bool is_pair(JsonValue row);

}  // namespace trainer
