#include "device/offload_buffer.h"

#include <fcntl.h>

#include <cstring>

#include "base/error.h"

namespace trainer {
namespace {

File open_nameless(const fs::path& folder, int64_t bytes) {
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (failure)
    throw SettingError("memory.offload_path", "is {}, which cannot be made: {}", folder.string(), failure.message());
  File file(temporary_beside(folder / "offload"), File::Mode::create);
  fs::remove(file.path());
  if (const int error = posix_fallocate(file.descriptor(), 0, bytes); error != 0) {
    throw SettingError("memory.offload_path", "is {}, which cannot hold this rank's {}: {}", folder.string(),
                       format_bytes(bytes), std::strerror(error));
  }
  file.bypass_page_cache();
  return file;
}

}  // namespace

OffloadBuffer::OffloadBuffer(Device& device, int64_t bytes, const std::optional<std::string>& folder)
    : device_(device), bytes_(round_up(bytes, block)), base_(dry_address(int64_t{1} << 55)) {
  if (bytes == 0 || device.is_dry()) return;
  if (folder) {
    file_ = open_nameless(expand_home(*folder), bytes_);
  } else {
    memory_ = device.allocate(bytes_, Tier::pinned_host);
    base_ = memory_.get();
    std::memset(base_, 0, bytes_);
  }
}

/// `visit(wanted, blocks, window)` gets ranges of the file: a part of the tensor, and the whole blocks around it.
template <class Visit>
void OffloadBuffer::visit_windows(Stream& stream, const Tensor& offloaded, Visit visit) {
  std::unique_lock lock(mutex_);
  Buffer& window = windows_[&stream];
  if (!window) window = device_.allocate(window_bytes, Tier::pinned_host);
  lock.unlock();
  const Range all = Range{0, offloaded.bytes()}.shifted(offloaded.data - base_);
  for (int64_t first = all.begin / block * block; first < all.end; first += window_bytes) {
    const Range wanted = all.overlap({first, first + window_bytes});
    visit(wanted, Range{first, round_up(wanted.end, block)}, window.get());
  }
}

void OffloadBuffer::get(Stream& stream, const Tensor& to, const Tensor& offloaded) {
  if (to.size() == 0 || stream.dry_run({.offload_bytes = to.bytes()})) return;
  if (!file_) return stream.copy(to.data, offloaded.data, to.bytes());
  visit_windows(stream, offloaded, [&](Range wanted, Range blocks, std::byte* window) {
    stream.call([=, this] { file_->read(blocks.begin, window, blocks.size()); });
    stream.copy(to.data + (base_ + wanted.begin - offloaded.data), window + (wanted.begin - blocks.begin),
                wanted.size());
  });
}

void OffloadBuffer::put(Stream& stream, const Tensor& offloaded, const Tensor& from) {
  if (from.size() == 0 || stream.dry_run({.offload_bytes = from.bytes()})) return;
  if (!file_) return stream.copy(offloaded.data, from.data, from.bytes());
  visit_windows(stream, offloaded, [&](Range wanted, Range blocks, std::byte* window) {
    if (wanted != blocks) {
      stream.call([=, this] {
        file_->read(blocks.begin, window, block);
        file_->read(blocks.end - block, window + blocks.size() - block, block);
      });
    }
    stream.copy(window + (wanted.begin - blocks.begin), from.data + (base_ + wanted.begin - offloaded.data),
                wanted.size());
    stream.call([=, this] { file_->write(blocks.begin, window, blocks.size()); });
  });
}

}  // namespace trainer
