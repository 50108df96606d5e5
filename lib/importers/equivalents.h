#pragma once

#include "importers/translation.h"

/// What Transformers, TRL, PEFT and axolotl call our keys. The importers read their settings by these names.
namespace trainer {

struct Equivalent {
  std::string_view key;
  /// Between spaces: flags of Transformers and run_clm.py, then keys of the others. An earlier one overrides a later.
  const char* names;
  const char* value = "";  ///< that the key takes for them, if they are switches
};

std::span<const Equivalent> equivalents();

/// The names of the row for `key`, which has one.
const char* names_for(std::string_view key);

/// Copies to `key` the first of its names that is there; if there is none, `otherwise` unless that is empty.
void carry(Translation& translation, const std::string& key, const std::string& otherwise = "");

}  // namespace trainer
