#include "support/folders.h"

#include <catch2/catch_test_macros.hpp>
#include <fstream>

namespace trainer::test {

ScratchFolder::ScratchFolder()
    : path_(temporary_beside(fs::temp_directory_path() / "trainer-test").replace_extension()) {
  fs::create_directories(path_);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path ScratchFolder::write(const fs::path& name, std::string_view content) const {
  fs::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << content;
  return path_ / name;
}

fs::path public_data(const fs::path& name) {
  const char* folder = std::getenv("TRAINER_TEST_DATA");
  if (folder == nullptr) SKIP("TRAINER_TEST_DATA is not set");
  return folder / name;
}

}  // namespace trainer::test
