#include "base/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <tuple>
#include <utility>

#include "base/draft.h"
#include "base/error.h"
#include "base/sizes.h"

namespace trainer {
namespace {

[[noreturn]] void fail(std::string_view action, const fs::path& path) {
  throw Error("cannot {} {}: {}{}", action, path.string(), std::strerror(errno),
              errno == EFBIG ? " (see ulimit -f, and the file system's limit)" : "");
}

}  // namespace

File::File(fs::path path, Mode mode) : path_(std::move(path)) {
  const int flags = mode == Mode::read ? O_RDONLY : O_RDWR | O_CREAT | (mode == Mode::create ? O_TRUNC : 0);
  descriptor_ = ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor_ >= 0) return;
  if (mode == Mode::read) throw InputError("cannot read {}: {}", path_.string(), std::strerror(errno));
  fail("write", path_);
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail("measure", path_);
  return status.st_size;
}

int64_t File::read_some(int64_t offset, void* data, int64_t bytes) const {
  int64_t done = 0;
  while (done < bytes) {
    const ssize_t got = ::pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (got == 0) break;
    if (got < 0 && errno == EISDIR) throw InputError("cannot read {}: it is a folder", path_.string());
    if (got < 0 && errno != EINTR) fail("read", path_);
    done += std::max<ssize_t>(got, 0);
  }
  return done;
}

void File::read(int64_t offset, void* data, int64_t bytes) const {
  if (read_some(offset, data, bytes) < bytes) {
    throw InputError("{} is cut short: it has {} bytes and needs {}", path_.string(), format_count(size()),
                     format_count(offset + bytes));
  }
}

void File::write(int64_t offset, const void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t put = ::pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (put < 0 && errno != EINTR) fail("write", path_);
    done += std::max<ssize_t>(put, 0);
  }
}

void File::bypass_page_cache() const { fcntl(descriptor_, F_SETFL, O_DIRECT); }

void File::sync() const {
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail("sync", path_);
}

std::string read_text(const fs::path& path, int64_t limit) {
  const File file(path, File::Mode::read);
  const int64_t size = file.size();
  if (size > limit) {
    throw InputError("{} has {}, above the limit of {}", path.string(), format_bytes(size), format_bytes(limit));
  }
  std::string text(size, '\0');
  file.read(0, text.data(), size);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

fs::path temporary_beside(const fs::path& path) {
  std::random_device entropy;
  return path.parent_path() / format_text(".{}.{:08x}{:08x}.partial", path.filename().string(), entropy(), entropy());
}

bool is_temporary(const fs::path& path) {
  constexpr std::string_view ending = ".partial";
  constexpr size_t digits = 16;
  const std::string name = path.filename();
  if (!name.starts_with('.') || !name.ends_with(ending) || name.size() < ending.size() + digits + 2) return false;
  const size_t first = name.size() - ending.size() - digits;
  return name[first - 1] == '.' && name.find_first_not_of("0123456789abcdef", first) == first + digits;
}

void publish(const fs::path& temporary, const fs::path& path) {
  if (fs::is_directory(temporary)) File(temporary, File::Mode::read).sync();
  if (::rename(temporary.c_str(), path.c_str()) != 0) fail("put in place", path);
  File(fs::absolute(path).parent_path(), File::Mode::read).sync();
}

void copy_access(const fs::path& from, const fs::path& to) {
  struct stat status{};
  if (::stat(from.c_str(), &status) != 0) return;
  mode_t mode = status.st_mode & 07777;
  if (::chown(to.c_str(), static_cast<uid_t>(-1), status.st_gid) != 0) mode &= ~S_IRWXG;
  for (const char* list : {"system.posix_acl_access", "system.posix_acl_default"}) {
    std::string value(size_t{1} << 16, '\0');
    const ssize_t bytes = ::getxattr(from.c_str(), list, value.data(), value.size());
    std::ignore = bytes > 0 ? ::setxattr(to.c_str(), list, value.data(), bytes, 0) : ::removexattr(to.c_str(), list);
  }
  // Some file systems have no modes.
  std::ignore = ::chmod(to.c_str(), mode);
}

void write_atomically(const fs::path& path, std::string_view content) {
  const Draft draft(path);
  const File file(draft.path(), File::Mode::create);
  copy_access(path, draft.path());
  file.write(0, content.data(), std::ssize(content));
  file.sync();
  publish(draft.path(), path);
}

fs::path expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  if (home == nullptr || !(path == "~" || path.starts_with("~/"))) return path;
  return home + path.substr(1);
}

}  // namespace trainer
