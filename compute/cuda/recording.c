/* Recordings are CUDA graphs. */
#include "compute/cuda/janitor.h"

#include <stdlib.h>

struct td_recording {
    cudaGraphExec_t graph;
    bool may_refuse;
    td_litter litter;
};

static cudaError_t destroy(void *block) {
    return cudaGraphExecDestroy(((td_recording *)block)->graph);
}

/* In this mode, a capture forbids nothing to other sessions' threads. */
static td_status capture(td_job *job, td_status (*queue)(void *context), void *context,
                         cudaGraph_t *graph) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaStreamBeginCapture, stream->captures,
                cudaStreamCaptureModeThreadLocal);
    stream->lane = stream->captures;
    td_status status = queue(context);
    stream->lane = stream->work;
    TD_CUDA_TRY(&job->error, cudaStreamEndCapture, stream->captures, graph);
    return status;
}

td_status td_cuda_record(td_job *job, td_status (*queue)(void *context), void *context,
                         td_recording **recording) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_recording *made = malloc(sizeof *made);
    if (!made)
        return TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED, "the system has no memory");
    bool might_refuse = stream->base.may_refuse;
    size_t queued = stream->queued;
    stream->base.may_refuse = false;
    cudaGraph_t graph = NULL;
    td_status status = capture(job, queue, context, &graph);
    *made = (td_recording){.may_refuse = stream->base.may_refuse,
                           .litter = {.stream = stream, .block = made, .dispose = destroy}};
    stream->base.may_refuse = might_refuse;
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
    job->stream->may_refuse |= recording->may_refuse;
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaGraphLaunch, recording->graph, td_cuda_stream_of(job)->work);
    return TD_OK;
}

void td_cuda_forget(td_recording *recording) {
    td_janitor_leave(&recording->litter);
}
