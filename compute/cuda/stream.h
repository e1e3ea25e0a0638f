/* A stream is what one session, or one unordered run, has on a GPU. The pool of stream_pool.h owns
 * it, and one job at a time uses it.
 *
 * It has three CUDA streams, which variables here call `cuda_stream`. `work` sets the order: the
 * kernels, copies, allocations and frees go there, so a tensor may be freed while the kernels that
 * read it are still queued. `uploads` allocates and fills large new tensors meanwhile, and `work`
 * then waits for it. `captures` runs nothing, and only serves to record a CUDA graph. */
#pragma once

#include "compute/core/device.h"
#include "compute/cuda/errors.h"
#include "compute/cuda/launch.h"

#include <sys/queue.h>

#define TD_MOST_DEVICES 64
#define TD_STAGING_BUFFERS 4
#define TD_STAGING_BYTES ((size_t)1 << 20)
#define TD_PINNED_BYTES (TD_STAGING_BUFFERS * TD_STAGING_BYTES)
#define TD_DOWNLOADS_PER_BUFFER 16

/* The last leg of a download, from a staging buffer to the tensor, which the host has yet to copy.
 */
typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} td_pending_download;

/* Pinned memory that transfers pass through; see transfer.c. */
typedef struct {
    char *memory;
    size_t used;
    cudaStream_t cuda_stream; /* that all its transfers are on */
    cudaEvent_t drained;      /* recorded after the last of them */
    td_pending_download downloads[TD_DOWNLOADS_PER_BUFFER];
    size_t download_count;
} td_staging;

typedef struct td_cuda_stream {
    td_stream base;
    cudaStream_t work, uploads, captures;
    cudaStream_t current;         /* where kernels go: `captures` while recording, else `work` */
    atomic_bool has_cuda_streams; /* other threads may query `work` once this is set */
    cudaEvent_t mark;             /* recorded anew for each wait */
    size_t queued;                /* calls since it was last idle */

    bool has_checks;                 /* a queued kernel may write `operand_error` */
    td_operand_error *operand_error; /* in pinned memory, which kernels write directly */

    td_staging staging[TD_STAGING_BUFFERS];
    size_t filling; /* the index of the buffer that takes the next transfer */

    TAILQ_ENTRY(td_cuda_stream) closed_link;
} td_cuda_stream;

static inline td_cuda_stream *td_cuda_stream_of(const td_job *job) {
    return (td_cuda_stream *)job->stream;
}

/* Makes the stream's device the thread's current one. Call it before queueing anything, and again
 * after whatever may have moved the job to another thread. */
TD_MUST_USE td_status td_cuda_enter(td_job *job);

/* Each creates one on the current device, unless it is already there. Any thread. */
TD_MUST_USE td_status td_cuda_ensure_stream(cudaStream_t *cuda_stream, td_error *error);
TD_MUST_USE td_status td_cuda_ensure_event(cudaEvent_t *event, td_error *error);

/* Returns once the event has come or the GPU has failed, even if the job is stopped meanwhile. It
 * may park the job. */
TD_MUST_USE td_status td_cuda_await_event(td_job *job, cudaEvent_t event);
