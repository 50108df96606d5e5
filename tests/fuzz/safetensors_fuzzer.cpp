#include "fuzz/weights.h"
#include "weights/safetensors.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  trainer::test::fuzz_weights(data, size, trainer::list_safetensors);
  return 0;
}
