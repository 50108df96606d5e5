#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "launch/plan.h"
#include "support/folders.h"

using namespace trainer;
using Catch::Matchers::ContainsSubstring;

namespace {

std::string line(Launch launch, const RunConfig& config = {}) {
  launch.mpirun = "mpirun";
  launch.rank_command = {"trainer", "train"};
  std::string text;
  for (const std::string& word : mpirun_command(launch, config)) text += word + " ";
  return text;
}

}  // namespace

TEST_CASE("one host gets a rank for each GPU, over shared memory") {
  CHECK(line({.gpus = 8, .sockets = 2}) ==
        "mpirun -np 8 --map-by ppr:8:node:OVERSUBSCRIBE --bind-to none --stdin none --mca pml ob1 --mca btl self,sm "
        "-x TRAINER_SHARE_CORES=1 trainer train ");
  CHECK_THAT(line({.ranks = 3, .gpus = 8}), ContainsSubstring("-np 3 "));
  CHECK_THAT(line({.shared_memory = "vader"}), ContainsSubstring(" btl self,vader "));
  CHECK_THAT(line({.as_root = true}), ContainsSubstring(" --allow-run-as-root "));
}

TEST_CASE("on the CPU there is a rank for each socket, or as many as the parallelism needs") {
  CHECK_THAT(line({.gpus = 8, .sockets = 2}, {.device = DeviceKind::cpu}), ContainsSubstring("-np 2 "));
  CHECK_THAT(line({.sockets = 2}, {.parallel = {.tensor = 2, .pipeline = 3}}), ContainsSubstring("-np 6 "));
  CHECK_THAT(line({.sockets = 1}, {.parallel = {.shard_group = 4}}), ContainsSubstring("-np 4 "));
  CHECK_THROWS_WITH(line({}, {.parallel = {.tensor = 4096, .pipeline = 4096}}), ContainsSubstring("above the limit"));
}

TEST_CASE("ranks are dealt evenly to the hosts, within their slots") {
  const std::vector<Host> plain{{"a"}, {"b"}};
  const std::vector<Host> limited{{"a", 1}, {"b", 4}};
  CHECK_THAT(line({.hosts = plain, .gpus = 4}),
             ContainsSubstring("-np 8 --host a:4,b:4 ") && !ContainsSubstring("btl"));
  CHECK_THAT(line({.ranks = 5, .hosts = plain}), ContainsSubstring("--host a:3,b:2 "));
  CHECK_THAT(line({.ranks = 1, .hosts = plain}), ContainsSubstring("--host a:1 "));
  CHECK_THAT(line({.hosts = limited}), ContainsSubstring("-np 5 --host a:1,b:4 "));
  CHECK_THAT(line({.ranks = 4, .hosts = limited}), ContainsSubstring("--host a:1,b:3 "));
  CHECK_THROWS_WITH(line({.ranks = 6, .hosts = limited}), ContainsSubstring("the hostfile has 5 slots"));
  CHECK_THAT(line({.slurm_nodes = 3, .gpus = 4}),
             ContainsSubstring("-np 12 --map-by ppr:4:node") && !ContainsSubstring("btl"));
}

TEST_CASE("the variables that matter are forwarded by name") {
  const std::vector<std::string> variables{"HF_TOKEN", "DISPLAY", "NCCL_DEBUG", "CUDA_VISIBLE_DEVICES", "https_proxy"};
  CHECK_THAT(line({.variables = variables}),
             ContainsSubstring(" -x HF_TOKEN -x NCCL_DEBUG -x CUDA_VISIBLE_DEVICES -x https_proxy "));
  CHECK_THAT(line({.slurm_nodes = 2, .variables = variables}), !ContainsSubstring("CUDA_VISIBLE_DEVICES"));
}

TEST_CASE("hostfiles are read as people save them") {
  const test::ScratchFolder folder;
  const auto read = [&](std::string_view text) { return read_hostfile(folder.write("hosts", text)); };
  CHECK(read("\xEF\xBB\xBF# ours\r\na\tSlots=4 # big\r\n\r\n b\r\nc\nc\nc") ==
        std::vector<Host>{{"a", 4}, {"b"}, {"c", 3}});
  CHECK_THROWS_WITH(read("a\nb slots=0\n"), ContainsSubstring("hosts:2: \"slots=0\""));
  CHECK_THROWS_WITH(read("a,b\n"), ContainsSubstring("not a host name"));
  CHECK_THROWS_WITH(read("-v\n"), ContainsSubstring("not a host name"));
  CHECK_THROWS_WITH(read("\n"), ContainsSubstring("names no host"));
}
