#pragma once

#include "checkpoint/sources.h"
#include "weights/safetensors.h"

namespace trainer {

/// The Hugging Face tensors that some parameters make up, in the parameters' order.
std::vector<TensorDeclaration> declare_tensors(std::span<const ParamSpec> parameters, DType type);

/// Tensors that an export copies from the base's files, as they are.
struct CarriedTensors {
  const WeightFiles* files = nullptr;
  std::vector<TensorDeclaration> declarations;
};

/// Those of a multimodal model that lie outside its text model. `files` is null for a model that has none.
CarriedTensors carried_tensors(const WeightFiles* files, const Architecture& architecture);

/// Calls `source` as `write_tensors` does, and drops the values: the part of the ranks that only feed a gathering
/// source.
void feed_tensors(std::span<const ParamSpec> parameters, const ParamSource& source);

/// Writes and syncs the files of `shards`, which were laid out from `declare_tensors`, perhaps under other names.
/// It holds at most one tensor in memory, and only a slab of those that need no rearranging. A value that is not
/// finite in `type` is an Error. The declarations of `carried` follow those of the parameters.
void write_tensors(const fs::path& folder, const SafetensorsShards& shards, std::span<const ParamSpec> parameters,
                   DType type, const ParamSource& source, const CarriedTensors& carried = {});

}  // namespace trainer
