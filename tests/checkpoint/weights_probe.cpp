// Copies a folder's weights into sharded safetensors files, for the Python tests to compare and the benchmark to time.
//   weights_probe FROM TO TYPE SLICE SHARD_BYTES
// Floating-point tensors become TYPE, and are read SLICE elements at a time. With "-" for TO nothing is written.
// Prints the name and type of each tensor that is left out.
#include <iostream>

#include "support/probe.h"
#include "weights/safetensors.h"
#include "weights/weight_files.h"

namespace trainer {
namespace {

std::vector<TensorDeclaration> declare(const WeightFiles& weights, std::string_view float_type) {
  const DType as = float_type == "fp32" ? DType::fp32 : float_type == "bf16" ? DType::bf16 : DType::fp16;
  std::vector<TensorDeclaration> tensors;
  for (const std::string& name : weights.names()) {
    const StoredTensor& tensor = *weights.find(name);
    if (tensor.foreign_type.empty()) {
      tensors.push_back({name, tensor.type <= DType::fp64 ? as : tensor.type, tensor.shape});
    } else {
      std::cout << name << ' ' << tensor.foreign_type << '\n';
    }
  }
  return tensors;
}

void run(const std::vector<std::string>& arguments) {
  const WeightFiles weights = WeightFiles::open_folder(arguments.at(0));
  const fs::path folder = arguments.at(1);
  const std::vector<TensorDeclaration> tensors = declare(weights, arguments.at(2));
  const int64_t slice = std::stoll(arguments.at(3));
  const auto [shards, index] = shard_safetensors(tensors, std::stoll(arguments.at(4)));
  std::vector<char> buffer(slice * sizeof(float));
  for (const SafetensorsShard& shard : shards) {
    const File file(folder == "-" ? "/dev/null" : folder / shard.file_name, File::Mode::write);
    file.write(0, shard.layout.header.data(), std::ssize(shard.layout.header));
    for (int64_t i = 0; i < shard.tensors.size(); ++i) {
      const TensorDeclaration& tensor = tensors[shard.tensors.begin + i];
      const int64_t size = size_of(tensor.type);
      for (int64_t at = 0; at * size < tensor.bytes(); at += slice) {
        const Range elements{at, std::min(at + slice, tensor.bytes() / size)};
        weights.read(tensor.name, elements, tensor.type, buffer.data());
        file.write(shard.layout.offsets[i] + at * size, buffer.data(), elements.size() * size);
      }
    }
  }
  if (!index.empty() && folder != "-") write_atomically(folder / SafetensorsShards::index_file_name, index);
}

}  // namespace
}  // namespace trainer

int main(int count, char** arguments) { return trainer::test::probe_main(count, arguments, trainer::run); }
