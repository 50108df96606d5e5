#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <set>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"
#include "support/folders.h"

namespace trainer {
using Catch::Matchers::ContainsSubstring;

TEST_CASE("a permutation reaches every index once") {
  for (const uint64_t size : {1, 2, 3, 17, 64, 1000, 4097}) {
    std::set<uint64_t> reached;
    for (uint64_t i = 0; i < size; ++i) reached.insert(Random(size, Purpose::shuffle).permuted(i, size));
    CHECK(reached.size() == size);
    CHECK(*reached.rbegin() == size - 1);
  }
}

TEST_CASE("normal numbers have unit variance, and forks are uncorrelated") {
  const Random random(1, Purpose::initialization);
  constexpr int count = 200'000;
  double sum = 0;
  double squares = 0;
  double products = 0;
  for (int i = 0; i < count; ++i) {
    const double value = random.fork(0).normal(i);
    sum += value;
    squares += value * value;
    products += value * random.fork(1).normal(i);
  }
  CHECK(std::abs(sum / count) < 0.01);
  CHECK(std::abs(squares / count - 1) < 0.02);
  CHECK(std::abs(products / count) < 0.01);
}

TEST_CASE("even parts tile their whole") {
  for (const int64_t total : {0, 1, 7, 64}) {
    int64_t next = 0;
    for (int part = 0; part < 3; ++part) {
      CHECK(even_part(total, 3, part).begin == next);
      next = even_part(total, 3, part).end;
    }
    CHECK(next == total);
  }
}

TEST_CASE("conversion rounds to nearest even") {
  const std::vector<float> values{1.0F, 1.00390625F, 1.01171875F, -2.5F};
  std::vector<uint16_t> bits(values.size());
  convert(values.data(), DType::fp32, bits.data(), DType::bf16, 4);
  CHECK(bits == std::vector<uint16_t>{0x3F80, 0x3F80, 0x3F82, 0xC020});
  convert(values.data(), DType::fp32, bits.data(), DType::fp16, 4);
  CHECK(bits == std::vector<uint16_t>{0x3C00, 0x3C04, 0x3C0C, 0xC100});
}

TEST_CASE("sizes read well") {
  CHECK(format_bytes(3 << 29) == "1.50 GiB");
  CHECK(format_count(6'050'882'784) == "6,050,882,784");
  CHECK(format_duration(13'800) == "3h50m");
  CHECK(nearest("lerning", std::vector<std::string>{"lr", "learning"}) == "learning");
}

TEST_CASE("files are replaced whole, and errors name them") {
  const test::ScratchFolder folder;
  write_atomically(folder / "a", "\xEF\xBB\xBFold");
  CHECK(read_text(folder / "a") == "old");
  write_atomically(folder / "a", "new");
  CHECK(read_text(folder / "a") == "new");
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
  CHECK_THROWS_WITH(read_text(folder / "missing"), ContainsSubstring("missing: No such file"));
  CHECK_THROWS_WITH(read_text(folder / "a", 2), ContainsSubstring("above the limit"));
}

}  // namespace trainer
