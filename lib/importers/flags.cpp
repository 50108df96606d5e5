#include <algorithm>

#include "base/error.h"
#include "importers/translation.h"

namespace trainer {
namespace {

constexpr const char* origin = "the command line";

/// The flag that `name` spells out or begins; `name` itself if there is none.
std::string completed(const std::string& name, const std::vector<std::string>& known) {
  if (std::ranges::count(known, name) > 0) return name;
  std::vector<std::string> candidates;
  std::ranges::copy_if(known, std::back_inserter(candidates),
                       [&](const std::string& flag) { return flag.starts_with(name); });
  if (candidates.size() > 1) throw InputError("{} could be {}; write it out", name, list_of(candidates));
  return candidates.empty() ? name : candidates.front();
}

/// A flag with no word is an empty scalar without quotes.
Yaml value_of(const std::vector<std::string>& words) {
  const auto scalar = [](const std::string& word) {
    return Yaml{.kind = Yaml::Kind::scalar, .text = word, .quoted = word.empty()};
  };
  if (words.size() <= 1) return words.empty() ? Yaml{.kind = Yaml::Kind::scalar} : scalar(words.front());
  Yaml list{.kind = Yaml::Kind::list};
  std::ranges::transform(words, std::back_inserter(list.items), scalar);
  return list;
}

}  // namespace

void add_run_clm_flags(Translation& translation, const std::vector<std::string>& words) {
  const std::vector<std::string> known = run_clm_flags();
  const auto is_flag = [](const std::string& word) { return word.starts_with("--") && word.size() > 2; };
  for (auto word = words.begin(); word != words.end();) {
    const auto next = std::find_if(word + 1, words.end(), is_flag);
    if (!is_flag(*word) || (next - word > 2 && (next - 1)->ends_with(".py"))) {
      throw InputError(
          "after --, give only the flags that follow run_clm.py, each as a word of its own; give the "
          "launcher's number of GPUs as --ranks, before the --");
    }
    const size_t equals = word->find('=');
    const std::string written = word->substr(0, equals);
    std::vector<std::string> values(word + 1, next);
    if (equals != std::string::npos) values.insert(values.begin(), word->substr(equals + 1));
    word = next;

    std::string name = written;
    std::replace(name.begin() + 2, name.end(), '-', '_');
    // Transformers makes such a flag for each one that is on by default.
    if (name.starts_with("--no_") && values.empty() && std::ranges::count(known, "--" + name.substr(5)) > 0) {
      name.erase(2, 3);
      values = {"false"};
    }
    translation.add(completed(name, known), written, value_of(values), origin);
  }
}

}  // namespace trainer
