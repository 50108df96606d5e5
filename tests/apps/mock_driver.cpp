// Stands in for NVIDIA's driver. MOCK_GPUS has a hexadecimal digit for each GPU, which is its bus; there are three
// without it.

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

std::string_view buses() { return std::getenv("MOCK_GPUS") == nullptr ? "ABC" : std::getenv("MOCK_GPUS"); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int cuInit(unsigned /*flags*/) { return 0; }

// That of driver 470, which CUDA's runtime finds too old.
extern "C" int cuDriverGetVersion(int* version) {
  *version = 11040;
  return 0;
}

extern "C" int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(buses().size());
  return 0;
}

extern "C" int cuDeviceGet(int* gpu, int ordinal) {
  *gpu = ordinal;
  return 0;
}

extern "C" int cuDeviceGetPCIBusId(char* address, int room, int gpu) {
  std::snprintf(address, room, "0000:0%c:00.0", buses().at(gpu));
  return 0;
}
// NOLINTEND(readability-identifier-naming)
