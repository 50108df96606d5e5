#include "checkpoint/checkpoint.h"

#include <charconv>
#include <utility>

#include "weights/safetensors.h"

namespace trainer {

struct Checkpoint::Index {
  struct Piece {
    Range elements;
    const CheckedFile* file;
    int64_t offset;
    DType type;

    void read(CheckedReader& reader, Range within, float* out) const {
      const int64_t start = offset + (within.begin - elements.begin) * size_of(type);
      const int64_t bytes = within.size() * size_of(type);
      if (type == DType::fp32) return reader.read(*file, start, out, bytes);
      std::vector<std::byte> stored(bytes);
      reader.read(*file, start, stored.data(), bytes);
      convert(stored.data(), type, out, DType::fp32, within.size());
    }
  };

  void add(const CheckedFile& part, CheckedReader& reader) {
    part.check_size();
    int64_t header_bytes = 0;
    reader.read(part, 0, &header_bytes, sizeof header_bytes);
    reader.verify(part, header_bytes + int64_t{sizeof header_bytes});
    for (const auto& [name, tensor] : list_safetensors(File(part.path, File::Mode::read))) {
      const size_t at = name.rfind('@');
      int64_t first = -1;
      std::from_chars(name.data() + at + 1, name.data() + name.size(), first);
      if (first < 0 || first > max_tensor_elements || (tensor.type != DType::fp32 && tensor.type != DType::bf16)) {
        throw DamageError("{} holds the tensor {}, which no checkpoint has", part.path.string(), name);
      }
      pieces[name.substr(0, at)][first] = {{first, first + tensor.elements()}, &part, tensor.offset, tensor.type};
    }
  }

  /// Null unless the pieces hold each of `size` elements once.
  const std::map<int64_t, Piece>* tiling(const std::string& name, int64_t size) const {
    const auto found = pieces.find(name);
    if (found == pieces.end()) return nullptr;
    int64_t end = 0;
    for (const auto& [first, piece] : found->second) {
      if (first != std::exchange(end, piece.elements.end)) return nullptr;
    }
    return end == size ? &found->second : nullptr;
  }

  Manifest manifest;
  std::map<std::string, std::map<int64_t, Piece>> pieces;  ///< by saved name and first element
};

bool Checkpoint::is_one(const fs::path& folder) {
  return fs::exists(folder / Manifest::file_name) || fs::exists(folder / part_name(0));
}

Checkpoint::Checkpoint(const fs::path& folder) : folder_(folder) {
  const auto index = std::make_shared<Index>(read_manifest(folder));
  CheckedReader reader;
  for (const CheckedFile& part : index->manifest.parts) index->add(part, reader);
  index_ = index;
}

const CheckpointInfo& Checkpoint::info() const { return index_->manifest.info; }

bool Checkpoint::holds(const ParamSpec& spec) const { return index_->pieces.contains(saved_name(Field::master, spec)); }

ParamSource Checkpoint::source(Field field) const {
  return [*this, field, reader = std::make_shared<CheckedReader>()](const ParamSpec& spec, Range elements, float* out) {
    const auto* pieces = index_->tiling(saved_name(field, spec), spec.size());
    if (pieces == nullptr) {
      throw InputError("{} is of another model: it has no {} of {} elements", folder_.string(), saved_name(field, spec),
                       format_count(spec.size()));
    }
    for (const auto& [first, piece] : *pieces) {
      const Range common = piece.elements.overlap(elements);
      if (!common.empty()) piece.read(*reader, common, out + (common.begin - elements.begin));
    }
  };
}

ParamSource Checkpoint::weights(ParamSource base) const {
  return
      [*this, masters = source(Field::master), base = std::move(base)](
          const ParamSpec& spec, Range elements, float* out) { (holds(spec) ? masters : base)(spec, elements, out); };
}

void Checkpoint::verify(int share, int shares) const {
  const std::vector<CheckedFile>& parts = index_->manifest.parts;
  CheckedReader reader;
  for (size_t i = share; i < parts.size(); i += shares) reader.verify(parts[i], parts[i].sums.bytes);
}

}  // namespace trainer
