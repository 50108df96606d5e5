#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "kernels/effort.h"
#include "planner/recipe.h"
#include "planner/search.h"
#include "planner/speeds.h"
#include "train/trial.h"

namespace trainer {
namespace {

using Catch::Matchers::StartsWith;
using Catch::Matchers::WithinRel;

constexpr int64_t gibibyte = int64_t{1} << 30;

/// A GPU whose clock is a dry device's, so that timing it gives the same figures every time.
class SimulatedGpu : public DryDevice {
 public:
  SimulatedGpu(std::string name, const Speeds& speeds, int64_t taken)
      : DryDevice(DeviceKind::cuda, speeds), name_(std::move(name)), taken_(taken) {}

  std::string name() const override { return name_; }
  bool has_fp8() const override { return false; }
  int64_t peak_memory() const override { return taken_; }
  int64_t available_memory() const override { return 40 * gibibyte - taken_; }

 private:
  std::string name_;
  int64_t taken_;
};

}  // namespace

TEST_CASE("a driver's name finds its own board, and no other", "[planner]") {
  const std::map<std::string, std::string> expected{{"NVIDIA A100-SXM4-40GB", "a100-40gb"},
                                                    {"NVIDIA A100-SXM4-80GB", "a100-80gb"},
                                                    {"NVIDIA A100 80GB PCIe", "a100-pcie-80gb"},
                                                    {"NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"},
                                                    {"NVIDIA H100 80GB HBM3", "h100-80gb"},
                                                    {"NVIDIA H100 PCIe", "h100-pcie"},
                                                    {"NVIDIA H100 NVL", "h100-nvl"},
                                                    {"Tesla V100-SXM2-32GB", "v100-32gb"},
                                                    {"NVIDIA L4", "l4"},
                                                    {"NVIDIA L40S", "l40s"},
                                                    {"NVIDIA L40", ""},
                                                    {"NVIDIA RTX A1000", ""},
                                                    {"NVIDIA GH200 480GB", ""},
                                                    {"NVIDIA A100-SXM-64GB", ""},
                                                    {"NVIDIA A100-SXM4-40GB MIG 3g.20gb", ""},
                                                    {"NVIDIA GeForce RTX 4090 Laptop GPU", ""}};
  for (const auto& [driver, listed] : expected) CHECK(find_gpu(driver).value_or(Gpu{}).name == listed);
  for (const std::string& name : gpu_names()) CHECK(find_gpu(name).value_or(Gpu{}).name == name);
}

TEST_CASE("GEMMs are forecast to take what cuBLAS took on an H100", "[planner]") {
  struct Timing {
    int64_t rows, cols, inner;
    DType in, out;
    bool accumulates;
    double milliseconds;
  };
  using enum DType;
  const Speeds speeds = speeds_of(imagine_hardware({.device = "h100"}), bf16, {});
  for (const Timing& t :
       {Timing{8192, 28672, 4096, bf16, bf16, false, 2.68},  // bound by arithmetic
        Timing{8192, 28672, 4096, e4m3, bf16, false, 1.47},
        Timing{37888, 3584, 2048, bf16, fp32, true, 0.988},  // weight gradients
        Timing{151936, 896, 512, bf16, fp32, true, 0.615}, Timing{151936, 896, 2048, bf16, fp32, true, 1.108},
        Timing{8192, 14336, 16, bf16, bf16, true, 0.247},  // LoRA, bound by memory
        Timing{8192, 16, 14336, bf16, bf16, false, 0.091}}) {
    const auto matrix = [](DType type, int64_t rows, int64_t cols) {
      return Tensor::dense(dry_address(0), type, rows, cols);
    };
    const Gemm gemm{
        matrix(t.out, t.rows, t.cols), {matrix(t.in, t.rows, t.inner)}, {matrix(t.in, t.inner, t.cols)}, t.accumulates};
    CHECK_THAT(1e3 * speeds.seconds_of(effort_of(gemm)), WithinRel(t.milliseconds, 0.12));
  }
}

TEST_CASE("the host holds up a long run of small kernels, but not a short one after a large kernel", "[planner]") {
  const auto seconds = [](int small_kernels) {
    DryDevice device(DeviceKind::cuda, {.host_latency = 1});
    device.compute().dry_run({.memory_bytes = 5000});
    for (int i = 0; i < small_kernels; ++i) device.compute().dry_run({});
    return device.seconds();
  };
  CHECK(seconds(1000) == 5000);
  CHECK_THAT(seconds(3000), WithinRel(7000, 0.01));
}

TEST_CASE("timing a group finds its link's rate, and a slow link is not timed for long", "[planner]") {
  for (const double rate : {1e8, 1e10, 3e11}) {
    DryDevice device(DeviceKind::cuda, {.memory = INFINITY, .link = rate, .latency = 1e-5});
    CHECK_THAT(collective_rate(*open_dry_group(1, 8, Reach::host, nullptr), device, {}), WithinRel(rate, 0.02));
    CHECK(device.seconds() < 0.25);
  }
}

TEST_CASE("all ranks get the same rates of their real links", "[planner]") {
  const Ranks& ranks = test::world();
  const Links links = benchmark_links(*open_cpu(1), ranks);
  CHECK((links.within_host > 0) == (ranks.size() > 1));
  CHECK(links.between_hosts == 0);
  CHECK(ranks.broadcast(links_text(links)) == links_text(links));
}

TEST_CASE("a GPU that is not listed is planned with its timed rates and no NVLink", "[planner]") {
  SimulatedGpu device("NVIDIA Unheard-Of", {.gemms = 1e14, .memory = 6e11}, gibibyte / 2);
  const Hardware hardware = detect_hardware(device, {});
  const Speeds speeds = speeds_of(hardware, DType::bf16, {});
  CHECK_THAT(speeds.gemms, WithinRel(1e14, 0.02));
  CHECK_THAT(speeds.memory, WithinRel(6e11, 0.02));
  CHECK_THAT(speeds.offload_buffer, WithinRel(3e11, 0.02));  // A dry copy reads and writes the device's memory.
  CHECK(speeds.link < 32e9);
  CHECK(hardware.memory == 40 * gibibyte);
  CHECK_FALSE(hardware.has_fp8);
  CHECK_FALSE(hardware.gpu.has_fp8());
  CHECK_FALSE(peak_flops(hardware, DType::bf16));
}

TEST_CASE("memory that other processes hold is not planned with", "[planner]") {
  SimulatedGpu device("NVIDIA A100-SXM4-40GB", {.memory = 1e12}, 10 * gibibyte);
  const Hardware hardware = detect_hardware(device, {});
  CHECK(hardware.memory <= 31 * gibibyte);
  CHECK(peak_flops(hardware, DType::bf16) == 312e12);
}

TEST_CASE("host memory and disk are those of the stage that needs most of each", "[planner]") {
  // The head's stage has the logits, and the first has more blocks.
  Recipe recipe = test::small_recipe("gptj");
  recipe.sequence_length = recipe.architecture.context;
  const Hardware hardware = imagine_hardware({.device = "a100-40gb", .ranks = 2});
  int decisive = 0;
  for (const int64_t vocabulary : {64, 256, 1024, 8192}) {
    recipe.architecture.vocabulary = vocabulary;
    for (const int64_t size : {1, 64}) {
      recipe.batch_size = size;
      Layout layout{.mesh = {.pipeline = 2}, .placement = {.offload = Offload::optimizer}, .micro_batch_size = size};
      std::vector<Footprint> stages;
      for (const int rank : {0, 1})
        stages.push_back(dry_run(RankPlan(recipe, layout, rank), DeviceKind::cuda, open_dry_mesh(rank, layout.mesh)));
      const int64_t most = std::max(stages[0].offloaded, stages[1].offloaded);
      decisive += (stages[0].arena() > stages[1].arena()) != (stages[0].offloaded > stages[1].offloaded) ? 1 : 0;
      CHECK(forecast(recipe, layout, hardware).host_memory == most);
      layout.placement.offload_folder = "disk";
      CHECK(forecast(recipe, layout, hardware).disk == most);
    }
  }
  CHECK(decisive > 0);
}

TEST_CASE("a lack of host memory is not blamed on memory.limit", "[planner]") {
  Hardware hardware = imagine_hardware({.device = "a100-40gb"});
  hardware.host_memory = 1;
  RunConfig config{.data = {.sequence_length = 8}, .memory = {.offload = Offload::optimizer}};
  const Recipe recipe = resolve_recipe(config, test::small_recipe("gptj").architecture, hardware, true);
  try {
    require_fit(best_plan(config, recipe, hardware), recipe, hardware);
    FAIL("it fits");
  } catch (const SettingError& error) {
    CHECK_THAT(error.what(), StartsWith("memory.offload needs"));
    CHECK(lacks_memory(error));
  }
}

}  // namespace trainer
