#pragma once

#include "device/profiler.h"

namespace trainer {

/// Tables of where one rank's time went: by kernel, and on the compute stream by kind and by instruction.
/// Kernels beyond the longest `most_kernels` share a row.
std::string profile_tables(const Profile& profile, size_t most_kernels = 40);

/// "compute 97% busy, 2% waiting; transfer 11% busy"
std::string stream_shares(const Profile& profile);

/// The rank's events in Chrome's trace format, with commas between them.
std::string trace_events(const Profile& profile, int rank);

}  // namespace trainer
