#pragma once

#include <map>
#include <span>

#include "base/error.h"
#include "config/yaml.h"

namespace trainer {

struct Setting {
  Yaml value;
  std::string origin;  ///< "FILE:LINE" or "--set"
};

/// By full key, such as "train.steps". A section that is present has an entry too, with no value.
using Settings = std::map<std::string, Setting, std::less<>>;

/// What remains set after the files that `file` extends, then `file`, then each "KEY=VALUE". Maps merge, lists
/// replace, the word null removes, and train.steps and train.epochs replace each other. Keys are checked, and must have
/// a value; values are not checked.
Settings merge_layers(const fs::path& file, std::span<const std::string> overrides);

/// The settings of one file's text, which extends nothing.
Settings parse_layer(const std::string& text, const std::string& origin);

/// "did you mean train.steps?", for a key that does not exist.
std::string suggest_key(std::string_view key);

/// A key that does not exist. The message is `complaint`, then `suggest_key`'s answer. The importers may have a better
/// one for `name`, which is the key's last part, or empty if that is one of our own names in the wrong place.
class UnknownKey : public InputError {
 public:
  UnknownKey(std::string complaint, std::string_view key);

  const std::string& complaint() const { return complaint_; }
  const std::string& name() const { return name_; }

 private:
  std::string complaint_, name_;
};

}  // namespace trainer
