#pragma once

#include <string>

#include "base/files.h"

/// What this copy of the program has around it, in a build folder or installed by bundle.cmake.
namespace trainer {

/// The one beside the program, else that of the Open MPI which it was built with.
fs::path mpirun_path();

/// "Open MPI v5.0.11"
std::string mpi_version();

/// Sets HOME and PATH if they are missing, and tells bundled libraries where their data is now. Call it before MPI or
/// any thread starts.
void complete_environment();

/// The program's version, and then a line for each library that decides how it computes, as loaded in this process.
std::string version_text();

}  // namespace trainer
