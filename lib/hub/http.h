#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "hub/settings.h"

namespace trainer::hub {

/// The server did not answer, or kept failing.
class Unreachable : public InputError {
 public:
  using InputError::InputError;
};

struct Response {
  long status = 0;
  std::map<std::string, std::string> headers;  ///< by lower-case name
  std::string failure;                         ///< why the exchange broke off, or empty

  /// Empty if it was not sent.
  std::string header(const std::string& name) const;
  bool ok() const { return failure.empty() && status / 100 == 2; }
  bool rate_limited() const { return failure.empty() && status == 429; }
  /// Whether asking again may help.
  bool transient() const { return !failure.empty() || status == 408 || status == 429 || status >= 500; }
  /// The failure, or the status with the server's explanation.
  std::string describe() const;
};

/// Spaces out the attempts at one job, with growing pauses or those that the server asks for.
class Retries {
 public:
  explicit Retries(int limit) : limit_(limit) {}
  /// Waits for the next attempt, or returns false at once if the limit is reached.
  bool pause_after(const Response& failed);
  void reset() { used_ = 0; }

 private:
  int limit_;
  int used_ = 0;
};

/// A connection for one thread at a time. It follows redirects, and sends the token and the login only to addresses
/// with the endpoint's scheme, host and port.
class Http {
 public:
  /// Takes a piece of a successful response's body. It may throw.
  using Sink = std::function<void(const Response&, std::string_view)>;

  explicit Http(Settings settings);

  /// These two retry, and throw Unreachable in the end; a refusal such as 404 is returned. `head` stops at a redirect
  /// that describes the file fully, and keeps the hub's "x-" headers of the redirects on its way.
  Response head(const std::string& url);
  Response get(const std::string& url, std::string& body);

  /// One attempt at the bytes from `offset` on. Status 200 means that the server sends the whole file instead.
  Response stream(const std::string& url, int64_t offset, const Sink& sink);

  /// Whether any request so far got an answer.
  bool has_answered() const { return answered_; }

 private:
  struct Request {
    std::string url;
    long timeout;
    const Sink* sink = nullptr;  ///< none for HEAD
    int64_t offset = 0;
  };

  Response exchange(const Request& request);
  void authenticate(const std::string& url) const;
  std::string without_secrets(std::string text) const;
  Response follow(Request request);
  Response insist(const std::function<Response()>& attempt);

  Settings settings_;
  std::unique_ptr<void, void (*)(void*)> curl_;
  bool answered_ = false;
};

/// Where `reference`, which may be relative, leads from `base`. Empty if either is empty or malformed.
std::string url_joined(const std::string& base, const std::string& reference);

/// Percent-encodes everything but unreserved characters and those in `keep`.
std::string url_encoded(std::string_view text, std::string_view keep = "");

}  // namespace trainer::hub
