#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace trainer {

/// What the user must hear of a row or a file that is not learnt as it stands.
enum class Remark { empty_file, empty, unanswered, absent_field, trailing_messages, tools, reasoning };

/// How often each was made.
class Remarks {
 public:
  int64_t& operator[](Remark remark) { return counts_[static_cast<size_t>(remark)]; }
  int64_t operator[](Remark remark) const { return counts_[static_cast<size_t>(remark)]; }
  Remarks& operator+=(const Remarks& other);

  /// A line for each that was made, after `key`.
  void log(std::string_view key) const;

 private:
  std::array<int64_t, static_cast<size_t>(Remark::reasoning) + 1> counts_{};
};

/// "1 row", "1,000 rows"
std::string counted(int64_t count, std::string_view noun);

}  // namespace trainer
