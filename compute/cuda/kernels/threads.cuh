/* The two ways in which a kernel's body is spread over threads, and the only code in which threads
 * work together. A body is a description from launch.h with a call operator. */
#pragma once

#include "compute/cuda/launch.h"

extern __shared__ double td_warp_results[];

namespace td {

constexpr int BLOCK = 256, WARP = 32;
constexpr int64_t MOST_BLOCKS = 1 << 20;

template <class Body> struct job {
    Body body;
    int64_t count;
};

template <class Body>
__global__ void __launch_bounds__(BLOCK) run_items(const __grid_constant__ job<Body> all) {
    int64_t step = (int64_t)gridDim.x * blockDim.x;
    for (int64_t item = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; item < all.count;
         item += step)
        all.body(item);
}

template <class Body>
__global__ void __launch_bounds__(BLOCK) run_teams(const __grid_constant__ job<Body> all) {
    for (int64_t item = blockIdx.x; item < all.count; item += gridDim.x)
        all.body(item);
}

struct listing : td_entry_point {
    explicit listing(const void *function) : td_entry_point{function, td_entry_points} {
        td_entry_points = this;
    }
};

template <class Body> listing listed_for_items((const void *)run_items<Body>);
template <class Body> listing listed_for_teams((const void *)run_teams<Body>);

template <class Body>
cudaError_t launch(void (*kernel)(job<Body>), job<Body> all, int64_t blocks, int threads,
                   size_t shared_bytes, cudaStream_t lane) {
    static_assert(sizeof all <= 4096, "a kernel's arguments are limited");
    if (all.count == 0)
        return cudaSuccess;
    void *arguments[] = {&all};
    return cudaLaunchKernel(kernel, dim3((unsigned)TD_MIN(blocks, MOST_BLOCKS)), dim3(threads),
                            arguments, shared_bytes, lane);
}

/* A thread for each item, so neighbouring items should touch neighbouring memory. */
template <class Body> cudaError_t for_each(const Body &body, int64_t count, cudaStream_t lane) {
    (void)listed_for_items<Body>.kernel;
    return launch<Body>(run_items<Body>, {body, count}, (count + BLOCK - 1) / BLOCK, BLOCK, 0,
                        lane);
}

/* A team for each item, sized for about `length` elements. Its threads all run the body, and share
 * out its loops with the two functions below. */
template <class Body>
cudaError_t for_each_in_teams(const Body &body, int64_t count, int64_t length, cudaStream_t lane) {
    (void)listed_for_teams<Body>.kernel;
    int threads = WARP;
    while (threads < BLOCK && threads * 4 < length)
        threads *= 2;
    return launch<Body>(run_teams<Body>, {body, count}, count, threads,
                        BLOCK / WARP * sizeof(double), lane);
}

template <class Action> __device__ void share_out(int64_t length, Action action) {
    for (int64_t i = threadIdx.x; i < length; i += blockDim.x)
        action(i);
}

/* Every thread of the team must call it, and all get the result. `start` must change nothing. */
template <class T, class Term, class Combine>
__device__ T fold_together(int64_t length, T start, Term term, Combine combine) {
    T result = start;
    share_out(length, [&](int64_t i) { result = combine(result, (T)term(i)); });
    for (int distance = warpSize / 2; distance > 0; distance /= 2)
        result = combine(result, __shfl_xor_sync(0xFFFFFFFFU, result, distance));
    unsigned warps = blockDim.x / warpSize;
    if (warps == 1)
        return result;
    T *results = (T *)td_warp_results;
    if (threadIdx.x % warpSize == 0)
        results[threadIdx.x / warpSize] = result;
    __syncthreads();
    result = results[0];
    for (unsigned warp = 1; warp < warps; warp++)
        result = combine(result, results[warp]);
    __syncthreads();
    return result;
}

template <class T, class Term> __device__ T sum_together(int64_t length, Term term) {
    return fold_together(length, (T)0, term, [](T a, T b) { return a + b; });
}

__device__ inline bool leads_team() {
    return threadIdx.x == 0;
}

/* The record is across the bus, where an atomic for each of many bad elements would take long. */
__device__ inline void refuse(td_alarm alarm, td_refusal_kind kind, int64_t value, int64_t limit) {
    if (*(volatile int *)&alarm.record->kind != TD_NOT_REFUSED ||
        atomicCAS(&alarm.record->kind, TD_NOT_REFUSED, kind) != TD_NOT_REFUSED)
        return;
    alarm.record->node = alarm.node;
    alarm.record->value = value;
    alarm.record->limit = limit;
}

} // namespace td
