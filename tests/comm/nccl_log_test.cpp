#include "comm/nccl_log.h"

#include <catch2/catch_test_macros.hpp>

using namespace trainer;

namespace {

NcclLog::Facts facts_of(std::initializer_list<std::string> messages) {
  NcclLog::Facts facts;
  for (const std::string& message : messages) facts.read("node-a:71:95 [3] NCCL INFO " + message);
  return facts;
}

}  // namespace

TEST_CASE("each transport of NCCL's log is named once") {
  const auto facts =
      facts_of({"Channel 00/0 : 3[3] -> 4[4] via P2P/CUMEM/read", "Channel 01/0 : 3[3] -> 2[2] via P2P/direct pointer",
                "Channel 00 : 3[3] -> 0[0] via SHM/direct/direct",
                "Channel 02/0 : 3[3] -> 11[3] [send] via NET/AWS Libfabric/1(2)/GDRDMA/Shared",
                "Channel 02/0 : 11[3] -> 3[3] [receive] via NET/IB/1", "Channel 00/24 : 0 1 2 3",
                "NET/Socket : Using [0]eth0:10.0.0.1<0>", "NET/Plugin: Could not find: libnccl-net.so"});
  CHECK(facts.transports == std::set<std::string>{"P2P", "SHM", "NET/AWS Libfabric with GPUDirect RDMA", "NET/IB"});
  CHECK(!facts.uses_tcp);
  CHECK(facts.plugin_error.empty());
}

TEST_CASE("TCP is noticed, also behind libfabric, and so is a plugin that does not load") {
  CHECK(facts_of({"Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0"}).uses_tcp);
  CHECK(facts_of({"NET/OFI Selected Provider is tcp (found 1 nics)"}).uses_tcp);
  CHECK(!facts_of({"NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)"}).uses_tcp);
  const std::string failure = "NET/Plugin: libnccl-net.so: version `FABRIC_1.8' not found (required by libnccl-net.so)";
  CHECK(facts_of({failure}).plugin_error == failure);
}
