#include "hub/download.h"

#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <random>
#include <utility>

#include "base/log.h"
#include "base/machine.h"
#include "base/meter.h"
#include "base/sizes.h"
#include "hub/names.h"

namespace trainer::hub {
namespace {

using namespace std::chrono_literals;

constexpr int64_t announced_bytes = 1 << 20;

/// The lock that huggingface_hub takes for the same blob. It lasts until the file is closed.
std::optional<File> lock_blob(const fs::path& path, const std::string& label) {
  try {
    make_parents(path);
    File lock(path, File::Mode::write);
    if (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) == 0) return lock;
    if (errno != EWOULDBLOCK) return std::nullopt;
    log::info("Waiting for another process that is downloading {}", label);
    if (::flock(lock.descriptor(), LOCK_EX) == 0) return lock;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // In a shared cache the lock file may be another user's.
  }
}

/// A private name for the unfinished blob, holding what a dead process left of it, if anything. A lock may not reach
/// other hosts, so their leftovers count as abandoned only once they have stopped growing.
fs::path claim_partial(const fs::path& blob, bool locked) {
  const std::string of_blob = blob.filename().string() + ".";
  const std::string of_host = of_blob + machine::host_name() + ".";
  fs::path partial = blob.parent_path() / format_text("{}{:08x}.incomplete", of_host, std::random_device()());
  for (const auto& entry : fs::directory_iterator(blob.parent_path())) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(of_blob) || !name.ends_with(".incomplete")) continue;
    std::error_code error;
    const bool idle = entry.last_write_time(error) < fs::file_time_type::clock::now() - 10min;
    if (error || !(idle || (locked && name.starts_with(of_host))) || ::access(entry.path().c_str(), W_OK) != 0)
      continue;
    fs::rename(entry.path(), partial, error);
    if (!error) break;
  }
  return partial;
}

void check_space(const RemoteFile& file, const File& partial) {
  const int64_t needed = file.size.value_or(0) - partial.size();
  std::error_code unknown;
  const fs::space_info space = fs::space(partial.path(), unknown);
  if (!unknown && space.capacity > 0 && std::cmp_less(space.available, needed)) {
    throw InputError("{} needs {}, and {} has {} free; make room, or set HF_HUB_CACHE to a larger disk", file.label,
                     format_bytes(needed), partial.path().parent_path().string(),
                     format_bytes(static_cast<int64_t>(space.available)));
  }
}

/// Reads back what reached the disk. The hub names a large file by its SHA-256 and a small one by its git id.
bool is_intact(const RemoteFile& file, const File& content) {
  const int64_t size = content.size();
  if (file.size && size != file.size) return false;
  const bool by_git = is_hex(file.etag, 40);
  if (!by_git && !is_hex(file.etag, 64)) return true;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (EVP_DigestInit_ex(hash.get(), by_git ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
    throw Error("OpenSSL cannot compute the checksum of {}", file.label);
  }
  std::string buffer = by_git ? format_text("blob {}{}", size, '\0') : "";
  EVP_DigestUpdate(hash.get(), buffer.data(), buffer.size());
  buffer.resize(1 << 20);
  for (int64_t offset = 0; offset < size; offset += std::ssize(buffer)) {
    EVP_DigestUpdate(hash.get(), buffer.data(), content.read_some(offset, buffer.data(), std::ssize(buffer)));
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal_ex(hash.get(), digest.data(), &length);
  std::string hex;
  for (unsigned i = 0; i < length; ++i) hex += format_text("{:02x}", digest[i]);
  return hex == file.etag;
}

/// Fills the rest of `partial`, trying again for as long as attempts get further. Returns a refusal.
std::optional<Response> transfer(Http& http, const RemoteFile& file, const File& partial) {
  if (file.size >= announced_bytes) {
    log::info("Downloading {} ({}){}", file.label, format_bytes(*file.size),
              partial.size() > 0 ? ", resuming at " + format_bytes(partial.size()) : "");
  }
  Meter meter("Downloading", file.size, "", partial.size());
  for (Retries retries(7); !file.size || partial.size() < file.size;) {
    const int64_t start = file.size ? partial.size() : 0;
    std::optional<int64_t> position;
    Response response = http.stream(file.url, start, [&](const Response& answer, std::string_view piece) {
      if (!position) position = answer.status == 206 ? start : 0;
      if (file.size && *position + std::ssize(piece) > file.size) {
        throw InputError("the server sends more of {} than the {} bytes that it announced", file.label, *file.size);
      }
      partial.write(*position, piece.data(), std::ssize(piece));
      meter.set(*position += std::ssize(piece));
    });
    if (response.ok() && (!file.size || partial.size() == file.size)) break;
    if (response.ok()) response.failure = "the transfer ended early";
    if (!response.transient()) return response;
    if (file.size && partial.size() > start) retries.reset();
    if (!retries.pause_after(response)) {
      throw Unreachable("the download of {} broke off after {} ({}); run the command again to resume it", file.label,
                        format_bytes(partial.size()), response.describe());
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Response> download(Http& http, const Cache& cache, const RemoteFile& file) {
  const fs::path blob = cache.blob(file.etag);
  if (fs::exists(blob)) return std::nullopt;
  make_parents(blob);
  const std::optional<File> lock = lock_blob(cache.lock(file.etag), file.label);
  for (int attempt = 0; !fs::exists(blob); ++attempt) {
    if (attempt == 2) {
      throw InputError("{} arrived twice with the wrong checksum; the server or a proxy damages it", file.label);
    }
    const File partial(claim_partial(blob, lock.has_value()), File::Mode::write);
    check_space(file, partial);
    if (auto refusal = transfer(http, file, partial)) return refusal;
    if (is_intact(file, partial)) {
      partial.sync();
      publish(partial.path(), blob);
    } else {
      log::warning("{} does not match its checksum; discarding it", file.label);
      fs::remove(partial.path());
    }
  }
  return std::nullopt;
}

}  // namespace trainer::hub
