#include "output/folder_lock.h"

#include <sys/file.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "base/error.h"
#include "support/folders.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;

/// A beat from a host whose flock this one cannot see.
void beat_elsewhere(const test::ScratchFolder& folder, int count) {
  const std::string text = std::format("process 7 on elsewhere\n{:<9}", count);
  File(folder / ".lock", File::Mode::write).write(0, text.data(), std::ssize(text));
}

TEST_CASE("a job on another host holds a folder by its beats alone") {
  const test::ScratchFolder folder;
  beat_elsewhere(folder, 0);
  const std::jthread other([&](const std::stop_token& stop) {
    for (int count = 1; !stop.stop_requested(); ++count) {
      beat_elsewhere(folder, count);
      std::this_thread::sleep_for(10ms);
    }
  });
  CHECK_THROWS_WITH(FolderLock(folder.path(), 200ms), ContainsSubstring("in use by process 7 on elsewhere"));
}

TEST_CASE("a host that has died loses the folder, even while the file system holds its lock") {
  const test::ScratchFolder folder;
  beat_elsewhere(folder, 0);
  const File stale(folder / ".lock", File::Mode::write);
  SECTION("released") {}
  SECTION("held") { REQUIRE(flock(stale.descriptor(), LOCK_EX) == 0); }
  const FolderLock lock(folder.path(), 2ms);
  CHECK_THAT(read_text(folder / ".lock"), !ContainsSubstring("elsewhere"));
}

TEST_CASE("a suspended job on this host keeps the folder") {
  const test::ScratchFolder folder;
  const FolderLock silent(folder.path(), 1h);
  CHECK_THROWS_AS(FolderLock(folder.path(), 2ms), InputError);
}

TEST_CASE("a job that was taken for dead finds out, and leaves the lock to the other") {
  const test::ScratchFolder folder;
  {
    const FolderLock lock(folder.path(), 5ms);
    lock.check();
    const auto until_it_notices = [&] {
      for (int count = 0; count < 10'000; ++count) {
        beat_elsewhere(folder, count);
        std::this_thread::sleep_for(1ms);
        lock.check();
      }
    };
    CHECK_THROWS_WITH(until_it_notices(), ContainsSubstring("taken over"));
  }
  CHECK_THAT(read_text(folder / ".lock"), ContainsSubstring("elsewhere"));
}

}  // namespace
}  // namespace trainer
