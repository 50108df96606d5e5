#include "report/facts.h"

#include <nlohmann/json.hpp>

#include "base/format.h"

namespace trainer {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(RunFacts, steps, ranks, device, planned_memory, flops_per_token,
                                                peak_flops)

std::string RunFacts::utilisation(double tokens_per_second) const {
  const double flops = flops_per_token * tokens_per_second;
  if (flops <= 0) return "";
  if (peak_flops > 0) return format_text("{:.0f}% MFU", 100 * flops / peak_flops);
  const double value = flops / (flops < 1e12 ? 1e9 : 1e12);
  return format_text("{:.{}f} {}FLOP/s", value, value < 10 ? 1 : 0, flops < 1e12 ? 'G' : 'T');
}

void write_facts(const fs::path& path, const RunFacts& facts) {
  write_atomically(path, nlohmann::json(facts).dump(1) + '\n');
}

RunFacts read_facts(const fs::path& path) try {
  return fs::is_regular_file(path) ? nlohmann::json::parse(read_text(path)).get<RunFacts>() : RunFacts{};
} catch (const nlohmann::json::exception&) {
  return {};
}

}  // namespace trainer
