#pragma once

#include <cmath>
#include <string>

#include "base/format.h"

namespace trainer {

/// Four digits, rounded up, so that no guarantee looks stronger than it is.
inline std::string format_epsilon(double epsilon) {
  if (epsilon == 0 || !std::isfinite(epsilon)) return format_text("{}", epsilon);
  std::string nearest = format_text("{:.4g}", epsilon);
  if (std::stod(nearest) >= epsilon) return nearest;
  return format_text("{:.4g}", std::stod(nearest) + std::pow(10, std::floor(std::log10(epsilon)) - 3));
}

}  // namespace trainer
