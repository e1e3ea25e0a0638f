/* All of a device's streams allocate from one stream-ordered memory pool, so neither allocating nor
 * freeing waits for the GPU. A block is freed on the `work` of the stream that allocated it, behind
 * all that was queued there. The pool keeps freed memory until the device is full or idle. */
#include "compute/cuda/memory.h"

#include "compute/cuda/cleanup.h"
#include "compute/cuda/context.h"
#include "compute/cuda/stream_pool.h"
#include "compute/cuda/transfer.h"
#include "compute/plan/cache/eviction.h"

#include <stdlib.h>

/* A smaller upload is over before a second CUDA stream would have been joined to the first. */
#define WORTH_OVERLAPPING ((size_t)256 << 10)

typedef struct {
    td_device_block base;
    td_deferred_free deferred;
} allocation;

static td_status take(td_job *job, cudaStream_t cuda_stream, size_t bytes, void **address) {
    td_run_deferred_frees();
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaMallocFromPoolAsync, address, bytes,
                td_cuda_memory_pool(job->stream->device), cuda_stream);
    return TD_OK;
}

/* When the device is full, cached plans and what they hold are dropped, unless that cannot help. */
static td_status take_or_make_room(td_job *job, cudaStream_t cuda_stream, size_t bytes,
                                   void **address) {
    td_status status = take(job, cuda_stream, bytes, address);
    if (status != TD_RESOURCE_EXHAUSTED)
        return status;
    size_t unused = 0, total = 0;
    TD_CUDA_TRY(&job->error, cudaMemGetInfo, &unused, &total);
    if (bytes <= total) {
        td_plan_cache_reclaim(NULL);
        td_run_deferred_frees();
        TD_TRY(td_cuda_enter(job));
        TD_TRY(td_cuda_wait(job));
        td_cuda_trim_memory_pools();
        status = take(job, cuda_stream, bytes, address);
    }
    if (status == TD_RESOURCE_EXHAUSTED)
        td_error_set(&job->error, "cuda:%d has no room for %zu more bytes; it has %zu in all",
                     job->stream->device, bytes, total);
    return status;
}

/* `work` waits for the upload even if that failed part of the way, since the block is freed there.
 */
static td_status fill(td_job *job, cudaStream_t cuda_stream, void *to, const void *from,
                      size_t bytes) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_status status = td_cuda_upload_on(job, cuda_stream, to, from, bytes);
    if (cuda_stream != stream->work) {
        TD_TRY(td_cuda_enter(job));
        TD_CUDA_TRY(&job->error, cudaEventRecord, stream->mark, cuda_stream);
        TD_CUDA_TRY(&job->error, cudaStreamWaitEvent, stream->work, stream->mark,
                    cudaEventWaitDefault);
    }
    return status;
}

static cudaError_t give_back(void *object) {
    const td_device_block *block = object;
    return cudaFreeAsync(block->address, ((const td_cuda_stream *)block->stream)->work);
}

td_status td_cuda_allocate(td_job *job, size_t bytes, const void *contents,
                           td_device_block **block) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    bool overlaps = contents && bytes >= WORTH_OVERLAPPING;
    cudaStream_t cuda_stream = overlaps ? stream->uploads : stream->work;
    allocation *made = malloc(sizeof *made);
    if (!made)
        return TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED, "the system has no memory");
    *made = (allocation){
        .base.stream = job->stream,
        .deferred = {.device = job->stream->device, .object = made, .release = give_back}};
    td_status status = take_or_make_room(job, cuda_stream, bytes, &made->base.address);
    if (status != TD_OK) {
        free(made);
        return status;
    }
    if (contents)
        status = fill(job, cuda_stream, made->base.address, contents, bytes);
    if (status == TD_OK)
        *block = &made->base;
    else
        td_cuda_free(&made->base);
    return status;
}

void td_cuda_free(td_device_block *block) {
    td_defer_free(&((allocation *)block)->deferred);
}
