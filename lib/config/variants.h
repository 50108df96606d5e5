#pragma once

#include <span>
#include <string>
#include <vector>

namespace trainer {

/// One "KEY=VALUE" for each key that is varied, as --set takes it.
using Variant = std::vector<std::string>;

/// The cross product of several "KEY=A,B", with the last key changing fastest. The values are the items of a YAML list,
/// so a comma within brackets or quotes belongs to its value. Keys are checked, values are not.
std::vector<Variant> cross_variants(std::span<const std::string> variations);

}  // namespace trainer
