/* CUDA copies asynchronously only to and from pinned memory, so transfers go through the stream's
 * ring of staging buffers. The host fills or empties one while the device works on another.
 *
 * Transfers take room from the current buffer until it is full. An event is then recorded behind
 * them, and the ring moves on; a buffer is reused once its event has come. A download's bytes reach
 * their tensor only then, or when the whole stream is waited for. */
#include "compute/cuda/transfer.h"

#include "compute/core/rounding.h"

#include <string.h>

static void finish_downloads(const td_staging *buffer) {
    for (size_t i = 0; i < buffer->download_count; i++)
        memcpy(buffer->downloads[i].to, buffer->downloads[i].from, buffer->downloads[i].bytes);
}

static void reset(td_staging *buffer) {
    buffer->used = buffer->download_count = 0;
}

static bool can_take(const td_staging *buffer, cudaStream_t cuda_stream, size_t bytes) {
    return buffer->used == 0 ||
           (buffer->cuda_stream == cuda_stream && bytes <= TD_STAGING_BYTES - buffer->used &&
            buffer->download_count < TD_DOWNLOADS_PER_BUFFER);
}

/* The buffer that has room for a transfer on `cuda_stream`. */
static td_status find_room(td_job *job, cudaStream_t cuda_stream, size_t bytes,
                           td_staging **found) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_staging *buffer = &stream->staging[stream->filling];
    TD_TRY(td_cuda_enter(job));
    if (!can_take(buffer, cuda_stream, bytes)) {
        TD_CUDA_TRY(&job->error, cudaEventRecord, buffer->drained, buffer->cuda_stream);
        size_t next = (stream->filling + 1) % TD_STAGING_BUFFERS;
        buffer = &stream->staging[next];
        if (buffer->used > 0) {
            TD_TRY(td_cuda_await_event(job, buffer->drained));
            finish_downloads(buffer);
            reset(buffer);
            TD_TRY(td_cuda_enter(job));
        }
        stream->filling = next;
    }
    buffer->cuda_stream = cuda_stream;
    *found = buffer;
    return TD_OK;
}

static char *take_room(td_staging *buffer, size_t bytes) {
    char *room = buffer->memory + buffer->used;
    buffer->used += (size_t)td_round_up((int64_t)bytes, TD_ALIGNMENT);
    return room;
}

td_status td_cuda_upload_on(td_job *job, cudaStream_t cuda_stream, void *to, const void *from,
                            size_t bytes) {
    for (size_t done = 0; done < bytes; done += TD_STAGING_BYTES) {
        size_t part = TD_MIN(bytes - done, TD_STAGING_BYTES);
        td_staging *buffer = NULL;
        if (done > 0)
            TD_TRY(td_job_poll(job));
        TD_TRY(find_room(job, cuda_stream, part, &buffer));
        void *pinned = memcpy(take_room(buffer, part), (const char *)from + done, part);
        TD_CUDA_TRY(&job->error, cudaMemcpyAsync, (char *)to + done, pinned, part,
                    cudaMemcpyHostToDevice, cuda_stream);
    }
    return TD_OK;
}

td_status td_cuda_upload(td_job *job, void *to, const void *from, size_t bytes) {
    return td_cuda_upload_on(job, td_cuda_stream_of(job)->work, to, from, bytes);
}

td_status td_cuda_download(td_job *job, void *to, const void *from, size_t bytes) {
    cudaStream_t cuda_stream = td_cuda_stream_of(job)->work;
    for (size_t done = 0; done < bytes; done += TD_STAGING_BYTES) {
        size_t part = TD_MIN(bytes - done, TD_STAGING_BYTES);
        td_staging *buffer = NULL;
        if (done > 0)
            TD_TRY(td_job_poll(job));
        TD_TRY(find_room(job, cuda_stream, part, &buffer));
        void *pinned = take_room(buffer, part);
        TD_CUDA_TRY(&job->error, cudaMemcpyAsync, pinned, (const char *)from + done, part,
                    cudaMemcpyDeviceToHost, cuda_stream);
        buffer->downloads[buffer->download_count++] =
            (td_pending_download){(char *)to + done, pinned, part};
    }
    return TD_OK;
}

td_status td_cuda_copy(td_job *job, void *to, const void *from, size_t bytes) {
    if (bytes == 0 || to == from)
        return TD_OK;
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToDevice,
                td_cuda_stream_of(job)->current);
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
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++) {
        if (status == TD_OK)
            finish_downloads(&stream->staging[i]);
        reset(&stream->staging[i]);
    }
    if (status == TD_OK)
        stream->queued = 0;
    return status;
}
