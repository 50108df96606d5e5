#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "base/error.h"
#include "weights/stored_tensor.h"

namespace trainer::test {

/// Lists the tensors in some bytes. The parser may refuse them, but whatever it lists must then be readable.
inline void fuzz_weights(const uint8_t* data, size_t size, StoredTensors (*list)(const File&)) {
  static const int descriptor = ::memfd_create("weights", 0);
  const File file("/proc/self/fd/" + std::to_string(descriptor), File::Mode::create);
  file.write(0, data, size);
  StoredTensors tensors;
  try {
    tensors = list(file);
  } catch (const InputError&) {
    return;
  }
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.foreign_type.empty()) continue;
    const int64_t count = std::min<int64_t>(tensor.elements(), 500);
    const DType as = tensor.type == DType::bf16 ? DType::fp32 : tensor.type;
    std::vector<char> out(count * size_of(as));
    read_elements(file, tensor, {count / 3, count}, as, out.data());
    read_elements(file, tensor, {tensor.elements() - count, tensor.elements()}, as, out.data());
  }
}

}  // namespace trainer::test
