#pragma once

#include <map>
#include <optional>
#include <span>

#include "config/run_config.h"
#include "config/yaml.h"

namespace trainer {

/// Settings that share a reason.
struct Verdicts {
  const char* names;
  const char* reason;
  const char* values = nullptr;  ///< for `Translation::only`; without them the settings are not needed
};

/// Another tool's settings, the keys made from them, and the fate of each. A setting that nothing claims is reported as
/// unsupported, so none can be lost. Its name is a flag ("--seed") or a path of keys ("optimizer.params.lr"), with
/// underscores for dashes. `names` are globs between spaces.
class Translation {
 public:
  /// Adds a setting, or each of a map's. It overrides an earlier one of its name. `written` is the user's spelling.
  void add(const std::string& name, const std::string& written, const Yaml& value, const std::string& origin);
  /// Adds the settings of a map, with `prefix` before their names. `source` is where it was read.
  void add_all(const Yaml& map, const std::string& source, const std::string& prefix = "");

  /// Null if it is absent, null, or DeepSpeed's "auto".
  const Yaml* find(std::string_view name) const;
  bool has_any(std::string_view names) const { return !matching(names).empty(); }
  /// The first of `names` that is there, which overrides the others; else "".
  std::string first_of(std::string_view names);
  bool has_auto(std::string_view names) const;

  /// A value of another type is an InputError.
  std::string text(std::string_view name) const;                              ///< "" if absent
  std::string word(std::string_view name, const char* otherwise = "") const;  ///< in lower case
  std::optional<double> number(std::string_view name) const;
  std::optional<int64_t> count(std::string_view name) const;  ///< from 1 up
  std::optional<bool> is_on(std::string_view name) const;
  [[noreturn]] void refuse(std::string_view name, std::string_view expected) const;

  /// Sets one of our keys from those of `names` that are there. If none is, the value is the tool's default, and yields
  /// to one that is not. A value that the key does not take is an InputError.
  void set(const std::string& key, const Yaml& value, std::string_view names, const std::string& remark = "");
  void set(const std::string& key, const std::string& value, std::string_view names, const std::string& remark = "");
  /// Sets `key` to the first of `names`; if there is none, to `otherwise` unless that is empty.
  void copy(const std::string& key, std::string_view names, const std::string& otherwise = "");
  /// Sets `key` to the map of the settings below `name`, if there are any.
  void copy_map(const std::string& key, const std::string& name);
  /// The keys that are set so far.
  RunConfig config() const;

  /// A setting keeps the first verdict that it gets.
  void not_needed(std::string_view names, const std::string& reason);
  void unsupported(std::string_view names, const std::string& reason);
  /// Not needed if the value is one of `values`, between spaces; otherwise unsupported.
  void only(std::string_view names, std::string_view values, const std::string& reason);
  void judge(const Verdicts& row);

  /// Lists `name` as unsupported if it is absent, and so has the tool's default, `value`.
  void unsupported_default(const std::string& name, const std::string& value, const std::string& reason);

  /// Asks the user for a key, unless it gets set.
  void require(const std::string& key, const std::string& hint) { required_[key] = hint; }

  /// The config. Logs the warnings.
  std::string finish();

  std::string tool;  ///< whose defaults `set` is being given

 private:
  enum class Verdict { open, not_needed, unsupported };
  struct Setting {
    std::string name, written, origin;
    Yaml value;
    bool counts = true;  ///< not overridden, null or auto
    Verdict verdict = Verdict::open;
    std::string reason;
  };
  struct Line {
    std::string value;
    std::vector<size_t> sources;
    std::string remark;
  };

  std::vector<size_t> matching(std::string_view names) const;
  void judge(size_t setting, Verdict verdict, const std::string& reason);
  std::string cited(const std::vector<size_t>& sources) const;
  void drop_keys_without_effect();
  std::string listed(Verdict verdict) const;

  std::vector<Setting> settings_;
  std::map<std::string, size_t, std::less<>> latest_;
  std::map<std::string, Line> lines_;
  std::map<std::string, std::string> required_;
};

/// The words of `text`, between spaces.
std::vector<std::string> words_of(std::string_view text);

/// Adds run_clm.py's command line, as Transformers reads it.
void add_run_clm_flags(Translation& translation, const std::vector<std::string>& words);
/// Every flag that the next function knows.
std::vector<std::string> run_clm_flags();

void translate_run_clm(Translation& translation, std::optional<int> ranks);
std::span<const Verdicts> run_clm_verdicts();

// What axolotl, which builds on Transformers, shares with run_clm.py:
/// The optimizer, the schedule, the length and the layout.
void translate_training_arguments(Translation& translation, std::optional<int> ranks);
/// An interval by its `strategy`, which is steps if that is absent. Those may be a share of the run.
void translate_interval(Translation& translation, const std::string& key, const std::string& strategy,
                        const std::string& steps);
/// Once the validation data and its interval are set.
void translate_best_result(Translation& translation);

bool is_axolotl_config(const Yaml& root);
/// The name of a setting for one of axolotl's keys: Transformers' flag if there is one, else the key.
std::string axolotl_name(const std::string& key);
void add_axolotl_settings(Translation& translation, const Yaml& root, const std::string& source);
void translate_axolotl(Translation& translation, std::optional<int> ranks);
/// The part of that for the data section. Returns whether there is validation data.
bool translate_axolotl_data(Translation& translation);
std::span<const Verdicts> axolotl_verdicts();

void translate_neox(Translation& translation);

/// What supplies the settings that DeepSpeed's leave out.
enum class HostTool { none, run_clm, neox };
void translate_deepspeed(Translation& translation, HostTool host);

}  // namespace trainer
