#pragma once

#include <functional>
#include <span>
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

namespace check {
struct Case;
struct Shape;
}  // namespace check

/// Runs the case on each of the shapes, which have one type, and compares with the reference.
KernelCheck check_case(Device& device, const Backend& backend, const check::Case& of,
                       std::span<const check::Shape> shapes);

enum class KernelSet { fused, all };

/// Runs every kernel on seeded inputs, in each type, with aligned and with awkward shapes. GEMMs and attention are
/// compared with plain fp64 loops, and fused kernels with the CPU's most basic drivers. Writing outside a tensor fails.
std::vector<KernelCheck> check_kernels(Device& device, Backend backend, KernelSet set = KernelSet::all);

/// Runs those of these checks that fp8 training needs, on small inputs. Returns what went wrong, or nothing.
std::string fp8_fault(Device& device, Backend backend);

/// A fast way of doing something on a GPU, which a run gives up for the plain way if it fails its self-test.
struct OptionalPath {
  const char* name;
  std::function<std::string(Device&, const Backend&)> fault;  ///< what went wrong, or nothing
  void (*turn_off)(Backend& backend);
};

/// Those that such a run would use.
std::vector<OptionalPath> optional_paths(DType type, bool clips_records, bool uses_fp8, bool has_experts = false);

}  // namespace trainer
