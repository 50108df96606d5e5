#include "diagnose/profile_text.h"

#include <cmath>
#include <map>

#include "base/format.h"

namespace trainer {
namespace {

using Span = Profile::Span;

constexpr std::array kind_names{"products", "attention", "fused kernels", "copies", "collectives", "waiting", "other"};

const char* kind_of(const Span& span) { return kind_names.at(static_cast<size_t>(span.kind)); }
const char* lane_of(const Span& span) { return lane_names.at(static_cast<size_t>(span.lane)); }
double flops_of(const Span& span) { return span.effort.gemm_flops + span.effort.attention_flops; }
int64_t bytes_of(const Span& span) {
  const Effort& effort = span.effort;
  return effort.memory_bytes + effort.link_bytes + effort.network_bytes + effort.offload_bytes;
}

struct Row {
  int64_t calls = 0;
  double seconds = 0;
  double flops = 0;
  double bytes = 0;

  void add(const Row& other) {
    *this = {calls + other.calls, seconds + other.seconds, flops + other.flops, bytes + other.bytes};
  }
};

using Rows = std::map<std::string, Row>;

Row row_of(const Span& span) { return {1, span.end - span.begin, flops_of(span), static_cast<double>(bytes_of(span))}; }

/// In thousand millions: the amount, and how much of it a second.
std::string amount_and_rate(double amount, double seconds) {
  if (amount == 0 || seconds <= 0) return format_text("{:20}", "");
  return format_text("{:>10.3f}{:>10.1f}", amount / 1e9, amount / 1e9 / seconds);
}

/// The longest first, and then the total.
std::string table(const char* title, const Rows& rows, double whole, size_t most_rows) {
  std::vector<std::pair<std::string, Row>> sorted(rows.begin(), rows.end());
  std::ranges::stable_sort(sorted, std::greater{}, [](const auto& entry) { return entry.second.seconds; });
  if (sorted.size() > most_rows) {
    for (size_t i = most_rows; i < sorted.size(); ++i) sorted[most_rows - 1].second.add(sorted[i].second);
    sorted[most_rows - 1].first = format_text("{} others", sorted.size() - most_rows + 1);
    sorted.resize(most_rows);
  }
  Row total;
  for (const auto& [name, row] : rows) total.add(row);
  sorted.emplace_back("total", total);
  std::string text = format_text("{:<42}{:>7}{:>11}{:>7}{:>12}{:>10}{:>12}{:>10}\n", title, "Calls", "ms", "Share",
                                 "GFLOP", "GFLOP/s", "GB", "GB/s");
  for (const auto& [name, row] : sorted) {
    text += format_text("{:<42}{:>7}{:>11.3f}{:>6.1f}%{:>22}{:>22}", name,
                        row.calls > 0 ? std::to_string(row.calls) : "", 1e3 * row.seconds, 100 * row.seconds / whole,
                        amount_and_rate(row.flops, row.seconds), amount_and_rate(row.bytes, row.seconds));
    text.resize(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

/// Times are whole nanoseconds, so that a kernel lies exactly within its instruction.
std::string event(const std::string& name, const char* category, int rank, const Span& first, const Span& last,
                  const std::string& arguments) {
  const auto micro = [](int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e3; };
  const int64_t begin = std::llround(1e9 * first.begin);
  return format_text(
      R"(,{}{{"name":"{}","cat":"{}","ph":"X","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{{}}}}})", '\n', name,
      category, rank, static_cast<int>(first.lane), micro(begin), micro(std::llround(1e9 * last.end) - begin),
      arguments);
}

}  // namespace

std::string profile_tables(const Profile& profile, size_t most_kernels) {
  Rows kernels;
  Rows kinds;
  Rows instructions;
  Row idle{.seconds = profile.seconds};
  for (const Span& span : profile.spans) {
    const Row row = row_of(span);
    if (span.lane != Lane::compute) {
      if (span.kind != WorkItem::Kind::wait) kernels[format_text("{} on {}", span.name, lane_of(span))].add(row);
      continue;
    }
    if (span.kind != WorkItem::Kind::wait) kernels[span.name].add(row);
    kinds[kind_of(span)].add(row);
    const std::string instruction = span.instruction < 0 ? "none" : profile.instructions[span.instruction];
    instructions[instruction.substr(0, instruction.find(' '))].add(row);
    idle.seconds = std::max(idle.seconds - row.seconds, 0.0);
  }
  kinds["idle"] = instructions["idle"] = idle;
  return table("Kernel", kernels, profile.seconds, most_kernels) + '\n' +
         table("Compute stream, by kind", kinds, profile.seconds, SIZE_MAX) + '\n' +
         table("Compute stream, by instruction", instructions, profile.seconds, SIZE_MAX);
}

std::string stream_shares(const Profile& profile) {
  std::array<double, lane_names.size()> busy{};
  double waiting = 0;
  for (const Span& span : profile.spans) {
    const double percent = 100 * (span.end - span.begin) / profile.seconds;
    if (span.kind != WorkItem::Kind::wait) {
      busy.at(static_cast<size_t>(span.lane)) += percent;
    } else if (span.lane == Lane::compute) {
      waiting += percent;
    }
  }
  std::string text = format_text("compute {:.0f}% busy, {:.0f}% waiting", busy[0], waiting);
  for (size_t lane = 1; lane < busy.size(); ++lane) {
    if (busy[lane] > 0) text += format_text("; {} {:.0f}% busy", lane_names[lane], busy[lane]);
  }
  return text;
}

// All names are the program's own, and need no escaping.
std::string trace_events(const Profile& profile, int rank) {
  std::string text = format_text(R"({{"name":"process_name","ph":"M","pid":{0},"args":{{"name":"rank {0}"}}}})", rank);
  std::map<Lane, std::vector<const Span*>> lanes;
  for (const Span& span : profile.spans) lanes[span.lane].push_back(&span);
  for (const auto& [lane, spans] : lanes) {
    text += format_text(R"(,{}{{"name":"thread_name","ph":"M","pid":{},"tid":{},"args":{{"name":"{}"}}}})", '\n', rank,
                        static_cast<int>(lane), lane_of(*spans.front()));
    for (size_t first = 0, last = 0; first < spans.size(); first = ++last) {
      const int instruction = spans[first]->instruction;
      while (last + 1 < spans.size() && spans[last + 1]->instruction == instruction) ++last;
      if (instruction >= 0)
        text += event(profile.instructions[instruction], "instruction", rank, *spans[first], *spans[last], "");
      for (size_t i = first; i <= last; ++i) {
        const Span& span = *spans[i];
        text += event(span.name, kind_of(span), rank, span, span,
                      format_text(R"("flops":{:.0f},"bytes":{})", flops_of(span), bytes_of(span)));
      }
    }
  }
  return text;
}

}  // namespace trainer
