/* What lets a host compiler build CUDA kernels. Include it first. */
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <functional>

#undef __launch_bounds__
#undef __grid_constant__
#undef __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __noinline__

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace standin {
cudaError_t launch(std::function<void()> thread, dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream);
uint64_t exchange_in_warp(unsigned members, uint64_t bits, int lane_mask);
} // namespace standin

void __syncthreads();

template <class T> T __shfl_xor_sync(unsigned members, T value, int lane_mask) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = standin::exchange_in_warp(members, bits, lane_mask);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> void __stwb(T *address, T value) {
    *address = value;
}

inline int atomicCAS(int *address, int expected, int wanted) {
    int old = *address;
    *address = old == expected ? wanted : old;
    return old;
}

/* More specific than the toolkit's, so that the argument can be copied, as a launch does. */
template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    return standin::launch([kernel, argument = *(Argument *)arguments[0]] { kernel(argument); },
                           grid, block, shared_bytes, stream);
}
