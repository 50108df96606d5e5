#pragma once

#include <CLI/CLI.hpp>
#include <map>
#include <optional>

#include "base/error.h"
#include "config/spelling.h"

namespace trainer {

/// Adds a flag whose value is one of some words, in any letter case. `value` outlives the command.
template <class T>
void add_choice(CLI::App& command, const std::string& flag, std::optional<T>& value, const std::string& help,
                const std::map<std::string, T>& choices) {
  std::vector<std::string> words;
  words.reserve(choices.size());
  for (const auto& choice : choices) words.push_back(choice.first);
  const auto read = [=, &value](const std::string& word) {
    const auto found = choices.find(lower_case(word));
    if (found == choices.end()) throw InputError("{} is \"{}\", but must be {}", flag, word, list_of(words));
    value = found->second;
  };
  command.add_option_function<std::string>(flag, read, help + ": " + list_of(words));
}

}  // namespace trainer
