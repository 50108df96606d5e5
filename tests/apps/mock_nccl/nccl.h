// What lib/comm/cuda uses of NCCL's header, for a build that lacks it.
#pragma once

#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming)
using cudaStream_t = struct MockStream*;
using ncclComm_t = struct MockCommunicator*;
struct ncclUniqueId {
  char internal[128];
};
enum ncclResult_t { ncclSuccess, ncclUnhandledCudaError, ncclInvalidUsage = 5, ncclRemoteError, ncclInProgress };
enum ncclDataType_t { ncclUint8, ncclFloat16, ncclFloat32, ncclFloat64, ncclBfloat16 };
enum ncclRedOp_t { ncclSum };

extern "C" {
ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t status);
const char* ncclGetLastError(ncclComm_t among);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommGetAsyncError(ncclComm_t among, ncclResult_t* state);
ncclResult_t ncclCommDestroy(ncclComm_t among);
ncclResult_t ncclCommAbort(ncclComm_t among);
ncclResult_t ncclAllGather(const void* part, void* whole, size_t count, ncclDataType_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclReduceScatter(const void* whole, void* part, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                               cudaStream_t);
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                           cudaStream_t);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t);
ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t);
}
// NOLINTEND(readability-identifier-naming)
