#include "hub/settings.h"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"
#include "hub/names.h"

namespace trainer::hub {
namespace {

// clang-format off
constexpr std::array all_variables{
    "HF_HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_ENDPOINT",
    "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE",
    "http_proxy", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"};
// clang-format on

/// The first of the variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, std::string otherwise = "") {
  for (const char* name : names) {
    ensure(std::ranges::count(all_variables, std::string_view(name)) == 1, "a variable of the hub is on its list");
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return otherwise;
}

bool is_on(const char* name) {
  const std::string value = variable({name});
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

long seconds(const char* name) {
  const long value = std::strtol(variable({name}).c_str(), nullptr, 10);
  return value > 0 ? std::min(value, 3600L) : 10;
}

void read_token(const fs::path& home, Settings& settings) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  settings.token_origin = "HF_TOKEN";
  const fs::path file = expand_home(variable({"HF_TOKEN_PATH"}, home / "token"));
  // On a cluster HF_HOME is often shared, with a token that only its owner may read.
  if (token.empty() && ::access(file.c_str(), R_OK) == 0) {
    token = read_text(file, 1 << 16);
    settings.token_origin = file;
  }
  token.erase(0, token.find_first_not_of(" \t\r\n"));
  token.erase(token.find_last_not_of(" \t\r\n") + 1);
  if (std::ranges::any_of(token, [](unsigned char c) { return c <= ' ' || c > '~'; })) {
    throw InputError("the token in {} holds a space, a line break or a character outside ASCII; copy it again",
                     settings.token_origin);
  }
  settings.token = token;
}

/// A password may hold a bare / or @, so it ends at the last @.
void take_login(Settings& settings) {
  std::string& url = settings.endpoint;
  const size_t end = url.rfind('@');
  const size_t mark = url.find("://");
  const size_t start = mark < end ? mark + 3 : 0;
  if (end == std::string::npos || url.find_first_of(":@", start) > url.find('/', start)) return;
  settings.login = percent_decoded(url.substr(start, end - start));
  url.erase(start, end + 1 - start);
}

}  // namespace

std::span<const char* const> variables() { return all_variables; }

Settings Settings::from_environment() {
  const fs::path home = expand_home(variable({"HF_HOME"}, variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface"));
  Settings settings{
      .cache = fs::absolute(expand_home(variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"))),
      .endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .certificates = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
      .question_timeout = seconds("HF_HUB_ETAG_TIMEOUT"),
      .download_timeout = seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
  };
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);
  take_login(settings);
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    throw InputError("HF_ENDPOINT is '{}'; it must start with https:// or http://", printable(settings.endpoint));
  }
  for (const char* name : {"TRANSFORMERS_OFFLINE", "HF_HUB_OFFLINE"}) {
    if (is_on(name)) settings.offline_by = name;
  }
  if (!is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) read_token(home, settings);
  return settings;
}

}  // namespace trainer::hub
