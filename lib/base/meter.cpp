#include "base/meter.h"

#include <cmath>
#include <utility>

#include "base/log.h"
#include "base/sizes.h"
#include "base/terminal.h"

namespace trainer {

using namespace std::chrono_literals;

std::string rounded_count(int64_t count) {
  const auto value = static_cast<double>(count);
  if (value < 1e6) return format_count(count);
  return value < 1e9 ? format_text("{:.1f}M", value / 1e6) : format_text("{:.2f}B", value / 1e9);
}

Meter::Meter(std::string label, std::optional<int64_t> total, std::string unit, int64_t done)
    : label_(std::move(label)),
      unit_(std::move(unit)),
      total_(total > 0 ? total : std::nullopt),
      first_(done),
      done_(done),
      due_(began_ + (terminal::columns() > 0 ? 0s : 5s)) {
  set(done);
}

Meter::~Meter() { terminal::show_status(""); }

void Meter::set(int64_t done) {
  done_ = done;
  first_ = std::min(first_, done);
  const Clock::time_point now = Clock::now();
  if (now < due_) return;
  const auto spelled = [&](int64_t amount) {
    return unit_.empty() ? format_bytes(amount) : rounded_count(amount) + ' ' + unit_;
  };
  const double seconds = std::chrono::duration<double>(now - began_).count();
  const double fraction = total_ ? static_cast<double>(done) / static_cast<double>(*total_) : 0;
  std::vector<std::string> fields{total_ ? format_text("{:.0f}% of {}", 100 * fraction, spelled(*total_))
                                         : spelled(done)};
  if (done > first_ && seconds > 0) {
    const double rate = static_cast<double>(done - first_) / seconds;
    fields.push_back(spelled(std::llround(rate)) + "/s");
    if (total_) fields.push_back(format_duration(static_cast<double>(*total_ - done) / rate) + " left");
  }
  const int width = terminal::columns();
  due_ = now + (width > 0 ? 100ms : 15s);
  if (width > 0) {
    const double sweep = 0.8 * std::abs(std::remainder(seconds / 2, 2));
    return terminal::show_status(
        terminal::bar_line(label_, total_ ? 0 : sweep, total_ ? fraction : sweep + 0.2, fields, width));
  }
  std::string line = label_;
  for (const std::string& field : fields) line += "  " + field;
  log::info("{}", line);
}

}  // namespace trainer
