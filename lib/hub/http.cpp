#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "base/log.h"
#include "hub/names.h"

namespace trainer::hub {
namespace {

constexpr long connect_seconds = 5;
constexpr double longest_pause = 600;
constexpr int max_redirects = 10;
constexpr size_t max_text_bytes = size_t{64} << 20;

/// "scheme host port", or empty for a malformed address.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  std::string origin;
  for (const CURLUPart part : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return "";
    origin.append(text).push_back(' ');
    curl_free(text);
  }
  return origin;
}

void read_status_and_headers(CURL* curl, Response& response) {
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
  for (curl_header* header = curl_easy_nextheader(curl, CURLH_HEADER, -1, nullptr); header != nullptr;
       header = curl_easy_nextheader(curl, CURLH_HEADER, -1, header)) {
    std::string name = header->name;
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    response.headers[name] = header->value;
  }
}

/// The seconds until the server wants to be asked again: the t of `RateLimit: "resolvers";r=0;t=N`, with one to spare
/// since it is rounded, or else Retry-After.
double pause_asked(const Response& response) {
  constexpr std::string_view used_up = ";r=0;t=";
  std::string limits = response.header("ratelimit");
  std::erase(limits, ' ');
  if (const size_t at = limits.find(used_up); response.rate_limited() && at != std::string::npos) {
    return std::strtod(&limits[at + used_up.size()], nullptr) + 1;
  }
  const std::string after = response.header("retry-after");
  if (after.find("GMT") == std::string::npos) return std::strtod(after.c_str(), nullptr);
  return static_cast<double>(curl_getdate(after.c_str(), nullptr) - std::time(nullptr));
}

/// Carries a body from libcurl to a sink, and the sink's exception back around libcurl's C frames.
struct Receiver {
  CURL* curl;
  const Http::Sink* sink;
  Response response;
  std::exception_ptr thrown;
  bool declined = false;

  static size_t receive(char* data, size_t /*one*/, size_t bytes, void* context) {
    auto& self = *static_cast<Receiver*>(context);
    try {
      if (self.response.status == 0) read_status_and_headers(self.curl, self.response);
      self.declined = !self.response.ok();
      if (self.declined) return 0;
      (*self.sink)(self.response, {data, bytes});
      return bytes;
    } catch (...) {
      self.thrown = std::current_exception();
      return 0;
    }
  }
};

}  // namespace

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::string Response::describe() const {
  if (!failure.empty()) return failure;
  if (rate_limited()) {
    return "HTTP status 429: the hub's rate limit is reached; it is higher for requests with a token, from HF_TOKEN";
  }
  const std::string message = printable(header("x-error-message"));
  return format_text("HTTP status {}{}{}", status, message.empty() ? "" : ": ", message);
}

bool Retries::pause_after(const Response& failed) {
  if (used_ == limit_) return false;
  const double seconds = std::max(0.1 * (1 << used_++), std::min(pause_asked(failed), longest_pause));
  if (seconds >= 1) log::warning("{}; trying again in {:.0f}s", failed.describe(), seconds);
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  return true;
}

Http::Http(Settings settings) : settings_(std::move(settings)), curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) throw Error("cannot start libcurl");
}

void Http::authenticate(const std::string& url) const {
  if (origin_of(url) != origin_of(settings_.endpoint)) return;
  if (!settings_.token.empty()) {
    curl_easy_setopt(curl_.get(), CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl_.get(), CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  } else if (!settings_.login.empty()) {
    curl_easy_setopt(curl_.get(), CURLOPT_USERPWD, settings_.login.c_str());
  }
}

/// A server may quote what it was sent.
std::string Http::without_secrets(std::string text) const {
  for (const std::string& secret : {settings_.token, settings_.login.substr(settings_.login.find(':') + 1)}) {
    for (size_t at = 0; !secret.empty() && (at = text.find(secret, at)) != std::string::npos; at += 3) {
      text.replace(at, secret.size(), "***");
    }
  }
  return text;
}

Response Http::exchange(const Request& request) {
  CURL* curl = curl_.get();
  Receiver receiver{curl, request.sink};
  std::array<char, CURL_ERROR_SIZE> explanation{};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "trainer");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, connect_seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request.timeout);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 20);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, explanation.data());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.sink == nullptr ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Receiver::receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &receiver);
  if (request.offset > 0) curl_easy_setopt(curl, CURLOPT_RANGE, format_text("{}-", request.offset).c_str());
  if (!settings_.certificates.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.certificates.c_str());
  authenticate(request.url);

  const CURLcode code = curl_easy_perform(curl);
  Response& response = receiver.response;
  read_status_and_headers(curl, response);
  answered_ = answered_ || response.status != 0;
  if (code != CURLE_OK && !receiver.declined) {
    response.failure = printable(explanation[0] != '\0' ? explanation.data() : curl_easy_strerror(code));
    // libcurl quotes a proxy's whole address if it is malformed, and may take a part of the password for the host.
    if (code == CURLE_COULDNT_RESOLVE_PROXY || response.failure.starts_with("Unsupported proxy")) {
      response.failure = "the proxy in https_proxy, http_proxy or all_proxy is malformed or cannot be found";
    }
  }
  if (!response.ok()) response.headers["x-error-message"] = without_secrets(response.header("x-error-message"));
  if (response.status / 100 == 3) response.headers["location"] = url_joined(request.url, response.header("location"));
  curl_easy_reset(curl);
  if (receiver.thrown) std::rethrow_exception(receiver.thrown);
  return response;
}

Response Http::follow(Request request) {
  std::map<std::string, std::string> from_hub;
  for (int hop = 0; hop <= max_redirects; ++hop) {
    Response response = exchange(request);
    for (const auto& [name, value] : response.headers) {
      if (name.starts_with("x-") && !value.empty()) from_hub.emplace(name, value);
    }
    for (const auto& [name, value] : from_hub) response.headers[name] = value;
    if (response.status / 100 != 3 || response.header("location").empty()) return response;
    // A storage server's signed address need not be valid for HEAD.
    if (request.sink == nullptr && from_hub.contains("x-linked-etag") && from_hub.contains("x-linked-size")) {
      response.status = 200;
      return response;
    }
    request.url = response.header("location");
  }
  throw Unreachable("the hub at {} redirects more than {} times", settings_.endpoint, max_redirects);
}

Response Http::insist(const std::function<Response()>& attempt) {
  for (Retries retries(4);;) {
    const auto start = std::chrono::steady_clock::now();
    Response response = attempt();
    if (!response.transient()) return response;
    // A node with no network learns so from one timeout, not from five.
    const bool silent = !answered_ && std::chrono::steady_clock::now() - start > std::chrono::seconds(1);
    if (silent || !retries.pause_after(response)) {
      throw Unreachable("the hub at {} {} ({})", settings_.endpoint,
                        response.rate_limited() ? "refuses more requests for now" : "is unreachable",
                        response.describe());
    }
  }
}

Response Http::head(const std::string& url) {
  return insist([&] { return follow({url, settings_.question_timeout}); });
}

Response Http::get(const std::string& url, std::string& body) {
  const Sink append = [&](const Response&, std::string_view piece) {
    if (body.append(piece).size() > max_text_bytes)
      throw InputError("the answer from {} is above 64 MiB", printable(url));
  };
  return insist([&] {
    body.clear();
    return follow({url, settings_.question_timeout, &append});
  });
}

Response Http::stream(const std::string& url, int64_t offset, const Sink& sink) {
  return follow({url, settings_.download_timeout, &sink, offset});
}

std::string url_joined(const std::string& base, const std::string& reference) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  char* text = nullptr;
  if (reference.empty() || curl_url_set(url.get(), CURLUPART_URL, base.c_str(), 0) != CURLUE_OK ||
      curl_url_set(url.get(), CURLUPART_URL, reference.c_str(), 0) != CURLUE_OK ||
      curl_url_get(url.get(), CURLUPART_URL, &text, 0) != CURLUE_OK) {
    return "";
  }
  return std::unique_ptr<char, void (*)(void*)>(text, curl_free).get();
}

std::string url_encoded(std::string_view text, std::string_view keep) {
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = (byte < 128 && std::isalnum(byte) != 0) || c == '-' || c == '_' || c == '.' || c == '~' ||
                       keep.find(c) != std::string_view::npos;
    encoded += plain ? std::string(1, c) : format_text("%{:02X}", byte);
  }
  return encoded;
}

}  // namespace trainer::hub
