#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace trainer {

struct KernelCheck {
  std::string name;
  double error = 0;  ///< the largest difference, relative to its tensor's largest value
  double tolerance = 0;

  bool passed() const { return error <= tolerance; }
};

enum class KernelSet { fused, all };

/// Runs every kernel on seeded inputs, in each type, with aligned and with awkward shapes. Products and attention are
/// compared with plain fp64 loops, and fused kernels with the CPU's most basic drivers. Writing outside a tensor fails.
std::vector<KernelCheck> check_kernels(Device& device, Backend backend, KernelSet set = KernelSet::all);

/// Runs those of these checks that fp8 training needs, on small inputs. Returns what went wrong, or nothing.
std::string fp8_fault(Device& device, Backend backend);

}  // namespace trainer
