#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/files.h"
#include "text/codec.h"

namespace trainer::text {

/// The contents of the files that make up one tokenizer, by their names in a model repository.
class TokenizerFiles {
 public:
  static std::span<const std::string_view> names();
  static TokenizerFiles read(const fs::path& file_or_folder);
  /// The files of the tokenizer whose tokens are the 256 bytes and an EOS.
  static TokenizerFiles of_bytes();

  /// The file that defines the tokenizer, for messages.
  const fs::path& path() const { return path_; }

  std::optional<std::string_view> content(const std::string& name) const {
    return contents_.contains(name) ? std::optional<std::string_view>(contents_.at(name)) : std::nullopt;
  }

  /// What the files say beside the definition. Errors name their file.
  Settings settings() const;
  /// Errors name no file.
  Definition definition(const Settings& settings) const;

  /// Writes added tokens into each file in which Transformers looks for them, unless they are there. One that is not
  /// `normalized` is special.
  void list_added(std::span<const AddedToken> tokens);

  std::string fingerprint() const;

  /// Writes the files as they are, but for a tokenizer_config.json that names no class: Transformers would choose
  /// one by the model's family. That file then gets a class and the special tokens.
  void save(const fs::path& folder, std::optional<std::string_view> bos, std::optional<std::string_view> eos) const;

 private:
  fs::path path_;
  std::string main_;  ///< the standard name of the file at `path_`
  std::map<std::string, std::string> contents_;
};

}  // namespace trainer::text
