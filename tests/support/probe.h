#pragma once

#include <iostream>
#include <string>
#include <vector>

#include "base/error.h"

namespace trainer::test {

/// The whole of a probe's `main`. Bad input ends it with its message and status 2, as it does the trainer.
inline int probe_main(int count, char** arguments, void (*run)(const std::vector<std::string>&)) {
  try {
    run({arguments + 1, arguments + count});
  } catch (const InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
  return 0;
}

}  // namespace trainer::test
