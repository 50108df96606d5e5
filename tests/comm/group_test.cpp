// These cases hold on any number of ranks. test_ranks.py runs them under mpirun.

#include "comm/group.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "base/error.h"
#include "base/random.h"
#include "comm/self_check.h"

namespace trainer {
namespace {

const Ranks& world() {
  static const Job job;
  return job.ranks();
}

struct Values {
  Values(DType type, int64_t count) : bytes(count * size_of(type), '\0'), type(type), count(count) {}

  Tensor tensor() { return Tensor::dense(bytes.data(), type, 1, count); }
  std::string part(Range range) const {
    return bytes.substr(range.begin * size_of(type), range.size() * size_of(type));
  }

  std::string bytes;
  DType type;
  int64_t count;
};

Values values_of(int rank, DType type, int64_t count) {
  const Random random = Random(rank, Purpose::initialization);
  std::vector<double> drawn(count);
  for (int64_t i = 0; i < count; ++i) drawn[i] = random.uniform(i) - 0.5;
  Values values(type, count);
  convert(drawn.data(), DType::fp64, values.bytes.data(), type, count);
  return values;
}

/// Added in rank order in fp32 or fp64, and rounded once.
Values sum_of_all(DType type, int64_t count) {
  std::vector<double> sum(count);
  std::vector<double> term(count);
  for (int rank = 0; rank < world().size(); ++rank) {
    convert(values_of(rank, type, count).bytes.data(), type, term.data(), DType::fp64, count);
    for (int64_t i = 0; i < count; ++i) {
      sum[i] = type == DType::fp64 ? sum[i] + term[i] : static_cast<float>(sum[i]) + static_cast<float>(term[i]);
    }
  }
  Values values(type, count);
  convert(sum.data(), DType::fp64, values.bytes.data(), type, count);
  return values;
}

void check_sums(Group& group, Stream& stream, DType type, int64_t count) {
  CAPTURE(name_of(type), count);
  const Range mine = even_part(count, group.size(), group.rank());
  const Values expected = sum_of_all(type, count);
  Values apart = values_of(group.rank(), type, count);
  Values in_place = apart;
  Values reduced = apart;
  Values part(type, mine.size());
  Values gathered(type, count);
  group.reduce_scatter(stream, part.tensor(), apart.tensor());
  group.all_gather(stream, gathered.tensor(), part.tensor());
  group.reduce_scatter(stream, in_place.tensor().col_range(mine), in_place.tensor());
  group.all_reduce(stream, reduced.tensor());
  stream.synchronize();
  CHECK((part.bytes == expected.part(mine)));
  CHECK((gathered.bytes == expected.bytes));
  CHECK((in_place.part(mine) == expected.part(mine)));
  CHECK((reduced.bytes == expected.bytes));
}

TEST_CASE("collectives are exact to the bit, in every type and with uneven or empty parts") {
  const auto device = open_cpu(1);
  const auto group = open_mpi_group(world());
  for (const DType type : {DType::fp32, DType::bf16, DType::fp16, DType::fp64}) {
    for (const int64_t count : {0, 1, 2, 7, 1025, 4099}) check_sums(*group, device->transfer(), type, count);
  }
  // Just over one round of a reduction, so that only some ranks have a part in the second.
  check_sums(*group, device->transfer(), DType::fp64, (int64_t{1} << 19) / world().size() * world().size() + 1);
}

TEST_CASE("an all-to-all gives each member its part of every other's tensor") {
  const auto device = open_cpu(1);
  const auto group = open_group(world(), DeviceKind::cpu);
  for (const int64_t each : {0, 1, 1025}) {
    const int64_t count = each * group->size();
    Values in = values_of(group->rank(), DType::bf16, count);
    Values out(DType::bf16, count);
    group->all_to_all(device->exchange(), out.tensor(), in.tensor());
    device->exchange().synchronize();
    const auto part = [&](int member) { return Range{0, each}.shifted(member * each); };
    for (int from = 0; from < group->size(); ++from)
      CHECK((out.part(part(from)) == values_of(from, DType::bf16, count).part(part(group->rank()))));
  }
}

TEST_CASE("a failure on one rank is thrown on all, with its class and key") {
  const auto fail = [] {
    if (world().rank() == world().size() - 1) throw SettingError("data.train", "is missing");
  };
  CHECK_THROWS_AS(world().together(fail), SettingError);
  CHECK_THROWS_WITH(world().together(fail), Catch::Matchers::StartsWith("data.train is missing"));
}

/// Rank 0 of two, whose peer's data never arrives.
TEST_CASE("the self-check finds a group that moves nothing") {
  const auto device = open_cpu(1);
  const auto checks = check_collectives(*open_dry_group(0, 2, Reach::host, nullptr), *device, 4096);
  REQUIRE(checks.size() == 5);
  for (const CollectiveCheck& check : checks) CHECK(check.wrong > 1000);
}

}  // namespace
}  // namespace trainer
