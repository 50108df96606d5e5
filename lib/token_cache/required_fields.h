#pragma once

#include <vector>

#include "token_cache/encode.h"

namespace trainer {

/// A row may leave out a field of a template, which then counts as null. This refuses, as an InputError that names a
/// row, a field that no row has, and a file that has none of a template's fields. It reads only until it has seen them.
void require_fields(const std::vector<fs::path>& files, const Encoding& encoding);

}  // namespace trainer
