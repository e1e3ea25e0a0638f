#include "compute/cuda/stream.h"

#include "compute/cuda/cleanup.h"

/* Parking and waking cost tens of microseconds, which is as long as many graphs run. */
#define SPIN_NS 1000000

/* After that, each pause is this fraction of the wait so far, so it adds little to a long one. */
#define PAUSE_FRACTION 32
#define SHORTEST_PAUSE_NS 30000
#define LONGEST_PAUSE_NS 1000000

td_status td_cuda_enter(td_job *job) {
    td_cuda_stream_of(job)->queued++;
    td_cleanup_note_activity();
    TD_CUDA_TRY(&job->error, cudaSetDevice, job->stream->device);
    return TD_OK;
}

td_status td_cuda_ensure_stream(cudaStream_t *cuda_stream, td_error *error) {
    if (!*cuda_stream)
        TD_CUDA_TRY(error, cudaStreamCreateWithFlags, cuda_stream, cudaStreamNonBlocking);
    return TD_OK;
}

td_status td_cuda_ensure_event(cudaEvent_t *event, td_error *error) {
    if (!*event)
        TD_CUDA_TRY(error, cudaEventCreateWithFlags, event,
                    cudaEventBlockingSync | cudaEventDisableTiming);
    return TD_OK;
}

/* It polls, because cudaEventSynchronize would hold a thread for as long as the GPU takes, and a
 * host function that woke the job would never run after a fault. A query reports the fault. */
td_status td_cuda_await_event(td_job *job, cudaEvent_t event) {
    uint64_t start = td_now();
    for (;;) {
        cudaError_t result = cudaEventQuery(event);
        if (result != cudaErrorNotReady)
            return td_cuda_check(&job->error, "cudaEventQuery", result);
        cudaGetLastError(); /* That was no failure, and must not pass for a later call's. */
        uint64_t now = td_now(), waited = now - start;
        if (waited < SPIN_NS && td_pool_backlog(job->pool) == 0)
            continue;
        uint64_t pause = TD_MAX(waited / PAUSE_FRACTION, SHORTEST_PAUSE_NS);
        td_job_park_until(job, now + TD_MIN(pause, LONGEST_PAUSE_NS));
        /* On a thread that has no current device, a query would make a context on the first. */
        TD_CUDA_TRY(&job->error, cudaSetDevice, job->stream->device);
    }
}
