#include "data/tokenizer_source.h"

#include "base/error.h"

namespace trainer {

Tokenizer open_tokenizer(const std::string& source, const std::string& revision, Network network) {
  if (source == "bytes") return Tokenizer::bytes();
  const fs::path path = expand_home(source);
  if (std::error_code missing; fs::exists(path, missing)) return Tokenizer::load(path);
  const Repository repository = Repository::open(source, revision, Repository::Kind::model, network);
  for (const std::string_view name : Tokenizer::file_names()) repository.find(std::string(name));
  return Tokenizer::load(repository.folder());
}

Tokenizer open_tokenizer(const ModelConfig& model, Network network) {
  const std::string source = model.tokenizer.value_or(model.path.empty() ? "bytes" : model.path);
  try {
    return open_tokenizer(source, source == model.path ? model.revision : "main", network);
  } catch (const InputError& error) {
    throw SettingError("model.tokenizer", "{} {}, which cannot be used: {}",
                       model.tokenizer ? "is" : "is not set, so it is that of", source, error.what());
  }
}

}  // namespace trainer
