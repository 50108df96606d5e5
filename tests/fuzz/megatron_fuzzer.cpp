#include <sys/mman.h>

#include <string>

#include "base/error.h"
#include "readers/rows.h"

/// The bytes serve as both the index and the tokens. The reader may refuse them, but never hands over more tokens than
/// there are bytes, nor leaves a document open.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace trainer;
  static const std::string path = "/proc/self/fd/" + std::to_string(::memfd_create("megatron", 0));
  File(path, File::Mode::create).write(0, data, static_cast<int64_t>(size));
  size_t tokens = 0;
  bool closed = true;
  try {
    const auto reader = open_megatron(File(path, File::Mode::read), File(path, File::Mode::read));
    while (const auto row = reader->next()) {
      tokens += row->ids.size();
      closed = row->last;
    }
  } catch (const InputError&) {
    return 0;
  }
  ensure(tokens <= size && closed, "the documents lie within the file");
  return 0;
}
