#include "weights/torch_archive.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>

#include "weights/pickle.h"
#include "weights/zip_directory.h"

namespace trainer {
namespace {

using Kind = PickleValue::Kind;

constexpr int64_t max_pickle_bytes = int64_t{16} << 20;

/// The bytes of the file that hold the storage with a key.
using FindStorage = std::function<Range(std::string_view key)>;

struct StorageType {
  std::string_view python_class;
  std::string_view name;
  int64_t size;
  std::optional<DType> type;
};

/// A persistent id is ("storage", class, key, device, elements), and before 1.6 also the storage that it is a view of.
const StorageType& storage_type(const PickleValue& id) {
  static constexpr std::array<StorageType, 13> types{{
      {"torch.FloatStorage", "float32", 4, DType::fp32},
      {"torch.HalfStorage", "float16", 2, DType::fp16},
      {"torch.BFloat16Storage", "bfloat16", 2, DType::bf16},
      {"torch.DoubleStorage", "float64", 8, DType::fp64},
      {"torch.IntStorage", "int32", 4, DType::int32},
      {"torch.ShortStorage", "int16", 2, DType::int16},
      {"torch.ByteStorage", "uint8", 1, DType::uint8},
      {"torch.LongStorage", "int64", 8, {}},
      {"torch.CharStorage", "int8", 1, {}},
      {"torch.BoolStorage", "bool", 1, {}},
      {"torch.ComplexFloatStorage", "complex64", 8, {}},
      {"torch.ComplexDoubleStorage", "complex128", 16, {}},
      {"torch.storage.UntypedStorage", "untyped", 1, {}},
  }};
  const std::string python_class = id.at(1).as_global();
  const auto* found = std::ranges::find(types, python_class, &StorageType::python_class);
  if (found == types.end()) throw FormatError("holds a {:.100}, which is not supported", python_class);
  if (id.items.size() > 5 && id.at(5).kind != Kind::none) {
    throw FormatError("holds views of storages, from PyTorch before 0.4; load and save it again");
  }
  return *found;
}

std::vector<int64_t> integers(const PickleValue& tuple) {
  std::vector<int64_t> numbers;
  numbers.reserve(tuple.items.size());
  for (const PickleValue* item : tuple.items) numbers.push_back(item->as_integer());
  return numbers;
}

/// The name of the function whose result `value` is; empty for plain data.
std::string maker_of(const PickleValue& value) { return value.kind == Kind::call ? value.at(0).as_global() : ""; }

/// The function that rebuilds a tensor and its arguments, from within a Parameter or a tensor that has attributes.
std::pair<std::string, const PickleValue*> unwrap(const PickleValue& value) {
  const bool parameter = maker_of(value).starts_with("torch._utils._rebuild_parameter");
  const PickleValue& tensor = parameter ? value.at(1).at(0) : value;
  const std::string maker = maker_of(tensor);
  if (maker == "torch._tensor._rebuild_from_type_v2") return {tensor.at(1).at(0).as_global(), &tensor.at(1).at(2)};
  return {maker, maker.empty() ? nullptr : &tensor.at(1)};
}

/// Whether every element of a tensor with these strides, starting at element `first`, lies among `available`.
bool fits(std::span<const int64_t> shape, std::span<const int64_t> strides, int64_t first, int64_t available) {
  if (strides.size() != shape.size() || first < 0 || first >= available) return false;
  int64_t room = available - first - 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t steps = shape[axis] - 1;
    if (strides[axis] < 0 || strides[axis] > (steps > 0 ? room / steps : max_tensor_elements)) return false;
    room -= steps * strides[axis];
  }
  return true;
}

StoredTensor read_tensor(const File& file, std::string_view name, const PickleValue& value, const FindStorage& find) {
  const auto [maker, found_arguments] = unwrap(value);
  const bool names_its_type = maker == "torch._utils._rebuild_tensor_v3";
  if (maker != "torch._utils._rebuild_tensor" && maker != "torch._utils._rebuild_tensor_v2" && !names_its_type) {
    throw FormatError("holds \"{}\", which is not a dense tensor{}; save the model's state_dict() alone", name,
                      maker.empty() ? "" : format_text(" but a call of {:.100}", maker));
  }
  // The arguments are storage, offset, shape, strides, requires_grad, hooks, in version 3 the type, and maybe flags.
  const PickleValue& arguments = *found_arguments;
  const size_t flags_at = names_its_type ? 7 : 6;
  if (arguments.items.size() > flags_at && !arguments.at(flags_at).items.empty()) {
    throw FormatError("holds {} as a negated or conjugated view; save a clone of it", name);
  }
  const PickleValue& id = arguments.at(0).at(0);
  const StorageType& type = storage_type(id);
  StoredTensor tensor{
      .type = type.type.value_or(DType::uint8), .shape = integers(arguments.at(2)), .file = file.path()};
  if (!type.type) tensor.foreign_type = type.name;
  if (names_its_type) tensor.foreign_type = arguments.at(6).as_global();
  check_tensor_limits(file.path(), name, tensor.shape);
  if (tensor.elements() == 0) return tensor;

  const Range storage = find(id.at(2).as_text());
  const int64_t first = arguments.at(1).as_integer();
  const std::vector<int64_t> strides = integers(arguments.at(3));
  if (!fits(tensor.shape, strides, first, storage.size() / type.size)) {
    throw FormatError("is damaged or cut short: tensor {} of shape {} does not fit the {} stored for it", name,
                      format_shape(tensor.shape), format_bytes(storage.size()));
  }
  tensor.offset = storage.begin + first * type.size;
  if (strides != row_major_strides(tensor.shape)) tensor.strides = strides;
  return tensor;
}

/// The keys and values, in turn, of a dict or an OrderedDict.
std::vector<const PickleValue*> entries_of(const PickleValue& root) {
  if (root.kind == Kind::dictionary) return root.items;
  if (maker_of(root) != "collections.OrderedDict") {
    throw FormatError("does not hold a dict of tensors; save the model's state_dict()");
  }
  std::vector<const PickleValue*> entries;
  // Python 2 passes the entries to the constructor, as a list of pairs.
  if (!root.at(1).items.empty()) {
    for (const PickleValue* pair : root.at(1).at(0).items) entries.insert(entries.end(), {&pair->at(0), &pair->at(1)});
  }
  entries.insert(entries.end(), root.items.begin() + 2, root.items.end());
  return entries;
}

StoredTensors read_state_dict(const File& file, const PickleValue& root, const FindStorage& find) {
  const std::vector<const PickleValue*> entries = entries_of(root);
  StoredTensors tensors;
  for (size_t i = 0; i + 1 < entries.size(); i += 2) {
    const std::string_view name = entries[i]->as_text();
    if (!tensors.emplace(name, read_tensor(file, name, *entries[i + 1], find)).second) {
      throw FormatError("is damaged: it holds tensor {} twice", name);
    }
  }
  return tensors;
}

[[noreturn]] void refuse_big_endian() {
  throw FormatError("was saved on a big-endian machine; convert it to safetensors");
}

StoredTensors list_zip(const File& file) {
  const ZipDirectory zip(file);
  const std::string folder = zip.first().substr(0, zip.first().find('/') + 1);
  if (zip.contains(folder + "byteorder") && zip.read(folder + "byteorder", 16) != "little") refuse_big_endian();
  const std::string bytes = zip.read(folder + "data.pkl", max_pickle_bytes);
  ByteCursor cursor(bytes, "pickle");
  return read_state_dict(file, Pickle(cursor).root(),
                         [&](std::string_view key) { return zip.find(format_text("{}data/{}", folder, key)); });
}

/// The storages follow each other from `offset` in the order of `keys`, each after its number of elements. One that the
/// file's end cuts keeps what there is of it, so that the error can name a tensor.
std::map<std::string_view, Range> place_storages(const File& file, const Pickle& state, const PickleValue& keys,
                                                 int64_t offset) {
  std::map<std::string_view, const PickleValue*> ids;
  for (const PickleValue& value : state.values()) {
    if (value.kind == Kind::persistent && value.at(0).at(0).as_text() == "storage") {
      ids[value.at(0).at(2).as_text()] = &value.at(0);
    }
  }
  const int64_t end = file.size();
  std::map<std::string_view, Range> storages;
  for (const PickleValue* key : keys.items) {
    const auto id = ids.find(key->as_text());
    int64_t count = 0;
    if (file.read_some(offset, &count, sizeof count) < static_cast<int64_t>(sizeof count)) break;
    if (id == ids.end() || count != id->second->at(4).as_integer() || count < 0 || count > max_tensor_elements) {
      throw FormatError("is damaged: its storage {:.100} is not the one that its pickle declares", key->text);
    }
    offset += sizeof count;
    const Range bytes{offset, std::min(end, offset + count * storage_type(*id->second).size)};
    storages[id->first] = bytes;
    offset = bytes.end;
  }
  return storages;
}

/// Five pickles (a magic number, a version, facts about the machine, the object, the storages' keys), then the
/// storages.
StoredTensors list_legacy(const File& file) {
  std::string head(std::min(file.size(), max_pickle_bytes), '\0');
  file.read(0, head.data(), std::ssize(head));
  ByteCursor cursor(head, "pickle");
  if (Pickle(cursor).root().text != "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" ||
      Pickle(cursor).root().integer != 1001) {
    throw FormatError("is a pickle that torch.save did not write");
  }
  const Pickle machine(cursor);
  for (size_t i = 0; i < machine.root().items.size(); i += 2) {
    if (machine.root().at(i).text == "little_endian" && machine.root().at(i + 1).integer == 0) refuse_big_endian();
  }
  const Pickle state(cursor);
  const Pickle keys(cursor);
  auto storages = place_storages(file, state, keys.root(), std::ssize(head) - std::ssize(cursor.rest()));
  return read_state_dict(file, state.root(), [&](std::string_view key) { return storages[key]; });
}

}  // namespace

StoredTensors list_torch_archive(const File& file) try {
  char first = 0;
  file.read(0, &first, 1);
  return first == 'P' ? list_zip(file) : list_legacy(file);
} catch (const FormatError& error) {
  throw InputError("{} {}", file.path().string(), error.what());
}

}  // namespace trainer
