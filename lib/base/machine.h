#pragma once

#include <cstdint>
#include <string>
#include <vector>

/// What the operating system grants this process.
namespace trainer::machine {

/// The logical CPUs in the affinity mask of this thread, or of another process.
std::vector<int> allowed_cpus(int process = 0);

/// The physical cores behind `allowed_cpus`, within the cgroup's CPU quota: the size of a thread pool.
int usable_cores();

/// Memory that can still be taken: the least of what the machine and the cgroups have left, page cache included.
int64_t available_memory();

int64_t peak_resident_memory();

std::string host_name();

}  // namespace trainer::machine
