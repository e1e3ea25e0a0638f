/* A recording is a stretch of a plan's kernels, captured as a CUDA graph that one call launches.
 *
 * While the engine queues the stretch, the stream's kernels are diverted to `captures`. Capturing
 * `work` itself would shut out the other threads that queue its deferred frees. A graph repeats the
 * arguments that it captured and runs no host code, so the engine keeps all operands and workspaces
 * at the same addresses (compute/exec/executor/capture.c). It is launched on `work`. */
#include "compute/cuda/recording.h"

#include "compute/cuda/cleanup.h"
#include "compute/cuda/stream.h"

#include <stdlib.h>

struct td_recording {
    cudaGraphExec_t graph;
    bool has_checks; /* one of its kernels may report a bad operand */
    td_deferred_free deferred;
};

static cudaError_t destroy(void *object) {
    return cudaGraphExecDestroy(((td_recording *)object)->graph);
}

/* A thread-local capture forbids nothing to other sessions' threads. It must be ended on the thread
 * that began it, and even if queueing has failed. */
static td_status capture(td_job *job, td_status (*queue)(void *context), void *context,
                         cudaGraph_t *graph) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaStreamBeginCapture, stream->captures,
                cudaStreamCaptureModeThreadLocal);
    stream->current = stream->captures;
    td_status status = queue(context);
    stream->current = stream->work;
    TD_CUDA_TRY(&job->error, cudaStreamEndCapture, stream->captures, graph);
    return status;
}

td_status td_cuda_record(td_job *job, td_status (*queue)(void *context), void *context,
                         td_recording **recording) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_recording *made = malloc(sizeof *made);
    if (!made)
        return TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED, "the system has no memory");

    /* Nothing that is captured has been queued yet, so the stream's counts are put back. */
    bool had_checks = stream->has_checks;
    size_t queued = stream->queued;
    stream->has_checks = false;
    cudaGraph_t graph = NULL;
    td_status status = capture(job, queue, context, &graph);
    *made = (td_recording){
        .has_checks = stream->has_checks,
        .deferred = {.device = job->stream->device, .object = made, .release = destroy}};
    stream->has_checks = had_checks;
    stream->queued = queued;

    if (status == TD_OK)
        status = td_cuda_check(&job->error, "cudaGraphInstantiate",
                               cudaGraphInstantiate(&made->graph, graph, 0));
    if (status == TD_OK)
        *recording = made;
    else
        free(made);
    if (graph)
        TD_CUDA_TRY(&job->error, cudaGraphDestroy, graph);
    return status;
}

td_status td_cuda_replay(td_job *job, td_recording *recording) {
    td_cuda_stream_of(job)->has_checks |= recording->has_checks;
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaGraphLaunch, recording->graph, td_cuda_stream_of(job)->work);
    return TD_OK;
}

void td_cuda_free_recording(td_recording *recording) {
    td_defer_free(&recording->deferred);
}
