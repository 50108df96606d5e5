#pragma once

/// Marks an inline function that both the host compiler and nvcc translate.
#ifdef __CUDACC__
#define TRAINER_HD __host__ __device__ __forceinline__
#else
#define TRAINER_HD inline __attribute__((always_inline))
#endif
