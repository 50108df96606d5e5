#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/files.h"
#include "base/sizes.h"

namespace trainer {

/// Where a tensor lies in a file. The parsers have checked that all of it does.
struct StoredTensor {
  DType type = DType::uint8;
  std::vector<int64_t> shape;
  fs::path file;
  int64_t offset = 0;            ///< of the first element, in bytes
  std::vector<int64_t> strides;  ///< in elements; empty if the tensor is row-major and has no gaps
  std::string foreign_type;      ///< the name of a type that DType lacks, such as bool; `type` then means nothing

  int64_t elements() const;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

/// Limits that keep a parser's memory in proportion to its file, and its sums within 63 bits.
constexpr size_t max_tensor_name = 1024;
constexpr size_t max_tensor_rank = 16;
constexpr int64_t max_tensor_elements = int64_t{1} << 48;

/// Throws an InputError if the name or the shape is negative or beyond those limits.
void check_tensor_limits(const fs::path& file, std::string_view name, std::span<const int64_t> shape);

std::vector<int64_t> row_major_strides(std::span<const int64_t> shape);

/// "[768, 2304]"
std::string format_shape(std::span<const int64_t> shape);

/// Reads `elements` of the row-major flattened tensor into `out`, through a buffer of a few megabytes. `as` is the
/// tensor's type, or both are floating-point.
void read_elements(const File& file, const StoredTensor& tensor, Range elements, DType as, void* out);

}  // namespace trainer
