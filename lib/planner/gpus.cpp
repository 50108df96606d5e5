#include "planner/gpus.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <sstream>

#include "config/spelling.h"

namespace trainer {
namespace {

/// TFLOP/s and GB/s. The memory is what the driver reports.
struct Row {
  std::string_view name;
  std::string_view driver_words;  ///< its name there has all of these
  int64_t mebibytes;
  int capability;
  double half_flops, full_flops, memory, peer, host;
};

// GeForce GPUs reach each other only through host memory, and so at half the rate of their slot.
// clang-format off
constexpr std::array rows{
    Row{"t4",             "t4",             15'360,  75,  65,   8.1,  320,  16,  16},
    Row{"v100-16gb",      "v100",           16'384,  70,  125,  15.7, 900,  150, 16},
    Row{"v100-32gb",      "v100 32gb",      32'768,  70,  125,  15.7, 900,  150, 16},
    Row{"v100-pcie-16gb", "v100 pcie",      16'384,  70,  112,  14,   900,  16,  16},
    Row{"v100-pcie-32gb", "v100 pcie 32gb", 32'768,  70,  112,  14,   900,  16,  16},
    Row{"a10",            "a10",            23'028,  86,  125,  31.2, 600,  32,  32},
    Row{"a10g",           "a10g",           23'028,  86,  70,   35,   600,  32,  32},
    Row{"a6000",          "a6000",          49'140,  86,  155,  38.7, 768,  32,  32},
    Row{"a100-40gb",      "a100",           40'960,  80,  312,  19.5, 1555, 300, 32},
    Row{"a100-80gb",      "a100 80gb",      81'920,  80,  312,  19.5, 2039, 300, 32},
    Row{"a100-pcie-40gb", "a100 pcie",      40'960,  80,  312,  19.5, 1555, 32,  32},
    Row{"a100-pcie-80gb", "a100 pcie 80gb", 81'920,  80,  312,  19.5, 1935, 32,  32},
    Row{"l4",             "l4",             23'034,  89,  121,  30.3, 300,  32,  32},
    Row{"l40s",           "l40s",           46'068,  89,  362,  91.6, 864,  32,  32},
    Row{"h100-80gb",      "h100",           81'559,  90,  989,  67,   3350, 450, 64},
    Row{"h100-pcie",      "h100 pcie",      81'559,  90,  756,  51,   2000, 64,  64},
    Row{"h100-nvl",       "h100 nvl",       95'830,  90,  835,  60,   3900, 64,  64},
    Row{"h200",           "h200",           143'771, 90,  989,  67,   4800, 450, 64},
    Row{"h200-nvl",       "h200 nvl",       143'771, 90,  835,  60,   4800, 64,  64},
    Row{"b200",           "b200",           183'359, 100, 2250, 75,   7700, 900, 64},
    Row{"rtx-3090",       "3090",           24'576,  86,  71,   35.6, 936,  16,  32},
    Row{"rtx-4090",       "4090",           24'564,  89,  165,  82.6, 1008, 16,  32},
    Row{"rtx-5090",       "5090",           32'607,  120, 210,  105,  1792, 32,  64},
};
// clang-format on

std::set<std::string> words_of(std::string_view name) {
  std::string text = lower_case(name);
  std::ranges::replace(text, '-', ' ');
  std::istringstream stream(text);
  std::set<std::string> words;
  for (std::string word; stream >> word;) words.insert(word);
  return words;
}

}  // namespace

std::vector<std::string> gpu_names() {
  std::vector<std::string> names;
  names.reserve(rows.size());
  for (const Row& row : rows) names.emplace_back(row.name);
  return names;
}

std::optional<Gpu> find_gpu(const std::string& name) {
  const std::set<std::string> words = words_of(name);
  // These bear a listed GPU's name, and have a fraction of its speed.
  if (words.contains("laptop") || words.contains("mig")) return {};
  const Row* best = nullptr;
  size_t most = 0;
  for (const Row& row : rows) {
    const std::set<std::string> wanted = words_of(row.driver_words);
    if (wanted.size() > most && std::ranges::includes(words, wanted))
      std::tie(best, most) = std::pair(&row, wanted.size());
  }
  const auto is_other_size = [&](const std::string& word) {
    const auto gigabytes = word.ends_with("gb") ? parse_number(word.substr(0, word.size() - 2)) : std::nullopt;
    return gigabytes && std::abs(*gigabytes * 1024 / static_cast<double>(best->mebibytes) - 1) > 0.1;
  };
  if (best == nullptr || std::ranges::any_of(words, is_other_size)) return {};
  return Gpu{std::string(best->name), best->mebibytes << 20, best->capability, 1e12 * best->half_flops,
             1e12 * best->full_flops, 1e9 * best->memory,    1e9 * best->peer, 1e9 * best->host};
}

Gpu unlisted_gpu(int64_t memory, int capability, double half_flops, double memory_bandwidth) {
  constexpr double pcie4 = 32e9;
  return {"", memory, capability, half_flops, half_flops / 8, memory_bandwidth, pcie4, pcie4};
}

}  // namespace trainer
