#pragma once

#include <string>
#include <string_view>

namespace trainer {

/// `text` with *** in place of each URL's user, password and query, and of each Hugging Face token.
std::string without_credentials(std::string_view text);

}  // namespace trainer
