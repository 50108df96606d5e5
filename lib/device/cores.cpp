#include "device/cores.h"

#include <sched.h>

#include <cstring>
#include <fstream>
#include <map>
#include <sstream>

#include "base/files.h"
#include "base/log.h"
#include "base/sizes.h"

namespace trainer {

std::vector<Core> cores_of(std::span<const int> cpus) {
  std::map<std::pair<int, int>, std::vector<int>> cpus_by_core;
  for (const int cpu : cpus) {
    const auto first_number = [cpu](const char* name, int otherwise) {
      int value = 0;
      std::ifstream in(format_text("/sys/devices/system/cpu/cpu{}/topology/{}", cpu, name));
      return in >> value ? value : otherwise;
    };
    cpus_by_core[{first_number("physical_package_id", 0), first_number("thread_siblings_list", cpu)}].push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(cpus_by_core.size());
  for (const auto& [core, threads] : cpus_by_core) cores.push_back({core.first, threads});
  return cores;
}

std::vector<int> share_of(std::span<const Core> cores, int budget, int rank, int ranks) {
  std::vector<int> cpus;
  if (ranks > budget) return cpus;
  const int64_t first = even_part(std::ssize(cores), ranks, rank).begin;
  for (const Core& core : cores.subspan(first, even_part(budget, ranks, rank).size())) {
    cpus.insert(cpus.end(), core.cpus.begin(), core.cpus.end());
  }
  return cpus;
}

std::vector<int> share_near_gpu(std::span<const Core> cores, std::span<const std::vector<int>> near, int rank) {
  const auto close_to = [&](int member) {
    std::vector<Core> close;
    std::ranges::copy_if(cores, std::back_inserter(close),
                         [&](const Core& core) { return std::ranges::binary_search(near[member], core.cpus.front()); });
    return close.empty() ? std::vector(cores.begin(), cores.end()) : close;
  };
  const std::vector<Core> mine = close_to(rank);
  int earlier = 0;
  int sharing = 0;
  for (int other = 0; other < std::ssize(near); ++other) {
    if (!std::ranges::equal(close_to(other), mine, {}, &Core::cpus, &Core::cpus)) continue;
    ++sharing;
    if (other < rank) ++earlier;
  }
  const int count = static_cast<int>(mine.size());
  return sharing <= count ? share_of(mine, count, earlier, sharing) : share_of(mine, count, 0, 1);
}

void bind_process(std::span<const int> cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  for (const auto& thread : fs::directory_iterator("/proc/self/task")) {
    if (sched_setaffinity(std::stoi(thread.path().filename()), sizeof mask, &mask) != 0 && errno != ESRCH) {
      return log::warning("cannot bind to cores: {}", std::strerror(errno));
    }
  }
}

std::string format_cpus(std::span<const int> cpus) {
  std::string text;
  for (size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) ++last;
    text += format_text("{}{}", first == 0 ? "" : ",", cpus[first]);
    if (last > first) text += format_text("-{}", cpus[last]);
  }
  return text;
}

std::vector<int> parse_cpus(const std::string& text) {
  std::vector<int> cpus;
  std::istringstream in(text);
  for (int first = 0; in >> first; in.ignore()) {
    int last = first;
    if (in.peek() == '-') in.ignore() >> last;
    for (int cpu = first; cpu <= std::min(last, CPU_SETSIZE - 1); ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace trainer
