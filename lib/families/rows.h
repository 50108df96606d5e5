#pragma once

#include "families/families.h"

/// The table of families, in a file for each group of relatives.
namespace trainer {

std::vector<Family> gpt_rows();
std::vector<Family> llama_rows();
std::vector<Family> gemma_rows();

/// Llama under another name, without its switches for biases.
Family like_llama(const std::string& name, const std::string& model_class, Windows windows);

/// A positive multiplier or divisor.
double read_scale(const JsonConfig& config, const std::string& key, double usual);

}  // namespace trainer
