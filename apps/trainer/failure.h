#pragma once

#include <exception>

namespace trainer {

namespace exit_status {
constexpr int done = 0;
constexpr int failed = 1;
constexpr int bad_input = 2;
constexpr int stopped_early = 75;  ///< there is a checkpoint: run the same command again
}  // namespace exit_status

/// Thrown by a command that has said all it has to say, to end the program with this status.
struct Exit {
  int status;
};

/// Prints what went wrong and returns the exit status: `bad_input` for an InputError, else `failed`.
///
/// Bad input is usually the same on every rank, and MPI may not have started. So rank 0 speaks at once, and the others
/// wait some seconds for the launcher to end them. One that is still alive then has met an error of its own, and
/// speaks.
int report_failure(const std::exception& error);

}  // namespace trainer
