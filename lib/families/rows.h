#pragma once

#include "config/sections.h"
#include "families/families.h"

/// The table of families, in a file for each group of relatives.
namespace trainer {

std::vector<Family> gpt_rows();
std::vector<Family> llama_rows();
std::vector<Family> gemma_rows();
std::vector<Family> mixture_rows();

/// Llama under another name, without its switches for biases.
Family like_llama(const std::string& name, const std::string& model_class, Windows windows);

/// Sets a new model's keys for its experts, once it has those of a dense model.
void set_mixture_keys(JsonConfig& config, const Family& family, const NewModelConfig& shape);

/// A positive multiplier or divisor.
double read_scale(const JsonConfig& config, const std::string& key, double usual);

}  // namespace trainer
