#pragma once

#include "base/files.h"

namespace trainer {

/// Reads part `share` of a ZIP archive's members, out of `shares`. One that fails its CRC-32 is an InputError. Any
/// other kind of file has no checksums, and passes.
void verify_zip_checksums(const File& file, int share, int shares);

}  // namespace trainer
