// Usage: watchdog_probe TIMEOUT ACT RANK. That rank performs the act for twice the timeout, or for ever, while the
// others wait for it in a collective. Every rank first prints its number, its place host by host, and its process id.

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <format>
#include <iostream>
#include <thread>

#include "comm/group.h"
#include "comm/watchdog.h"

namespace trainer {
namespace {

void perform(const std::string& act, std::chrono::duration<double> time, Device& device, const Ranks& unanswered) {
  if (act == "host-work") {
    // In slices, so that it lasts as long again after a suspension.
    for (int slice = 0; slice < 20; ++slice) std::this_thread::sleep_for(time / 20);
  }
  if (act == "device-work") {
    device.compute().submit([end = std::chrono::steady_clock::now() + time] {
      while (std::chrono::steady_clock::now() < end) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    });
  }
  if (act == "stuck-device") device.compute().submit([] { std::this_thread::sleep_for(std::chrono::hours(1)); });
  if (act == "wrong-collective") unanswered.barrier();
  if (act == "freeze") std::raise(SIGSTOP);
  if (act == "die") std::raise(SIGKILL);
}

void run(double timeout, const std::string& act, int actor) {
  const Job job;
  const std::unique_ptr<Device> device = open_cpu(1);
  Watchdog watchdog(job.ranks(), timeout);
  watchdog.watch(*device);
  const std::unique_ptr<Group> group = open_group(job.ranks().duplicate(), DeviceKind::cpu);
  const Ranks by_host = job.ranks().host_by_host();
  std::cout << std::format("{} {} {}\n", job.ranks().rank(), by_host.rank(), getpid()) << std::flush;

  if (job.ranks().rank() == actor) perform(act, std::chrono::duration<double>(2 * timeout), *device, by_host);
  std::vector<float> values(job.ranks().size());
  device->transfer().follow(device->compute());
  group->all_reduce(device->transfer(), Tensor::dense(values.data(), DType::fp32, 1, std::ssize(values)));
  device->drain();
}

}  // namespace
}  // namespace trainer

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  trainer::run(std::stod(argv[1]), argv[2], std::stoi(argv[3]));
}
