#pragma once

#include <memory>
#include <optional>
#include <string_view>

namespace trainer::text {

/// A regular expression as tokenizer.json writes them, compiled to machine code by PCRE2. Threads may share one.
class Regex {
 public:
  /// The memory that one search at a time works in.
  class Workspace {
   public:
    Workspace();

   private:
    friend Regex;
    std::shared_ptr<void> match_data_;
  };

  struct Match {
    size_t begin;
    size_t end;
  };

  /// A pattern that does not compile is an InputError.
  explicit Regex(std::string_view pattern);

  /// The first match that begins at `from` or later. The text is valid UTF-8.
  std::optional<Match> search(std::string_view text, size_t from, Workspace& workspace) const;

  /// Whether a match begins exactly at `offset`.
  bool matches_at(std::string_view text, size_t offset) const;

 private:
  std::optional<Match> run(std::string_view text, size_t from, unsigned options, Workspace& workspace) const;

  std::shared_ptr<void> code_;
  std::shared_ptr<void> limits_;
};

}  // namespace trainer::text
