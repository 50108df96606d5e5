#include "privacy/secret.h"

#include <sodium.h>

#include <array>

#include "base/error.h"

namespace trainer {
namespace {

constexpr size_t secret_bytes = 32;
constexpr size_t box_bytes = secret_bytes + crypto_box_SEALBYTES;

unsigned char* bytes_of(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

/// A new secret in a box for each key, one after another.
std::string seal_new_secret(std::vector<std::string> public_keys) {
  std::array<unsigned char, secret_bytes> secret{};
  randombytes_buf(secret.data(), secret.size());
  std::string boxes(public_keys.size() * box_bytes, '\0');
  for (unsigned char* box = bytes_of(boxes); std::string& key : public_keys) {
    ensure(key.size() == crypto_box_PUBLICKEYBYTES &&
               crypto_box_seal(box, secret.data(), secret.size(), bytes_of(key)) == 0,
           "every rank sent a public key");
    box += box_bytes;
  }
  sodium_memzero(secret.data(), secret.size());
  return boxes;
}

}  // namespace

std::string share_secret(int rank, const Gather& gather) {
  if (sodium_init() < 0) throw Error("cannot start libsodium, which makes a private run's keys");
  std::string public_key(crypto_box_PUBLICKEYBYTES, '\0');
  std::array<unsigned char, crypto_box_SECRETKEYBYTES> private_key{};
  crypto_box_keypair(bytes_of(public_key), private_key.data());
  const std::vector<std::string> public_keys = gather(public_key);
  std::string boxes = gather(rank == 0 ? seal_new_secret(public_keys) : "").front();

  std::string secret(secret_bytes, '\0');
  const bool opened = boxes.size() == public_keys.size() * box_bytes &&
                      crypto_box_seal_open(bytes_of(secret), bytes_of(boxes) + rank * box_bytes, box_bytes,
                                           bytes_of(public_key), private_key.data()) == 0;
  sodium_memzero(private_key.data(), private_key.size());
  if (!opened) throw Error("a private run's key was altered on its way from the first rank");
  return secret;
}

std::string share_secret(const Ranks& ranks) {
  return share_secret(ranks.rank(), [&](const std::string& mine) { return ranks.gather(mine); });
}

}  // namespace trainer
