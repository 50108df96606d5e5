#pragma once

#include "checkpoint/adapters.h"

/// The experts' adapters, as PEFT's `target_parameters` stores them: lora_A is [experts * rank, inputs], and lora_B
/// [outputs, rank * experts]. Before 0.19 PEFT took the outputs for the inputs, so each held the other's factor.
namespace trainer {

/// Our name for a stored factor of the experts; empty for any other tensor. Neither has PEFT's prefix.
std::string expert_factor_name(const std::string& stored, const AdapterConfig& config);

/// Reads the factor `spec` from the tensor `stored`, whose shape it checks first.
ParamSource expert_factor_source(std::shared_ptr<const WeightFiles> files, const std::string& stored,
                                 const ParamSpec& spec, const AdapterConfig& config);

/// Gives those factors PEFT's names and shapes, and names the targets so that no module is taken for the experts, or
/// they for it. `parameters` are all of the model's.
void convert_expert_factors(AdapterContents& contents, std::span<const ParamSpec> parameters);

}  // namespace trainer
