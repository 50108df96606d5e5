#include "privacy/secret.h"

#include <barrier>
#include <catch2/catch_test_macros.hpp>
#include <future>

#include "base/error.h"

namespace trainer {
namespace {

TEST_CASE("every rank learns the secret, and it is in nothing that travels") {
  constexpr int ranks = 3;
  std::vector<std::string> slots(ranks);
  std::string overheard;
  std::barrier all(ranks);
  const auto take_part = [&](int rank) {
    return share_secret(rank, [&](const std::string& mine) {
      slots[rank] = mine;
      all.arrive_and_wait();
      std::vector<std::string> gathered = slots;
      for (int from = 0; rank == 0 && from < ranks; ++from) overheard += gathered[from];
      all.arrive_and_wait();
      return gathered;
    });
  };
  auto second = std::async(std::launch::async, take_part, 1);
  auto third = std::async(std::launch::async, take_part, 2);
  const std::string secret = take_part(0);
  REQUIRE(secret.size() == 32);
  CHECK(second.get() == secret);
  CHECK(third.get() == secret);
  CHECK(overheard.size() > ranks * secret.size());
  for (size_t at = 0; at + 8 <= secret.size(); ++at) CHECK(overheard.find(secret.substr(at, 8)) == std::string::npos);
}

TEST_CASE("a secret that was altered on its way is refused") {
  int calls = 0;
  const Gather altering = [&](std::string mine) {
    if (++calls == 2) mine.back() ^= 1;
    return std::vector{mine};
  };
  CHECK_THROWS_AS(share_secret(0, altering), Error);
}

}  // namespace
}  // namespace trainer
