#include "device/gpus.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <fstream>

#include "base/files.h"
#include "config/spelling.h"
#include "device/cores.h"

namespace trainer {

bool wants_gpu(std::optional<DeviceKind> kind) {
  if (kind) return *kind == DeviceKind::cuda;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  std::error_code ignored;
  return fs::exists("/dev/nvidiactl", ignored) || fs::exists("/dev/dxg", ignored);
}

std::vector<std::string> visible_gpus() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return {};
  const auto succeeds = [driver]<class... Arguments>(const char* name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
    return function != nullptr && function(arguments...) == 0;
  };
  int count = 0;
  if (!succeeds("cuInit", 0U) || !succeeds("cuDeviceGetCount", &count)) return {};
  std::vector<std::string> addresses(count);
  for (int ordinal = 0, gpu = 0; ordinal < count; ++ordinal) {
    std::array<char, 32> address{};
    if (succeeds("cuDeviceGet", &gpu, ordinal)) succeeds("cuDeviceGetPCIBusId", address.data(), 31, gpu);
    addresses[ordinal] = address.data();
  }
  return addresses;
}

std::vector<int> cpus_near(const std::string& address) {
  std::string list;
  // CUDA writes hexadecimal digits in upper case, and the kernel in lower.
  std::ifstream("/sys/bus/pci/devices/" + lower_case(address) + "/local_cpulist") >> list;
  return parse_cpus(list);
}

}  // namespace trainer
