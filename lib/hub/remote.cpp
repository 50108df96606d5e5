#include "hub/remote.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "hub/download.h"
#include "hub/names.h"

namespace trainer::hub {
namespace {

constexpr size_t max_files = 1'000'000;

/// Mirrors send a bare 404 where the hub names the reason.
bool lacks_file(const Response& response) {
  const std::string code = response.header("x-error-code");
  return response.status == 404 && (code.empty() || code == "EntryNotFound");
}

std::string etag_of(const Response& response) {
  std::string etag = response.header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

std::optional<int64_t> announced_size(const Response& response) {
  const std::string text =
      response.header(response.headers.contains("x-linked-size") ? "x-linked-size" : "content-length");
  int64_t size = -1;
  std::from_chars(text.data(), text.data() + text.size(), size);
  return size >= 0 ? std::optional(size) : std::nullopt;
}

/// The address in `Link: <address>; rel="next"`, or empty.
std::string next_page(const Response& response) {
  const std::string link = response.header("link");
  const size_t relation = link.find("rel=\"next\"");
  const size_t open = link.rfind('<', relation);
  if (relation == std::string::npos || open == std::string::npos) return "";
  return link.substr(open + 1, link.find('>', open) - open - 1);
}

void add_page(const std::string& page, Listing& listing) {
  const auto entries = nlohmann::json::parse(page);
  for (const auto& entry : entries.get_ref<const nlohmann::json::array_t&>()) {
    if (entry.at("type") != "file") continue;
    const bool large = entry.contains("lfs") && entry["lfs"].is_object();
    listing[entry.at("path")] = {entry.value("size", int64_t{0}), entry.value("oid", ""),
                                 large ? entry["lfs"].value("oid", "") : ""};
  }
}

}  // namespace

Remote::Remote(const Settings& settings, std::string type, std::string id)
    : settings_(settings), type_(std::move(type)), id_(std::move(id)), http_(settings) {}

std::string Remote::file_url(const std::string& revision, const std::string& name) const {
  return format_text("{}/{}{}/resolve/{}/{}", settings_.endpoint, type_ == "models" ? "" : type_ + "/", id_,
                     url_encoded(revision), url_encoded(name, "/"));
}

std::string Remote::commit_of(const std::string& revision) {
  // The hub names the commit even when it lacks the file. A mirror may do so only for a file that it has.
  Response response = http_.head(file_url(revision, "config.json"));
  if (lacks_file(response) && response.header("x-repo-commit").empty()) {
    for (const auto& [name, file] : list(revision, Pages::first)) {
      if (!stays_inside(name)) continue;
      response = http_.head(file_url(revision, name));
      break;
    }
  }
  if (!response.ok() && !lacks_file(response)) explain(response, revision);
  std::string commit = response.header("x-repo-commit");
  if (!is_commit(commit)) {
    throw Unreachable("the server at {} names no commit for {}, so it is not a hub; check HF_ENDPOINT and any proxy",
                      settings_.endpoint, id_);
  }
  return commit;
}

Listing Remote::list(const std::string& revision, Pages pages) {
  Listing listing;
  std::string url =
      format_text("{}/api/{}/{}/tree/{}?recursive=true", settings_.endpoint, type_, id_, url_encoded(revision));
  for (size_t page = 0; !url.empty() && (page == 0 || pages == Pages::all); ++page) {
    // The hub's pages hold up to 1,000 entries, so this many nearly empty ones go round in a circle.
    if (listing.size() > max_files || page > 100 + listing.size()) {
      throw InputError("the list of files in {} does not end; the limit is {} files", id_, max_files);
    }
    std::string body;
    const Response response = http_.get(url, body);
    if (!response.ok()) explain(response, revision);
    try {
      add_page(body, listing);
    } catch (const nlohmann::json::exception& error) {
      throw Unreachable("the server at {} sent no valid list of the files in {} ({})", settings_.endpoint, id_,
                        printable(error.what()));
    }
    url = url_joined(url, next_page(response));
  }
  return listing;
}

bool Remote::fetch(const std::string& commit, const std::string& name, const Cache& cache) {
  const std::string url = file_url(commit, name);
  const Response response = http_.head(url);
  if (lacks_file(response)) return false;
  if (!response.ok()) explain(response, commit);
  const RemoteFile file{id_ + "/" + name, url, etag_of(response), announced_size(response)};
  if (!stays_inside(file.etag) || file.etag.find('/') != std::string::npos || file.etag.size() > 128) {
    throw InputError("the server at {} gives {} the ETag '{}', which cannot name a file in the cache",
                     settings_.endpoint, file.label, printable(file.etag));
  }
  if (const auto refusal = download(http_, cache, file)) explain(*refusal, commit);
  cache.link(commit, name, file.etag);
  return true;
}

void Remote::explain(const Response& refusal, const std::string& revision) const {
  const std::string code = refusal.header("x-error-code");
  const std::string token =
      settings_.token.empty() ? "set HF_TOKEN to a token" : "check that " + settings_.token_origin + " holds a token";
  if (code == "GatedRepo") {
    throw InputError("{} is gated: ask for access at {}/{}{}, and {} of the account that was granted it", id_,
                     settings_.endpoint, type_ == "models" ? "" : type_ + "/", id_, token);
  }
  if (code == "RevisionNotFound") {
    throw InputError("{} has no revision '{}'; name one of its branches, tags or commits", id_, revision);
  }
  // The hub answers 401 to a stranger, so as not to reveal which private repositories exist.
  if (code == "RepoNotFound" || refusal.status == 401 || refusal.status == 404) {
    throw InputError(
        "{} was not found as a folder, nor among the {} at {} ({}); check the spelling, or if it is "
        "private, {} that may read it",
        id_, type_, settings_.endpoint, refusal.describe(), token);
  }
  throw InputError("the hub at {} refuses access to {} ({}); {} that may read it", settings_.endpoint, id_,
                   refusal.describe(), token);
}

}  // namespace trainer::hub
