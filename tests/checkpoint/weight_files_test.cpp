#include "weights/weight_files.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "support/folders.h"
#include "weights/safetensors.h"

namespace trainer {
namespace {

using Names = std::vector<std::string>;
using Shape = std::vector<int64_t>;

auto says(const std::string& text) { return Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(text)); }

std::string safetensors(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + std::string(data_bytes, '\0');
}

std::string one_tensor(const std::string& name, const std::string& type = "F32") {
  return safetensors(std::format(R"({{"{}":{{"dtype":"{}","shape":[2],"data_offsets":[0,8]}}}})", name, type), 8);
}

TEST_CASE("writers fill their own slices of one file, and threads read theirs") {
  const test::ScratchFolder folder;
  const std::vector<TensorDeclaration> tensors{{"odd", DType::uint8, {3}}, {"w\"1", DType::fp32, {7, 1001}}};
  const SafetensorsLayout layout = lay_out_safetensors(tensors, {{"step", "3"}});
  CHECK(layout.offsets[1] % 8 == 0);
  std::vector<float> values(7007);
  std::iota(values.begin(), values.end(), 0);
  const fs::path path = folder / "model.safetensors";
  for (const int rank : {2, 0, 1}) {
    const Range part = even_part(7007, 3, rank);
    File(path, File::Mode::write).write(layout.offsets[1] + 4 * part.begin, &values[part.begin], 4 * part.size());
  }
  File(path, File::Mode::write).write(layout.offsets[0], "abc", 3);
  File(path, File::Mode::write).write(0, layout.header.data(), std::ssize(layout.header));
  CHECK(std::cmp_equal(fs::file_size(path), layout.bytes));
  CHECK(read_safetensors_metadata(path) == SafetensorsMetadata{{"format", "pt"}, {"step", "3"}});

  const WeightFiles weights = WeightFiles::open_folder(folder.path());
  CHECK(weights.names() == Names{"odd", "w\"1"});
  std::vector<double> read(7007);
  std::vector<std::jthread> threads(4);
  for (int i = 0; i < 4; ++i) {
    const Range part = even_part(7007, 4, i);
    threads[i] = std::jthread([&, part] { weights.read("w\"1", part, DType::fp64, &read[part.begin]); });
  }
  threads.clear();
  CHECK(std::ranges::equal(read, values));
}

TEST_CASE("shards keep the order and the limit") {
  const std::vector<TensorDeclaration> tensors{
      {"a", DType::fp32, {9}}, {"b", DType::fp32, {2}}, {"c", DType::bf16, {4}}, {"d", DType::uint8, {1}}};
  const auto [shards, index] = shard_safetensors(tensors, 16);
  REQUIRE(shards.size() == 3);
  CHECK(shards[1].file_name == "model-00002-of-00003.safetensors");
  CHECK(shards[1].tensors == Range{1, 3});
  CHECK_THAT(index, Catch::Matchers::ContainsSubstring("\"total_size\": 53"));
  CHECK(shard_safetensors(tensors, 53).shards.at(0).file_name == "model.safetensors");
  CHECK(shard_safetensors(tensors, 53).index.empty());
}

TEST_CASE("a header whose length looks like a pickle is still safetensors") {
  const test::ScratchFolder folder;
  folder.write("adapter_model.safetensors", safetensors("{}" + std::string(0x0280 - 2, ' '), 0));
  CHECK(WeightFiles::open_folder(folder.path()).names().empty());
}

TEST_CASE("a damaged file is named with its fault") {
  const std::string entry = R"({"dtype":"F16","shape":[4],"data_offsets":[0,8]})";
  const auto [content, message] = GENERATE_COPY(table<std::string, std::string>({
      {"", "model.safetensors (0 B) is neither"},
      {"<!DOCTYPE html>", "is neither"},
      {"version https://git-lfs.github.com/spec/v1\n", "model.safetensors is a Git LFS pointer"},
      {one_tensor("w").substr(0, 20), "is cut short"},
      {safetensors("{\"w\":" + entry + "}", 7), "is cut short: tensor w lacks its last 1 B"},
      {safetensors("{\"a\":" + entry + ",\"b\":" + entry + "}", 8), "b overlaps"},
      {one_tensor("w", "F16"), "w.shape is [2], which does not match its 8 bytes of F16"},
      {safetensors(R"({"w":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0), "impossible"},
      {safetensors(R"({"w":{"dtype":"U8","shape":[0],"data_offsets":[-1,-1]}})", 0), "w.data_offsets"},
      {safetensors(R"({"w":{}})", 0), "needs a dtype"},
      {safetensors("{w", 0), "not valid JSON"},
  }));
  const test::ScratchFolder folder;
  folder.write("model.safetensors", content);
  CHECK_THROWS_MATCHES(WeightFiles::open_folder(folder.path()), InputError, says(message));
}

TEST_CASE("an index names only whole shards within its folder") {
  const test::ScratchFolder folder;
  const fs::path outside = folder.write("outside", one_tensor("b"));
  folder.write("model/one", one_tensor("a"));
  folder.write("model/copy", one_tensor("a"));
  CHECK_THROWS_MATCHES(WeightFiles::open_folder(folder / "model"), InputError, says("holds no weights"));
  for (const auto& [shard, message] : std::map<std::string, std::string>{
           {"../outside", "within the index's folder"},
           {outside.string(), "within the index's folder"},
           {"one\\u0000", "within the index's folder"},
           {"two", "two is missing, though model.safetensors.index.json lists it for tensor b"},
           {"one", "one lacks tensor b"},
           {"copy", "tensor a is in both"},
       }) {
    folder.write("model/model.safetensors.index.json", R"({"weight_map": {"a": "one", "b": ")" + shard + "\"}}");
    CHECK_THROWS_MATCHES(WeightFiles::open_folder(folder / "model"), InputError, says(message));
  }
}

TEST_CASE("a missing, misshapen or unreadable tensor is named") {
  const test::ScratchFolder folder;
  const WeightFiles weights = WeightFiles::open_files(std::vector{folder.write("1", one_tensor("wte")),
                                                                  folder.write("2", one_tensor("mask", "U32")),
                                                                  folder.write("3", one_tensor("ids", "I32"))});
  CHECK(weights.require(Names{"transformer.wte", "wte"}, Shape{2}) == "wte");
  CHECK_THROWS_MATCHES(weights.require(Names{"wpe"}, Shape{2}), InputError, says("lacks tensor wpe"));
  CHECK_THROWS_MATCHES(weights.require(Names{"wte"}, Shape{1, 2}), InputError, says("wte has the shape [2], but"));
  float value = 0;
  CHECK_THROWS_MATCHES(weights.read("mask", {0, 1}, DType::uint8, &value), InputError, says("mask holds U32"));
  CHECK_THROWS_MATCHES(weights.read("ids", {0, 1}, DType::fp32, &value), InputError, says("ids holds int32"));
  CHECK_THROWS_AS(weights.read("wte", {2, 3}, DType::fp32, &value), Error);
}

}  // namespace
}  // namespace trainer
