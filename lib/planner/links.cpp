#include "planner/links.h"

#include <cmath>

#include "base/error.h"

namespace trainer {
namespace {

constexpr int64_t mebibyte = 1 << 20;

/// Opens a group of `members`, and returns its rate. Ranks that are alone in theirs only wait.
double time_group(const Ranks& members, Device& device, const Ranks& ranks, int64_t& memory) {
  std::unique_ptr<Group> group = open_group(members, device.kind());
  const double rate = collective_rate(*group, device, ranks);
  // What closing it gives back is the group's own. The library's code stays, and is there only once.
  const int64_t free = device.available_memory();
  ranks.await([&] { group.reset(); });
  if (device.kind() == DeviceKind::cuda)
    memory = ranks.largest({std::max(memory, device.available_memory() - free)})[0];
  return rate;
}

}  // namespace

double best_seconds(Stream& stream, const Ranks& ranks, const std::function<void()>& queue) {
  constexpr int timed_runs = 3;
  queue();  // Libraries load and connect.
  stream.synchronize();
  int64_t best = INT64_MAX;
  for (int run = 0; run < timed_runs; ++run) {
    ranks.barrier();
    const Event begin = stream.stamp();
    queue();
    const Event end = stream.stamp();
    end.synchronize();
    best = std::min(best, ranks.largest({std::llround(1e9 * end.marker()->seconds_since(*begin.marker()))})[0]);
  }
  return static_cast<double>(std::max<int64_t>(best, 1)) / 1e9;
}

double collective_rate(Group& group, Device& device, const Ranks& ranks) {
  constexpr double long_enough = 0.01;
  const int64_t most = (device.kind() == DeviceKind::cuda ? 256 : 16) * mebibyte;
  Stream& stream = device.transfer();
  for (int64_t bytes = mebibyte;; bytes *= 4) {
    const int64_t each = ceil_div(bytes, 256 * group.size()) * 256 / size_of(DType::fp32);
    Buffer memory;
    ranks.together([&] { memory = device.allocate(each * group.size() * size_of(DType::fp32), Tier::device); });
    const Tensor whole = Tensor::dense(memory.get(), DType::fp32, 1, each * group.size());
    const Tensor part = whole.col_range(Range{0, each}.shifted(each * group.rank()));
    stream.fill(whole.data, 0, whole.bytes());
    const double seconds = best_seconds(stream, ranks, [&] {
      group.reduce_scatter(stream, part, whole);
      group.all_gather(stream, whole, part);
    });
    if (seconds < long_enough && bytes < most) continue;
    const int64_t received = 2 * (whole.bytes() - part.bytes());
    const int64_t least = -ranks.largest({received > 0 ? -received : -INT64_MAX})[0];
    return least == INT64_MAX ? 0 : static_cast<double>(least) / seconds;
  }
}

double host_link_rate(Device& device, const Ranks& ranks) {
  constexpr int64_t bytes = 32 * mebibyte;
  Buffer here, there;
  ranks.together([&] {
    here = device.allocate(2 * bytes, Tier::device);
    there = device.allocate(2 * bytes, Tier::pinned_host);
  });
  Stream& in = device.inbound();
  Stream& out = device.outbound();
  return bytes / best_seconds(in, ranks, [&] {
           out.follow(in);
           out.copy(there.get() + bytes, here.get() + bytes, bytes);
           in.copy(here.get(), there.get(), bytes);
           in.follow(out);
         });
}

Links benchmark_links(Device& device, const Ranks& ranks) {
  const Ranks on_host = ranks.on_this_host();
  const int64_t most_on_host = ranks.largest({on_host.size()})[0];
  Links links;
  if (most_on_host > 1) links.within_host = time_group(on_host, device, ranks, links.group_memory);
  if (most_on_host < ranks.size()) links.between_hosts = time_group(ranks, device, ranks, links.group_memory);
  if (device.kind() == DeviceKind::cuda) links.to_host = host_link_rate(device, ranks);
  return links;
}

std::string links_text(const Links& links) {
  std::string text;
  for (const auto& [rate, where] :
       {std::pair{links.within_host, "within a host"}, std::pair{links.between_hosts, "between hosts"},
        std::pair{links.to_host, "to host memory"}}) {
    if (rate > 0) text += format_text("{}{}/s {}", text.empty() ? "" : ", ", format_bytes(std::llround(rate)), where);
  }
  return text;
}

}  // namespace trainer
