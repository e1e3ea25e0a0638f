/* Runs kernels. Blocks and threads go last to first, so that nothing may count on their order.
 *
 * A launch with shared memory is one whose threads work together. Its first and last blocks have
 * real warps and barriers, on fibers, and each warp runs ahead of the next as far as it may. That
 * is slow, so the other blocks are one thread high, which makes each thread a whole team. */
#include "tests/gpu/standin/language.h"
#include "tests/gpu/standin/machine.h"

#include <algorithm>

extern "C" {
#include "compute/runtime/fiber.h"
}

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
double td_shared_memory[(48 << 10) / sizeof(double)];

namespace standin {
namespace {

constexpr unsigned MOST_THREADS = 1024, MOST_DEPTH = 64, WARP = warpSize;
constexpr size_t GUARD_BYTES = 64;
constexpr unsigned char POISON = 0xFF; /* as a float, a NaN */

enum place { AT_SHUFFLE, AT_BARRIER, AT_END };

struct gpu_thread {
    td_fiber *fiber;
    place waits;
    unsigned shuffles;
    uint64_t offers[2];
} threads[MOST_THREADS];

/* How the current block runs: it has no teams, each thread is a whole team, or teams are real. */
enum { INDEPENDENT, ALONE, TOGETHER } mode;
unsigned running;

unsigned threads_in(dim3 block) {
    return block.x * block.y * block.z;
}

void become(unsigned thread) {
    running = thread;
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                 thread / (blockDim.x * blockDim.y)};
}

void wait_at(place where) {
    require(mode != INDEPENDENT, "threads met in a launch without shared memory");
    threads[running].waits = where;
    if (mode == TOGETHER)
        td_fiber_suspend(threads[running].fiber);
}

void run_thread(td_fiber *fiber) {
    for (;;) {
        (*(const work *)td_fiber_argument(fiber))();
        wait_at(AT_END);
    }
}

/* Takes a warp through its shuffles, to a barrier or the end. */
place run_warp(const work &thread, unsigned first) {
    const gpu_thread &last = threads[first + WARP - 1];
    do
        for (unsigned i = first + WARP; i-- > first;) {
            become(i);
            td_fiber_resume(threads[i].fiber, (void *)&thread);
            require(threads[i].waits == last.waits,
                    "only some threads of a warp reached a meeting");
        }
    while (last.waits == AT_SHUFFLE);
    return last.waits;
}

void run_together(const work &thread) {
    unsigned count = threads_in(blockDim);
    for (unsigned i = 0; i < count; i++)
        threads[i] = {threads[i].fiber ? threads[i].fiber : td_fiber_create(run_thread)};
    for (place reached = AT_BARRIER; reached != AT_END;) {
        reached = run_warp(thread, count - WARP);
        for (unsigned warp = (count / WARP) - 1; warp-- > 0;)
            require(run_warp(thread, warp * WARP) == reached,
                    "only some threads of a block reached a barrier");
    }
}

void run_block(const work &thread) {
    if (mode == TOGETHER)
        return run_together(thread);
    for (threadIdx = {0, 0, blockDim.z}; threadIdx.z-- > 0;)
        for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;)
            thread();
}

void run(const work &thread, dim3 grid, dim3 block, size_t shared_bytes) {
    static const long fault_at = setting("STANDIN_FAULT_AT", 0);
    static long kernels;
    if (++kernels == fault_at)
        return suffer_fatal_fault();
    unsigned char *shared = (unsigned char *)td_shared_memory, *guard = shared + shared_bytes;
    gridDim = grid;
    for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {
        bool is_outermost = blockIdx.x == 0 || blockIdx.x == grid.x - 1;
        if (shared_bytes == 0)
            mode = INDEPENDENT;
        else
            mode = is_outermost ? TOGETHER : ALONE;
        blockDim = mode == ALONE ? dim3(block.x, 1, block.z) : block;
        memset(shared, POISON, shared_bytes + GUARD_BYTES);
        run_block(thread);
        require(std::count(guard, guard + GUARD_BYTES, POISON) == GUARD_BYTES,
                "a write past the end of shared memory");
    }
}

} // namespace

uint64_t exchange_in_warp(unsigned members, uint64_t bits, int lane_mask) {
    require(members == ~0U && lane_mask > 0 && lane_mask < warpSize && mode != ALONE,
            "a shuffle is among all the threads of one warp, and within a team");
    gpu_thread &own = threads[running];
    unsigned turn = own.shuffles++ % 2;
    own.offers[turn] = bits;
    wait_at(AT_SHUFFLE);
    return threads[running ^ lane_mask].offers[turn];
}

cudaError_t launch(work thread, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    auto held = lock();
    require(grid.x > 0 && grid.x <= INT32_MAX && grid.y == 1 && grid.z == 1 &&
                threads_in(block) > 0 && threads_in(block) <= MOST_THREADS && block.z <= MOST_DEPTH,
            "a launch's grid or block is out of range");
    require(shared_bytes + GUARD_BYTES <= sizeof td_shared_memory, "too much shared memory");
    require(shared_bytes == 0 ? block.y == 1 : threads_in(block) % WARP == 0,
            "threads work together in whole warps, with shared memory");
    trace(stream && stream->capture ? "capture" : "launch");
    return enqueue(stream, [=] { run(thread, grid, block, shared_bytes); });
}

} // namespace standin

void __syncthreads() {
    standin::wait_at(standin::AT_BARRIER);
}
