/* A stand-in for the parts of the CUDA runtime, cuBLAS and NCCL that the module calls, with two
 * devices.
 *
 * Work runs only when something waits for it, on the waiting thread. Device memory is unreadable
 * except to that work. A call that breaks one of CUDA's rules, or one that we have set ourselves,
 * prints "CUDA stand-in: ..." and aborts.
 *
 *   STANDIN_DEVICES    how many devices there are
 *   STANDIN_SMS        how many multiprocessors each has
 *   STANDIN_MEMORY     bytes of memory on each
 *   STANDIN_FAULT_AT   the number of the kernel that has a fatal fault, from 1
 *   STANDIN_REFUSE_AT  the number of the launch or product that is refused, which is not fatal
 *   STANDIN_STALL_AT   the number of the collective that never gets going
 *   STANDIN_NCCL       NCCL's version
 *   STANDIN_NO_GRAPHS  makes every capture fail
 *   STANDIN_TRACE      prints each launch, replay and wait, and what is pinned or unpinned
 */
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace standin {
using work = std::function<void()>;
}

struct CUgraph_st {
    std::vector<standin::work> nodes;
};

struct CUstream_st {
    int device;
    std::deque<standin::work> queue;
    uint64_t queued = 0, finished = 0;
    CUgraph_st *capture = nullptr;
};

namespace standin {

/* Every call holds it throughout. */
std::unique_lock<std::recursive_mutex> lock();

[[noreturn]] void violation(const char *rule);
inline void require(bool holds, const char *rule) {
    if (!holds)
        violation(rule);
}
long setting(const char *name, long otherwise);
void trace(const char *what);

/* Records a failure as the thread's last error. After a fatal fault, every call gives that. */
cudaError_t outcome(cudaError_t result = cudaSuccess);
void suffer_fatal_fault();

int current_device();
/* The stream whose work this thread is running, or null in host code. */
const CUstream_st *running_stream();
void require_no_capture();

/* Queues the work, or adds it to the stream's capture. */
cudaError_t append(cudaStream_t stream, work what);
/* The same for a kernel. */
cudaError_t enqueue(cudaStream_t stream, work what);

/* Runs the stream's work up to a count of it, and says whether it got there. */
bool drain(cudaStream_t stream, uint64_t until);
/* For work that waits for another rank: it stays at the head of its stream, and is run again. */
void stall();

/* Whether the bytes lie within one allocation that has not been passed to cudaFreeAsync. */
bool is_device_memory(const void *address, size_t bytes);
/* Makes what the work has touched unreadable again. */
void seal_memory();

} // namespace standin
