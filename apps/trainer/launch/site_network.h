#pragma once

#include <span>
#include <string>

namespace trainer {

/// NCCL reaches AWS's EFA and HPE's Slingshot through a plugin that the site installs, with a libfabric that can
/// address GPU memory. A process holds one libfabric, and MPI has loaded ours, which cannot. So where NCCL will find
/// such a plugin, a rank starts again with the plugin's own libraries preloaded, and this does not return. Call it
/// first.
void restart_with_site_libfabric(std::span<const std::string> arguments);

/// Whether LD_PRELOAD names a library whose file name starts like this.
bool is_preloaded(const char* library);

}  // namespace trainer
