/* Copies to and from a device, and waiting for it. Transfers go through a ring of pinned buffers,
 * so that the host fills or empties one while the device works on another. */
#include "compute/core/rounding.h"
#include "compute/cuda/stream.h"

#include <string.h>

/* Parking and waking cost tens of microseconds, which is as long as many graphs run. */
#define SPIN_NS 1000000

typedef struct {
    td_job *job;
    cudaEvent_t event;
} waiting;

static td_status block_on_event(void *context) {
    const waiting *wait = context;
    TD_CUDA_TRY(&wait->job->error, cudaSetDevice, wait->job->stream->device);
    TD_CUDA_TRY(&wait->job->error, cudaEventSynchronize, wait->event);
    return TD_OK;
}

/* An event also tells of a fault, which a host function in the stream would not. */
td_status td_cuda_await_event(td_job *job, cudaEvent_t event) {
    uint64_t end = td_now() + SPIN_NS;
    do {
        cudaError_t result = cudaEventQuery(event);
        if (result != cudaErrorNotReady)
            return td_cuda_check(&job->error, "cudaEventQuery", result);
        cudaGetLastError(); /* That was no failure, and must not pass for a later call's. */
    } while (td_pool_backlog(job->pool) == 0 && td_now() < end);
    waiting wait = {job, event};
    td_status status = td_job_block(job, block_on_event, &wait);
    /* Without a thread to spare, this one waits: memory is about to be reused. */
    return status == TD_RESOURCE_EXHAUSTED ? block_on_event(&wait) : status;
}

static void empty(td_staging *buffer, bool arrived) {
    for (size_t i = 0; arrived && i < buffer->landing_count; i++)
        memcpy(buffer->landings[i].to, buffer->landings[i].from, buffer->landings[i].bytes);
    buffer->used = buffer->landing_count = 0;
}

/* The buffer that has room for a transfer on `lane`. */
static td_status find_room(td_job *job, cudaStream_t lane, size_t bytes, td_staging **found) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_staging *buffer = &stream->staging[stream->filling];
    TD_TRY(td_cuda_enter(job));
    if (buffer->used > 0 && (buffer->lane != lane || bytes > TD_STAGING_BYTES - buffer->used ||
                             buffer->landing_count == TD_LANDINGS)) {
        TD_CUDA_TRY(&job->error, cudaEventRecord, buffer->drained, buffer->lane);
        size_t next = (stream->filling + 1) % TD_STAGING_BUFFERS;
        buffer = &stream->staging[next];
        if (buffer->used > 0) {
            TD_TRY(td_cuda_await_event(job, buffer->drained));
            empty(buffer, true);
            TD_TRY(td_cuda_enter(job));
        }
        stream->filling = next;
    }
    buffer->lane = lane;
    *found = buffer;
    return TD_OK;
}

static char *take_room(td_staging *buffer, size_t bytes) {
    char *room = buffer->memory + buffer->used;
    buffer->used += (size_t)td_round_up((int64_t)bytes, TD_ALIGNMENT);
    return room;
}

td_status td_cuda_upload_on(td_job *job, cudaStream_t lane, void *to, const void *from,
                            size_t bytes) {
    for (size_t done = 0; done < bytes; done += TD_STAGING_BYTES) {
        size_t part = TD_MIN(bytes - done, TD_STAGING_BYTES);
        td_staging *buffer = NULL;
        TD_TRY(done ? td_job_poll(job) : TD_OK);
        TD_TRY(find_room(job, lane, part, &buffer));
        void *pinned = memcpy(take_room(buffer, part), (const char *)from + done, part);
        TD_CUDA_TRY(&job->error, cudaMemcpyAsync, (char *)to + done, pinned, part,
                    cudaMemcpyHostToDevice, lane);
    }
    return TD_OK;
}

td_status td_cuda_upload(td_job *job, void *to, const void *from, size_t bytes) {
    return td_cuda_upload_on(job, td_cuda_stream_of(job)->work, to, from, bytes);
}

td_status td_cuda_download(td_job *job, void *to, const void *from, size_t bytes) {
    cudaStream_t lane = td_cuda_stream_of(job)->work;
    for (size_t done = 0; done < bytes; done += TD_STAGING_BYTES) {
        size_t part = TD_MIN(bytes - done, TD_STAGING_BYTES);
        td_staging *buffer = NULL;
        TD_TRY(done ? td_job_poll(job) : TD_OK);
        TD_TRY(find_room(job, lane, part, &buffer));
        void *pinned = take_room(buffer, part);
        TD_CUDA_TRY(&job->error, cudaMemcpyAsync, pinned, (const char *)from + done, part,
                    cudaMemcpyDeviceToHost, lane);
        buffer->landings[buffer->landing_count].to = (char *)to + done;
        buffer->landings[buffer->landing_count].from = pinned;
        buffer->landings[buffer->landing_count++].bytes = part;
    }
    return TD_OK;
}

td_status td_cuda_copy(td_job *job, void *to, const void *from, size_t bytes) {
    if (bytes == 0 || to == from)
        return TD_OK;
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToDevice,
                td_cuda_stream_of(job)->lane);
    return TD_OK;
}

static td_status await_work(td_job *job) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaEventRecord, stream->mark, stream->work);
    return td_cuda_await_event(job, stream->mark);
}

td_status td_cuda_wait(td_job *job) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    if (stream->queued == 0)
        return TD_OK;
    td_status status = await_work(job);
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        empty(&stream->staging[i], status == TD_OK);
    if (status == TD_OK)
        stream->queued = 0;
    return status;
}
