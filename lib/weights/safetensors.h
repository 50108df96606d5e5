#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "weights/stored_tensor.h"

namespace trainer {

using SafetensorsMetadata = std::map<std::string, std::string>;

struct TensorDeclaration {
  std::string name;
  DType type = DType::fp32;
  std::vector<int64_t> shape;

  int64_t bytes() const;
};

/// A file's layout follows from its declarations alone, so that each rank can write its own slices of it.
struct SafetensorsLayout {
  std::string header;            ///< the file's first bytes: the length, then padded JSON
  std::vector<int64_t> offsets;  ///< from the file's start, one per declaration, aligned to its type
  int64_t bytes = 0;             ///< of the whole file
};

/// The metadata gains `format: pt`, which Transformers requires.
SafetensorsLayout lay_out_safetensors(std::span<const TensorDeclaration> tensors,
                                      const SafetensorsMetadata& metadata = {});

struct SafetensorsShard {
  std::string file_name;  ///< model.safetensors, or model-00001-of-00002.safetensors
  Range tensors;          ///< the declarations that it holds
  SafetensorsLayout layout;
};

struct SafetensorsShards {
  static constexpr const char* index_file_name = "model.safetensors.index.json";

  std::vector<SafetensorsShard> shards;
  std::string index;  ///< the text of the index; empty for one shard, which needs none
};

/// Cuts the declarations, in order, into files with at most `max_bytes` of tensors. A larger tensor has a file to
/// itself.
SafetensorsShards shard_safetensors(std::span<const TensorDeclaration> tensors, int64_t max_bytes,
                                    const SafetensorsMetadata& metadata = {});

/// A damaged or truncated file is an InputError.
StoredTensors list_safetensors(const File& file);

SafetensorsMetadata read_safetensors_metadata(const fs::path& path);

}  // namespace trainer
