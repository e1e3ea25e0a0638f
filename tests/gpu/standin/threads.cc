/* Runs kernels. Blocks and threads go last to first, so that nothing may count on their order.
 *
 * A launch with shared memory is one whose threads work together. Its last block has real warps and
 * barriers, on fibers. That is slow, so each of the others is a single thread in a warp of one. */
#include "tests/gpu/standin/language.h"
#include "tests/gpu/standin/machine.h"

extern "C" {
#include "compute/core/fiber.h"
}

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
int warpSize;
double td_warp_results[32];

namespace standin {
namespace {

constexpr unsigned MOST_THREADS = 1024, WARP = 32;

struct strand {
    td_fiber *fiber;
    bool finished;
    unsigned meetings;
    uint64_t offers[2];
} strands[MOST_THREADS];

enum { INDEPENDENT, ALONE, TOGETHER } mode;

void run_strand(td_fiber *fiber) {
    for (;;) {
        (*(const work *)td_fiber_argument(fiber))();
        strands[threadIdx.x].finished = true;
        td_fiber_suspend(fiber);
    }
}

/* Each round takes every thread to its next meeting. */
void run_together(const work &thread) {
    for (unsigned i = 0; i < blockDim.x; i++)
        strands[i] = {strands[i].fiber ? strands[i].fiber : td_fiber_create(run_strand)};
    while (!strands[0].finished)
        for (unsigned i = blockDim.x; i-- > 0;) {
            threadIdx.x = i;
            td_fiber_resume(strands[i].fiber, (void *)&thread);
            require(strands[i].finished == strands[blockDim.x - 1].finished,
                    "only some threads of a block reached a barrier");
        }
}

void meet() {
    require(mode != INDEPENDENT, "threads met in a launch without shared memory");
    if (mode == TOGETHER)
        td_fiber_suspend(strands[threadIdx.x].fiber);
}

void run(const work &thread, dim3 grid, dim3 block, bool cooperates) {
    static const long fault_at = setting("STANDIN_FAULT_AT", 0);
    static long kernels;
    if (++kernels == fault_at)
        return suffer_fatal_fault();
    gridDim = grid;
    for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {
        mode = !cooperates ? INDEPENDENT : blockIdx.x == grid.x - 1 ? TOGETHER : ALONE;
        blockDim = mode == ALONE ? dim3(1) : block;
        warpSize = mode == ALONE ? 1 : WARP;
        if (mode == TOGETHER)
            run_together(thread);
        else
            for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;)
                thread();
    }
}

} // namespace

uint64_t exchange_in_warp(uint64_t bits, int lane_mask) {
    strand &own = strands[threadIdx.x];
    unsigned turn = own.meetings++ % 2;
    own.offers[turn] = bits;
    meet();
    return strands[threadIdx.x ^ lane_mask].offers[turn];
}

cudaError_t launch(work thread, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    auto held = lock();
    require(grid.x > 0 && grid.x <= INT32_MAX && grid.y == 1 && grid.z == 1 && block.x > 0 &&
                block.x <= MOST_THREADS && block.y == 1 && block.z == 1,
            "a launch's grid or block is out of range");
    require(shared_bytes == 0 || block.x % WARP == 0, "threads work together in whole warps");
    trace(stream && stream->capture ? "capture" : "launch");
    return enqueue(stream, [=] { run(thread, grid, block, shared_bytes > 0); });
}

} // namespace standin

void __syncthreads() {
    standin::meet();
}
