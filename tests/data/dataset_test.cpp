#include "data/dataset.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <future>
#include <numeric>
#include <random>

#include "base/log.h"
#include "data/sampler.h"
#include "examples/end_tokens.h"
#include "support/folders.h"

namespace trainer {
namespace {

using Catch::Matchers::ContainsSubstring;
using Ids = std::vector<int32_t>;

/// A corpus in a scratch folder, with its own cache and the byte tokenizer.
struct Corpus {
  test::ScratchFolder folder;
  DataConfig config{.cache = folder / "cache"};
  DataRequest request{.sequence_length = 4, .vocabulary = 100'000, .seed = 1, .tokenizer = Tokenizer::bytes};

  explicit Corpus(std::string_view content, const char* name = "a.jsonl") {
    config.train = {folder.write(name, content)};
    log::set_level(log::Level::error);
  }

  DataSets open() const { return open_data(config, request); }
  Dataset train() const { return *open().train; }

  std::vector<fs::path> cached(std::string_view name) const {
    std::vector<fs::path> paths;
    for (const auto& entry : fs::recursive_directory_iterator(config.cache)) {
      if (entry.is_regular_file() && entry.path().filename() == name) paths.push_back(entry);
    }
    return paths;
  }
};

/// Documents of random lengths whose ids count up from 0, so that a token tells where it came from.
std::string counting_rows(int documents, int longest, std::mt19937& random) {
  std::string rows;
  for (int i = 0, id = 0; i < documents; ++i) {
    rows += std::format(R"({{"input_ids": [{})", id++);
    for (auto more = random() % longest; more > 0; --more) rows += std::format(", {}", id++);
    rows += "]}\n";
  }
  return rows;
}

std::vector<Ids> tokens_of(const Dataset& data) {
  std::vector<Ids> all;
  all.reserve(data.size());
  for (int64_t i = 0; i < data.size(); ++i) all.push_back(data.sequence(i).tokens);
  return all;
}

TEST_CASE("concat joins documents, keeps the short last block, and gives n - 1 targets") {
  const Corpus corpus("{\"text\": \"ab\"}\n{\"text\": \"\"}\n{\"text\": null}\n{\"text\": \"cde\"}");
  const Dataset data = corpus.train();
  CHECK(tokens_of(data) == std::vector<Ids>{{'a', 'b', 256, 'c'}, {'d', 'e', 256}});
  CHECK(data.sequence(0).targets == Ids{'b', 256, 'c', -1});
  CHECK(data.sequence(0).starts == Ids{0});
  CHECK(data.tokens() == 7);
}

TEST_CASE("documents are packed whole, truncated if too long, and never predict each other") {
  Corpus corpus(
      R"([{"input_ids": [1, 2]}, {"input_ids": [3, 70000]}, {"input_ids": [5]}, {"input_ids": [6, 7, 8, 9, 10]}])");
  corpus.config.packing = Packing::documents;
  const Dataset data = corpus.train();
  CHECK(tokens_of(data) == std::vector<Ids>{{1, 2, 3, 70000}, {5}, {6, 7, 8, 9}});
  CHECK(data.sequence(0).targets == Ids{2, -1, 70000, -1});
  CHECK(data.sequence(0).starts == Ids{0, 2});
  CHECK(data.tokens() == 9);
}

TEST_CASE("targets follow positions, so an id that also pads is still learnt") {
  Corpus corpus(
      R"({"input_ids": [0, 7, 7, 0, 0], "labels": [-100, -100, 7, 0, -100], "attention_mask": [1, 1, 1, 1, 0]})");
  corpus.request.sequence_length = 8;
  CHECK(corpus.train().sequence(0).targets == Ids{-1, 7, 0, -1});
}

TEST_CASE("a validation fraction divides the sequences, and both sides keep their order") {
  std::mt19937 random(GENERATE(1, 2, 3, 4));
  Corpus corpus(counting_rows(20 + static_cast<int>(random() % 200), 6, random));
  corpus.config.packing = GENERATE(Packing::concat, Packing::documents);
  if (corpus.config.packing == Packing::concat) corpus.config.version = 1;
  const Dataset whole = corpus.train();
  corpus.config.validation_fraction = GENERATE(0.001, 0.3, 0.999);
  const DataSets sets = corpus.open();
  const std::vector<Ids> train = tokens_of(*sets.train);
  const std::vector<Ids> validation = tokens_of(*sets.validation);
  std::vector<Ids> merged;
  std::ranges::merge(train, validation, std::back_inserter(merged));
  CHECK(merged == tokens_of(whole));
  const double asked = corpus.config.validation_fraction * static_cast<double>(whole.size());
  CHECK(std::abs(static_cast<double>(validation.size()) - asked) <= 1);

  corpus.config.max_sequences = 5;
  const Dataset limited = corpus.train();
  CHECK(tokens_of(limited) == std::vector(train.begin(), train.begin() + std::min<int64_t>(5, std::ssize(train))));
  for (const Dataset& data : {*sets.train, *sets.validation, limited}) {
    int64_t tokens = 0;
    for (const Ids& ids : tokens_of(data)) tokens += std::ssize(ids);
    CHECK(data.tokens() == tokens);
  }
  corpus.request.validation_only = true;
  CHECK(tokens_of(*corpus.open().validation) == validation);
  CHECK_FALSE(corpus.open().train);
}

TEST_CASE("the fingerprint follows the content, not the path or the format") {
  const std::string first = Corpus("{\"text\": \"hello\"}\n").train().fingerprint();
  CHECK(Corpus("hello", "b.txt").train().fingerprint() == first);
  CHECK(Corpus("hellp", "b.txt").train().fingerprint() != first);
  Corpus longer("hello", "b.txt");
  longer.request.sequence_length = 5;
  CHECK(longer.train().fingerprint() != first);
}

TEST_CASE("rows of ids need no tokenizer, cold or warm") {
  Corpus corpus(R"({"input_ids": [1, 2]})");
  corpus.request.tokenizer = []() -> Tokenizer { throw Error("a tokenizer was asked for"); };
  CHECK(corpus.train().tokens() == 2);
  CHECK(corpus.train().tokens() == 2);
}

TEST_CASE("the cache is reused until its inputs change, and rebuilt if it is damaged") {
  Corpus corpus("abc", "a.txt");
  corpus.open();
  const fs::path tokens = corpus.cached("tokens").at(0);
  const auto written = fs::last_write_time(tokens);
  corpus.request.sequence_length = 8;
  corpus.open();
  CHECK(corpus.cached("tokens").size() == 1);
  CHECK(fs::last_write_time(tokens) == written);

  fs::resize_file(tokens, 2);
  CHECK(tokens_of(corpus.train()) == std::vector<Ids>{{'a', 'b', 'c', 256}});

  const auto modified = fs::last_write_time(corpus.config.train[0]);
  fs::last_write_time(corpus.folder.write("a.txt", "xyz"), modified);
  CHECK(tokens_of(corpus.train()) == std::vector<Ids>{{'x', 'y', 'z', 256}});
  corpus.config.append_eos = false;
  CHECK(corpus.train().tokens() == 3);
  corpus.request.vocabulary = 'z';
  CHECK_THROWS_WITH(corpus.open(), ContainsSubstring("a.txt:1: row 1 has the token \"z\", with id 122"));
}

TEST_CASE("damage during a run is mended, unless the files have changed too") {
  Corpus corpus(std::string(10'000, 'a'), "a.txt");
  const Dataset data = corpus.train();
  const auto damage = [&] { File(corpus.cached("tokens").at(0), File::Mode::write).write(5000, "\0\0", 2); };
  const std::vector<Ids> expected = tokens_of(data);
  damage();
  CHECK(tokens_of(data) == expected);
  damage();
  corpus.folder.write("a.txt", std::string(10'000, 'b'));
  CHECK_THROWS_WITH(tokens_of(data), ContainsSubstring("files have changed"));
}

TEST_CASE("the end tokens are the special token that closes an answer, and the EOS") {
  const test::ScratchFolder folder;
  Tokenizer::bytes().save(folder / "t");
  folder.write("t/tokenizer_config.json", R"({"additional_special_tokens": ["<|im_end|>"]})");
  const Tokenizer tokenizer = Tokenizer::load(folder / "t");
  CHECK(taught_end_tokens({}, tokenizer) == Ids{256});
  CHECK(taught_end_tokens({.chat = "chatml"}, tokenizer) == Ids{257, 256});
  CHECK(taught_end_tokens({.chat = "llama3"}, tokenizer) == Ids{256});
  CHECK(taught_end_tokens({.completion = "{a}<|im_end|><|endoftext|>"}, tokenizer) == Ids{257, 256});
  CHECK(taught_end_tokens({.completion = "{a}<|im_end|> and on"}, tokenizer) == Ids{256});
}

TEST_CASE("jobs that build one cache at once agree") {
  std::mt19937 random(5);
  Corpus corpus(counting_rows(8000, 12, random));
  corpus.config.packing = Packing::documents;
  std::vector<std::future<Dataset>> jobs(6);
  for (auto& job : jobs) job = std::async(std::launch::async, [&] { return corpus.train(); });
  const std::vector<Ids> expected = tokens_of(corpus.train());
  for (auto& job : jobs) CHECK(tokens_of(job.get()) == expected);
  CHECK(std::ranges::is_sorted(expected));
  CHECK(corpus.cached("tokens").size() == 1);
}

TEST_CASE("data that teaches nothing is refused") {
  CHECK_THROWS_WITH(Corpus("").open(), ContainsSubstring("data.train is empty"));
  CHECK_THROWS_WITH(Corpus("", "a.txt").open(), ContainsSubstring("data.train is empty"));
  CHECK_THROWS_WITH(Corpus(R"({"input_ids": [1]})").open(), ContainsSubstring("no token to predict"));
  Corpus single("ab", "a.txt");
  single.config.validation_fraction = 0.5;
  CHECK_THROWS_WITH(single.open(), ContainsSubstring("only one sequence"));
}

TEST_CASE("a sequence is at most as long as the model's context") {
  CHECK(sequence_length({}, 512) == 512);
  CHECK(sequence_length({}, 8192) == 2048);
  CHECK(sequence_length({.sequence_length = 4096}, 8192) == 4096);
  CHECK_THROWS_AS(sequence_length({.sequence_length = 513}, 512), SettingError);
}

std::vector<int64_t> epoch_of(const Sampler& sampler, int64_t epoch) {
  std::vector<int64_t> order;
  for (int64_t step = 0; step < sampler.steps_per_epoch(); ++step) {
    std::ranges::copy(sampler.batch(epoch * sampler.steps_per_epoch() + step), std::back_inserter(order));
  }
  return order;
}

TEST_CASE("an unshuffled sampler takes batches in order, with a short last one") {
  const Sampler sampler(5, 2, false, 0);
  CHECK(sampler.steps_per_epoch() == 3);
  CHECK(sampler.batch(2) == std::vector<int64_t>{4});
  CHECK(sampler.batch(4) == std::vector<int64_t>{2, 3});
  CHECK(Sampler(3, 8, false, 0).batch(7) == std::vector<int64_t>{0, 1, 2});
}

TEST_CASE("each shuffled epoch is a new permutation, whatever the batch size") {
  const int64_t size = GENERATE(17, 64, 1000);
  const Sampler sampler(size, 7, true, 3);
  std::vector<int64_t> all(size);
  std::iota(all.begin(), all.end(), 0);
  for (int64_t epoch = 0; epoch < 3; ++epoch) {
    std::vector<int64_t> order = epoch_of(sampler, epoch);
    CHECK(order == epoch_of(Sampler(size, 4, true, 3), epoch));
    CHECK(order != epoch_of(sampler, epoch + 1));
    CHECK(order != epoch_of(Sampler(size, 7, true, 4), epoch));
    std::ranges::sort(order);
    CHECK(order == all);
  }
}

}  // namespace
}  // namespace trainer
