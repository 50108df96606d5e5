#pragma once

#include "config/run_config.h"
#include "inputs/inputs.h"

/// What the ranks confirm before they work together. Every function is collective, and throws the same InputError on
/// all ranks, which names the difference and the rank and host that has it.
namespace trainer {

void agree_on_program(const Ranks& ranks);
void agree_on_config(const Ranks& ranks, const RunConfig& config);

/// Compares config.json, the tokenizer, all tokens, and the shape and a sample of every stored tensor.
void agree_on_inputs(const Ranks& ranks, const ModelInputs& model, const DataSets& data);

/// Checks that every rank sees the leader's `output` folder and can write there. It need not exist, and is not made.
void require_shared_output(const Ranks& ranks, const fs::path& output);

}  // namespace trainer
