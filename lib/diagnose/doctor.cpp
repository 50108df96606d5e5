#include "diagnose/doctor.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "comm/binding.h"
#include "comm/nccl_log.h"
#include "comm/self_check.h"
#include "comm/watchdog.h"
#include "device/cores.h"
#include "inputs/agreement.h"
#include "planner/links.h"
#include "self_test/attention_checks.h"
#include "self_test/kernel_checks.h"

namespace trainer {
namespace {

using enum Finding::Verdict;

/// How many of the CPUs that the launcher may use on this host are in no rank's mask.
int64_t unused_cpus(const Ranks& on_host) {
  std::vector<int64_t> used(CPU_SETSIZE);
  for (const int cpu : machine::allowed_cpus()) used[cpu] = 1;
  used = on_host.largest(used);
  return std::ranges::count_if(machine::allowed_cpus(getppid()), [&](int cpu) { return used[cpu] == 0; });
}

Finding check_cores(const Ranks& on_host, int sharing, const std::vector<int>& near_gpu) {
  const int cores = machine::usable_cores();
  const std::string text =
      format_text("{} core{} on CPUs {}{}", cores, cores == 1 ? "" : "s", format_cpus(machine::allowed_cpus()),
                  sharing > 1 ? format_text(", shared by {} ranks", sharing) : "");
  const int64_t unused = unused_cpus(on_host);
  if (!near_gpu.empty() && !std::ranges::includes(near_gpu, machine::allowed_cpus())) {
    return {warning, "cores",
            format_text("{}, but its GPU is next to CPUs {}, and copies from other NUMA nodes are slower; give the job "
                        "those cores, as a whole node has",
                        text, format_cpus(near_gpu))};
  }
  // Cores that are next to no GPU are left idle on purpose.
  if (unused > 0 && on_host.leads() && (near_gpu.empty() || cores == 1)) {
    return {warning, "cores",
            format_text("{}, and no rank may use {} of the host's CPUs; start with `trainer launch`, or give mpirun "
                        "--map-by slot:PE=N for N cores a rank",
                        text, unused)};
  }
  if (sharing > cores)
    return {warning, "cores", text + "; they take turns, so start fewer ranks or ask for more cores"};
  return {ok, "cores", near_gpu.empty() ? text : text + ", next to its GPU"};
}

Finding check_all_kernels(Device& device) {
  const std::vector<KernelCheck> checks = check_kernels(device, backend_of(device.kind()));
  std::string faults;
  for (const KernelCheck& check : checks) {
    if (check.passed()) continue;
    faults += format_text("{} is off by {:.1e}, above {:.0e}; ", check.name, check.error, check.tolerance);
  }
  if (faults.empty()) return {ok, "kernels", format_text("all {} checks match their references", checks.size())};
  return {failed, "kernels",
          faults + "do not train here. If other hosts pass, suspect this one's hardware or driver; else report a bug"};
}

Finding check_fast_paths(Device& device) {
  const Backend backend = backend_of(device.kind());
  const AttentionShape shape{device.has_bf16() ? DType::bf16 : DType::fp16, 2, 512, 2, 2, 128};
  const std::string graphs = try_replay(device, backend, shape);
  const std::string cudnn = try_cudnn_attention(device, backend, shape);
  const auto verdict = [](const std::string& fault) { return fault.empty() ? "pass" : "will step aside: " + fault; };
  return {graphs.empty() && cudnn.empty() ? ok : warning, "fast paths",
          format_text("CUDA graphs {}; cuDNN's attention kernels {}", verdict(graphs), verdict(cudnn))};
}

/// What all ranks' logs say together.
NcclLog::Facts gather(const NcclLog::Facts& mine, const Ranks& ranks) {
  NcclLog::Facts all{.uses_tcp = ranks.largest({mine.uses_tcp ? 1 : 0}).front() > 0,
                     .plugin_error = std::ranges::max(ranks.gather(mine.plugin_error))};
  std::string names;
  for (const std::string& name : mine.transports) names += name + '\n';
  for (const std::string& theirs : ranks.gather(names)) {
    std::istringstream lines(theirs);
    for (std::string name; getline(lines, name);) all.transports.insert(name);
  }
  return all;
}

Finding judge_transports(const NcclLog::Facts& links, const std::string& scope, int64_t bandwidth) {
  const std::vector names(links.transports.begin(), links.transports.end());
  const std::string text =
      format_text("{}: NCCL uses {}, and all-reduces at {}/s", scope, list_of(names, "and"), format_bytes(bandwidth));
  const bool on_network = std::ranges::any_of(names, [](const std::string& name) { return name.starts_with("NET/"); });
  if (!links.uses_tcp || !on_network) return {ok, "transport", text};
  return {warning, "transport",
          format_text("{}. That is TCP, far slower than InfiniBand or EFA. {}", text,
                      links.plugin_error.empty()
                          ? "If the hosts have either, put the site's NCCL plugin on LD_LIBRARY_PATH, and check "
                            "NCCL_IB_DISABLE and NCCL_NET; NCCL_DEBUG=INFO shows what NCCL found"
                          : "The site's plugin did not load: " + links.plugin_error)};
}

class Doctor {
 public:
  Doctor(const Ranks& ranks, const Examination& examination, const std::function<void(const Finding&)>& report)
      : ranks_(ranks), examination_(examination), report_(report), watchdog_(ranks, examination.timeout) {}

  bool run() {
    agree_on_program(ranks_);
    const Ranks on_host = ranks_.on_this_host();
    const GpuBinding binding = bind_near_gpus(ranks_, on_host, examination_.device);
    if (!binding.warning.empty()) note({warning, "device", binding.warning});
    const int sharing = ranks_sharing_cores(on_host);
    check_each("device", [&] {
      device_ = open_device(examination_.device, on_host.rank(), sharing);
      return Finding{ok, "device",
                     format_text("{}, {} free{}", device_->name(), format_bytes(device_->available_memory()),
                                 device_->has_bf16() ? "" : ", no bf16")};
    });
    check_each("cores", [finding = check_cores(on_host, sharing, binding.near)] { return finding; });
    if (!healthy_) return false;
    watchdog_.watch(*device_);
    check_each("kernels", [&] { return check_all_kernels(*device_); });
    if (ranks_.largest({device_->kind() == DeviceKind::cuda ? 0 : 1}).front() == 0)
      check_each("fast paths", [&] { return check_fast_paths(*device_); });
    if (ranks_.size() > 1) check_links(on_host);
    if (!healthy_) return false;
    if (const std::string text = links_text(benchmark_links(*device_, ranks_)); !text.empty())
      note({ok, "links", text});
    return true;
  }

 private:
  void note(const Finding& finding) {
    healthy_ = healthy_ && finding.verdict != failed;
    if (ranks_.leads()) report_(finding);
  }

  /// Runs a check that involves no other rank.
  void check_each(const std::string& topic, const std::function<Finding()>& check) {
    Finding mine;
    try {
      mine = check();
    } catch (const std::exception& error) {
      mine = {failed, topic, error.what()};
    }
    const auto verdict = static_cast<char>(mine.verdict);
    for (const std::string& text : ranks_.gather(format_text("{}{}: {}", verdict, Job::this_rank(), mine.text))) {
      note({static_cast<Finding::Verdict>(text.front()), topic, text.substr(1)});
    }
  }

  void check_links(const Ranks& on_host) {
    const bool on_gpu = device_->kind() == DeviceKind::cuda;
    const auto most = ranks_.largest({on_gpu ? 1 : 0, on_gpu ? 0 : 1, on_host.size()});
    if (most[0] == most[1]) return note({failed, "device", "only some ranks have a GPU; see nvidia-smi on the others"});
    const int64_t bytes = examination_.bytes > 0 ? examination_.bytes : int64_t{on_gpu ? 128 : 16} << 20;
    if (most[2] > 1 && most[2] < ranks_.size()) check_group(on_host, bytes, "within each host");
    check_group(ranks_, bytes, format_text("among all {} ranks", ranks_.size()));
  }

  void check_group(const Ranks& members, int64_t bytes, const std::string& scope) {
    const std::unique_ptr<Group> group = open_group(members, device_->kind());
    int64_t all_reduce = 0;
    for (const CollectiveCheck& check : check_collectives(*group, *device_, bytes)) {
      const std::string faulty = std::ranges::max(ranks_.gather(check.wrong > 0 ? Job::this_rank() : ""));
      const int64_t slowest = -ranks_.largest({members.size() > 1 ? -std::llround(check.bandwidth) : INT64_MIN})[0];
      if (check.name == "all-reduce") all_reduce = slowest;
      if (faulty.empty()) {
        note({ok, check.name,
              format_text("{}: right, at {}/s on {}", scope, format_bytes(slowest), format_bytes(bytes))});
      } else {
        note({failed, check.name,
              format_text("{}: {} got wrong values; do not train here, and test fewer hosts to find the faulty link",
                          scope, faulty)});
      }
    }
    const NcclLog::Facts links = gather(nccl_log_.take(), ranks_);
    if (!links.transports.empty()) note(judge_transports(links, scope, all_reduce));
  }

  NcclLog nccl_log_;
  Ranks ranks_;
  Examination examination_;
  std::function<void(const Finding&)> report_;
  bool healthy_ = true;
  std::unique_ptr<Device> device_;
  Watchdog watchdog_;
};

}  // namespace

bool examine(const Ranks& ranks, const Examination& examination, const std::function<void(const Finding&)>& report) {
  Doctor doctor(ranks, examination, report);
  try {
    return doctor.run();
  } catch (const InputError&) {
    throw;  // on every rank
  } catch (const std::exception& error) {
    log::write(log::Level::error, format_text("{}: {}", Job::this_rank(), error.what()));
    Job::abort(1);
  }
}

}  // namespace trainer
