#pragma once

#include <span>
#include <string>

#include "base/files.h"

namespace trainer::hub {

/// What the environment says about the hub, read as huggingface_hub reads it. docs/hub.md lists the variables.
struct Settings {
  fs::path cache;
  std::string endpoint;      ///< with no '/' at the end, and no login, so that it may be shown
  std::string login;         ///< the "user:password" of HF_ENDPOINT, or empty
  std::string token;         ///< may be empty
  std::string token_origin;  ///< the variable or file that held it
  std::string certificates;  ///< a file of trusted authorities, or empty for libcurl's own
  std::string offline_by;    ///< the variable that forbids requests, or empty
  long question_timeout;     ///< seconds of silence after which a request for metadata fails
  long download_timeout;     ///< likewise for a file's content

  static Settings from_environment();
};

/// Every variable that Settings reads, or libcurl does for it. Some may hold credentials, so never show their values.
std::span<const char* const> variables();

}  // namespace trainer::hub
