#pragma once

#include <string>

#include "config/sections.h"
#include "hub/repository.h"
#include "text/tokenizer.h"

namespace trainer {

/// `source` is "bytes", a file, a folder or a hub id, whose tokenizer files are downloaded if need be.
Tokenizer open_tokenizer(const std::string& source, const std::string& revision = "main",
                         Network network = Network::allowed);

/// The tokenizer that model.tokenizer names; by default the model's own, and bytes for a new model.
Tokenizer open_tokenizer(const ModelConfig& model, Network network = Network::allowed);

}  // namespace trainer
