// Stands in for a site's NCCL plugin, which works only with the libfabric that is installed beside it.

#include <dlfcn.h>

#include <filesystem>

extern "C" unsigned fi_version();

extern "C" bool has_its_own_libfabric() {
  const auto folder_of = [](auto* function) {
    Dl_info where{};
    dladdr(reinterpret_cast<void*>(function), &where);
    return std::filesystem::path(where.dli_fname).parent_path();
  };
  return folder_of(fi_version) == folder_of(has_its_own_libfabric);
}
