// Stands in for NVIDIA's driver on a host with three GPUs.

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int cuInit(unsigned /*flags*/) { return 0; }

extern "C" int cuDeviceGetCount(int* count) {
  *count = 3;
  return 0;
}
// NOLINTEND(readability-identifier-naming)
