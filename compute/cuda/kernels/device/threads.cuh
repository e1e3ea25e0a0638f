/* The ways in which a kernel's body is spread over threads, and the only code in which threads work
 * together. A body is a description from launch.h with a call operator. */
#pragma once

#include "compute/cuda/launch.h"

extern __shared__ double td_shared_memory[];

#ifdef __CUDACC__
#define TD_UNROLLED _Pragma("unroll")
#define TD_ROLLED _Pragma("unroll 1")
#else
#define TD_UNROLLED
#define TD_ROLLED
#endif

namespace td {

constexpr unsigned BLOCK = 256, WARP = 32;
constexpr unsigned MOST_DEPTH = 64; /* of a block, along z */
constexpr int64_t MOST_BLOCKS = 1 << 20;

__host__ __device__ constexpr int64_t divide_up(int64_t size, int64_t divisor) {
    return (size + divisor - 1) / divisor;
}

/* The threads that work together on one item, such as a row.
 *
 * A team's members lie along a block's y. Teams side by side on its x ("abreast") interleave within
 * a warp, so that neighbouring items are read together. A block has several such sets, along z,
 * only if each fits in a warp.
 *
 * `join` and `relay` have barriers, so all the threads of a launch must call them equally often. A
 * team past the last item therefore runs the body for that item again, but with `is_needed` false:
 * it is given no steps and has no leader. */
struct team {
    bool is_needed;

    /* True for the one member that writes the team's result. */
    __device__ bool leads() const {
        return is_needed && threadIdx.y == 0;
    }

    /* Calls `action(i)` for this member's share of [0, steps). */
    template <class Action> __device__ void share_out(int64_t steps, Action action) const {
        TD_ROLLED
        for (int64_t i = is_needed ? threadIdx.y : steps; i < steps; i += blockDim.y)
            action(i);
    }

    /* Combines a value from each member, in an order that depends only on the team's shape. All get
     * the result. */
    template <class T, class Combine> __device__ T join(T own, Combine combine) const {
        unsigned abreast = blockDim.x, span = abreast * blockDim.y;
        TD_ROLLED
        for (unsigned distance = abreast; distance < TD_MIN(span, WARP); distance *= 2)
            own = combine(own, __shfl_xor_sync(0xFFFFFFFFU, own, (int)distance));
        if (span <= WARP)
            return own;
        T *by_warp = (T *)td_shared_memory + threadIdx.x;
        unsigned thread = (threadIdx.y * abreast) + threadIdx.x;
        if (thread % WARP < abreast)
            by_warp[thread / WARP * abreast] = own;
        __syncthreads();
        own = by_warp[0];
        TD_ROLLED
        for (unsigned warp = 1; warp < span / WARP; warp++)
            own = combine(own, by_warp[warp * abreast]);
        __syncthreads();
        return own;
    }

    template <class T> __device__ T sum(T own) const {
        return join(own, [](T a, T b) { return a + b; });
    }

    /* Shares out `fill(tile, step)`, and when that is done `drain(tile, step)`. Only for the teams
     * of for_each_tile. */
    template <class T, class Fill, class Drain>
    __device__ void relay(int steps, Fill fill, Drain drain) const {
        share_out(steps, [&](int64_t step) { fill((T *)td_shared_memory, (int)step); });
        __syncthreads();
        share_out(steps, [&](int64_t step) { drain((const T *)td_shared_memory, (int)step); });
        __syncthreads();
    }
};

template <class Body> struct launch_arguments {
    Body body;
    int64_t count;
};

/* How many blocks should fit on a multiprocessor. With 0 nvcc chooses, and may spill registers to
 * fit more, so a body that needs many registers specialises this. */
template <class Body> constexpr int BLOCKS_TO_FIT = 0;

template <class Body>
__global__ void __launch_bounds__(BLOCK, BLOCKS_TO_FIT<Body>)
    run_items(const __grid_constant__ launch_arguments<Body> all) {
    int64_t step = (int64_t)gridDim.x * blockDim.x;
    TD_ROLLED
    for (int64_t item = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; item < all.count;
         item += step)
        all.body(item);
}

template <class Body>
__global__ void __launch_bounds__(BLOCK)
    run_teams(const __grid_constant__ launch_arguments<Body> all) {
    int64_t teams = blockDim.x * blockDim.z;
    TD_ROLLED
    for (int64_t first = blockIdx.x * teams; first < all.count; first += gridDim.x * teams) {
        int64_t item = first + (threadIdx.z * blockDim.x) + threadIdx.x;
        all.body(TD_MIN(item, all.count - 1), team{item < all.count});
    }
}

/* Naming one of the two variables below instantiates it, and its constructor adds that body's
 * kernel to td_entry_points when the module is loaded. */
struct listing : td_entry_point {
    explicit listing(const void *function) : td_entry_point{function, td_entry_points} {
        td_entry_points = this;
    }
};

template <class Body> listing listed_for_items((const void *)run_items<Body>);
template <class Body> listing listed_for_teams((const void *)run_teams<Body>);

template <class Body>
cudaError_t launch(void (*kernel)(launch_arguments<Body>), launch_arguments<Body> all, dim3 block,
                   size_t shared_bytes, cudaStream_t stream) {
    static_assert(sizeof all <= 4096, "a kernel's arguments are limited");
    if (all.count == 0)
        return cudaSuccess;
    int64_t blocks = TD_MIN(divide_up(all.count, block.x * block.z), MOST_BLOCKS);
    void *arguments[] = {&all};
    return cudaLaunchKernel(kernel, dim3((unsigned)blocks), block, arguments, shared_bytes, stream);
}

/* A thread for each item, so neighbouring items should touch neighbouring memory. */
template <class Body> cudaError_t for_each(const Body &body, int64_t count, cudaStream_t stream) {
    (void)listed_for_items<Body>.kernel;
    return launch<Body>(run_items<Body>, {body, count}, dim3(BLOCK), 0, stream);
}

/* A team for each item, sized for about `steps`. With `columns` of 1, neighbouring steps should
 * touch neighbouring memory; otherwise that many neighbouring items should, at each step. */
template <class Body>
cudaError_t for_each_in_teams(const Body &body, int64_t count, int64_t steps, int64_t columns,
                              cudaStream_t stream) {
    (void)listed_for_teams<Body>.kernel;
    constexpr unsigned MOST_ABREAST = 8; /* of 16 bytes each, which make a line of the cache */
    dim3 block;
    auto threads = [&] { return block.x * block.y * block.z; };
    while (block.x < TD_MIN(columns, MOST_ABREAST))
        block.x *= 2;
    while (threads() < BLOCK && block.y * (threads() < WARP ? 1 : 2) < steps)
        block.y *= 2;
    if (threads() <= WARP)
        while (threads() < WARP ||
               (threads() < BLOCK / 2 && block.z < MOST_DEPTH && block.x * block.z < count))
            block.z *= 2;
    return launch<Body>(run_teams<Body>, {body, count}, block,
                        BLOCK / WARP * block.x * sizeof(double), stream);
}

/* A whole block as the team for each item, with a tile of shared memory. */
template <class Body>
cudaError_t for_each_tile(const Body &body, int64_t count, size_t tile_bytes, cudaStream_t stream) {
    (void)listed_for_teams<Body>.kernel;
    return launch<Body>(run_teams<Body>, {body, count}, dim3(1, BLOCK), tile_bytes, stream);
}

/* Keeps only the first error. The record is in host memory, where an atomic for each of many bad
 * elements would be slow, so it is read first. */
__device__ inline void report(td_error_sink errors, td_operand_error_kind kind, int64_t value,
                              int64_t limit) {
    if (*(volatile int *)&errors.record->kind != TD_OPERANDS_VALID ||
        atomicCAS(&errors.record->kind, TD_OPERANDS_VALID, kind) != TD_OPERANDS_VALID)
        return;
    errors.record->node = errors.node;
    errors.record->value = value;
    errors.record->limit = limit;
}

} // namespace td
