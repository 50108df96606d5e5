#include "report/page.h"

#include <algorithm>
#include <set>

#include "base/epsilon.h"
#include "base/meter.h"
#include "base/sizes.h"
#include "base/terminal.h"

namespace trainer {
namespace {

#include "base/format.h"
#include "page_assets.inc"

using Runs = std::span<const RunSummary>;

constexpr std::string_view opening = "<!doctype html>\n<!-- A report written by trainer. -->\n";
constexpr std::string_view absent = "–";

/// All text of users and of models reaches the page through here. The script gets nothing but numbers.
std::string escaped(std::string_view text) {
  std::string html;
  for (const char c : terminal::printable(text, "\n\t")) {
    html += c == '<' || c == '>' || c == '&' || c == '"' ? format_text("&#{};", int{c}) : std::string(1, c);
  }
  return html;
}

std::string run_label(Runs runs, size_t index) {
  return format_text("<span class=run style='--run:{}'>{}</span>", index, escaped(runs[index].name));
}

using Figures = std::vector<std::pair<std::string_view, std::string>>;

/// The same titles for every run, with an empty text for what it lacks.
Figures figures_of(const RunSummary& run) {
  const auto latest = [&](std::string_view key) {
    const std::optional<double> value = run.curve(key).latest();
    return value ? format_text("{:#.4g}", *value) : "";
  };
  const std::optional<double> epsilon = run.curve("epsilon").latest();
  const double speed = run.seconds > 0 ? run.tokens / run.seconds : 0;
  double memory = 0;
  for (const Curve::Stretch& stretch : run.curve("peak_memory_bytes").stretches())
    memory = std::max(memory, stretch.high);
  return {{"Last loss", latest("loss")},
          {"Validation perplexity", latest("eval_perplexity")},
          {"Validation reward accuracy", latest("eval_reward_accuracy")},
          {"Epsilon", epsilon ? format_epsilon(*epsilon) : ""},
          {"Tokens", run.tokens > 0 ? rounded_count(static_cast<int64_t>(run.tokens)) : ""},
          {"Time in steps", run.seconds > 0 ? format_duration(run.seconds) : ""},
          {"Tokens a second", speed > 0 ? format_count(static_cast<int64_t>(speed)) : ""},
          {"Utilisation", run.facts.utilisation(speed)},
          {"Peak memory", memory > 0 ? format_bytes(static_cast<int64_t>(memory)) : ""},
          {"Planned memory", run.facts.planned_memory > 0 ? format_bytes(run.facts.planned_memory) : ""},
          {"Skipped steps", run.skipped > 0 ? format_count(run.skipped) : ""}};
}

std::string standing_of(const RunSummary& run) {
  const RunFacts& facts = run.facts;
  std::string text = "step " + format_count(run.step);
  if (facts.steps > 0) text += " of " + format_count(facts.steps);
  if (facts.ranks > 0) text += format_text(" · {} rank{} on {}", facts.ranks, facts.ranks > 1 ? "s" : "", facts.device);
  return escaped(text);
}

std::string overview(Runs runs) {
  std::vector<Figures> figures;
  std::ranges::transform(runs, std::back_inserter(figures), figures_of);
  std::string html;
  for (size_t run = 0; run < runs.size(); ++run) {
    const char* box = runs.size() > 1 ? "<input type=checkbox checked autocomplete=off>" : "";
    html += format_text("<section class='card overview'><header><label>{}{}</label><small>{}</small></header><dl>", box,
                        run_label(runs, run), standing_of(runs[run]));
    for (size_t i = 0; i < figures[run].size(); ++i) {
      if (std::ranges::all_of(figures, [&](const Figures& of) { return of[i].second.empty(); })) continue;
      const auto& [title, text] = figures[run][i];
      html += format_text("<div><dt>{}<dd>{}</div>", title, text.empty() ? absent : text);
    }
    html += "</dl></section>\n";
  }
  return html;
}

std::set<std::string> sources_of(Runs runs) {
  std::set<std::string> sources;
  for (const RunSummary& run : runs) {
    for (const auto& [source, curve] : run.source_curves) sources.insert(source);
  }
  return sources;
}

/// Where the script finds the names of the validation sources.
std::string source_names(Runs runs) {
  std::string html;
  for (const std::string& source : sources_of(runs)) html += "<li>" + escaped(source);
  return html.empty() ? "" : "<ul hidden id=sources>" + html + "</ul>\n";
}

/// [{"planned": bytes, KEY: [[first step, last step, mean, low, high], ...], ...}, ...]
std::string plotted_data(Runs runs) {
  std::string json;
  const auto add = [&](std::string_view key, const Curve& curve) {
    json += format_text(",\n\"{}\":[", key);
    for (const auto& [first, last, count, mean, low, high] : curve.stretches()) {
      json +=
          format_text("{}[{},{},{:.6g},{:.6g},{:.6g}]", json.back() == '[' ? "" : ",", first, last, mean, low, high);
    }
    json += ']';
  };
  const std::set<std::string> sources = sources_of(runs);
  for (const RunSummary& run : runs) {
    json += format_text("{}{{\"planned\":{}", json.empty() ? "" : ",\n", run.facts.planned_memory);
    for (size_t i = 0; i < measures.size(); ++i) add(measures[i].key, run.curves[i]);
    for (int index = 0; const std::string& source : sources) {
      add(format_text("source_{}", index++),
          run.source_curves.contains(source) ? run.source_curves.at(source) : Curve());
    }
    json += '}';
  }
  return '[' + json + ']';
}

/// One run's completions of one prompt: the latest, with the others folded away.
std::string completions_of(Runs runs, size_t run, const std::string& prompt) {
  std::string latest;
  std::string earlier;
  for (const auto& [step, samples] : runs[run].samples) {
    const auto found = std::ranges::find_if(samples, [&](const auto& entry) { return entry.second.prompt == prompt; });
    if (found == samples.end()) continue;
    earlier.insert(0, latest);
    latest = format_text("<div class=sample><small>{}step {}</small><p><b>{}</b>{}</div>",
                         runs.size() > 1 ? run_label(runs, run) + " · " : "", format_count(step), escaped(prompt),
                         escaped(found->second.completion));
  }
  return earlier.empty() ? latest : format_text("{}<details><summary>Earlier</summary>{}</details>", latest, earlier);
}

std::string samples(Runs runs) {
  std::set<std::string> seen;
  std::string html;
  for (const RunSummary& run : runs) {
    if (run.samples.empty()) continue;
    for (const auto& [number, sample] : run.samples.rbegin()->second) {
      if (!seen.insert(sample.prompt).second) continue;
      html += "<section class=card>";
      for (size_t i = 0; i < runs.size(); ++i) html += completions_of(runs, i, sample.prompt);
      html += "</section>\n";
    }
  }
  return html.empty() ? "" : "<h2>Samples</h2><div class=grid id=samples>" + html + "</div>\n";
}

std::string setting_of(const RunSummary& run, const std::string& key) {
  return run.config.contains(key) ? escaped(run.config.at(key)) : std::string(absent);
}

std::string differences(Runs runs, const std::vector<std::string>& keys) {
  if (keys.empty()) return "<h2>Differences</h2><p id=differences>The configs are the same.</p>\n";
  std::string html = "<h2>Differences</h2><div class='card wide'><table id=differences><tr><th>";
  for (size_t run = 0; run < runs.size(); ++run) html += "<th>" + run_label(runs, run);
  for (const std::string& key : keys) {
    html += "\n<tr><th>" + escaped(key);
    for (const RunSummary& run : runs) html += "<td>" + setting_of(run, key);
  }
  return html + "</table></div>\n";
}

std::string settings(const RunSummary& run, const std::vector<std::string>& keys) {
  std::map<std::string, std::string> sections;
  for (const std::string& key : keys) {
    const size_t dot = key.find('.');
    sections[dot == std::string::npos ? "" : key.substr(0, dot)] +=
        format_text("<tr><th>{}<td>{}\n", escaped(key), setting_of(run, key));
  }
  std::string html = "<div class='card columns' id=config>";
  for (const auto& [section, rows] : sections) html += "<table>" + rows + "</table>";
  return html + "</div>\n";
}

std::string configs(Runs runs) {
  std::set<std::string> keys;
  for (const RunSummary& run : runs) {
    for (const auto& [key, value] : run.config) keys.insert(key);
  }
  std::vector<std::string> shared;
  std::vector<std::string> differing;
  for (const std::string& key : keys) {
    const auto agrees = [&](const RunSummary& run) { return setting_of(run, key) == setting_of(runs.front(), key); };
    if (std::ranges::all_of(runs, agrees)) {
      shared.push_back(key);
    } else if (key != "output") {
      differing.push_back(key);
    }
  }
  std::string html = runs.size() > 1 && !keys.empty() ? differences(runs, differing) : "";
  if (shared.empty()) return html;
  return html + format_text("<h2>{}</h2>", runs.size() > 1 ? "Shared settings" : "Config") +
         settings(runs.front(), shared);
}

}  // namespace

std::string report_page(Runs runs) {
  const std::string title = runs.size() == 1 ? "Training report" : format_text("{} runs compared", runs.size());
  return format_text(R"({0}<html lang=en><meta charset=utf-8>
<meta name=viewport content="width=device-width, initial-scale=1">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>{1} · {2}</title>
<style>{3}</style>
<main><h1>{2}</h1>
{4}<div class=grid id=plots></div><noscript><p>The plots need JavaScript.</p></noscript>
{5}{6}</main>
<script type=application/json id=data>{7}</script>
<script>{8}</script>
</html>
)",
                     opening, escaped(runs.front().name), title, page_style, overview(runs) + source_names(runs),
                     samples(runs), configs(runs), plotted_data(runs), page_script);
}

bool is_foreign_page(const fs::path& path) {
  if (!fs::is_regular_file(path)) return fs::exists(fs::symlink_status(path));
  std::string start(opening.size(), '\0');
  File(path, File::Mode::read).read_some(0, start.data(), std::ssize(start));
  return start != opening;
}

}  // namespace trainer
