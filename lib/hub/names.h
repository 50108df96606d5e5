#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

/// Checks on names that come from users, servers and index files, before they become paths or addresses.
namespace trainer::hub {

/// NAME or OWNER/NAME, in the characters that the hub allows.
bool is_repository_id(std::string_view text);

/// Turns each %2F and the like into its byte.
std::string percent_decoded(std::string_view text);

struct DatasetPath {
  std::string id;
  std::string revision = "main";
  std::string glob;
};

/// hf://datasets/OWNER/NAME[@REVISION]/GLOB, as huggingface_hub reads it: a slash in the revision is written %2F,
/// except in refs/convert/NAME and refs/pr/NUMBER. Empty for any other form.
std::optional<DatasetPath> parse_dataset_path(std::string_view text);

bool is_hex(std::string_view text, size_t digits);
inline bool is_commit(std::string_view text) { return is_hex(text, 40); }

/// Whether `folder / name` is certain to lie below `folder`.
bool stays_inside(std::string_view name);

/// See Repository::list. Wildcards do not match a leading dot.
bool matches_glob(std::string_view glob, std::string_view name);

/// The relative names of all files below a folder, links to files included.
std::vector<std::string> names_below(const fs::path& folder);

/// Someone else's text, shortened and without control characters or credentials, for a message.
std::string printable(std::string_view text);

}  // namespace trainer::hub
