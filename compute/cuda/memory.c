/* Device memory, from one stream-ordered pool for each device. */
#include "compute/cuda/janitor.h"
#include "compute/plan/plan.h"

#include <stdlib.h>

/* A smaller upload is over before a second lane would have been joined to the first. */
#define WORTH_OVERLAPPING ((size_t)256 << 10)

typedef struct {
    td_device_block base;
    td_litter litter;
} allocation;

td_status td_cuda_create_pool(int device, cudaMemPool_t *pool, td_error *error) {
    struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                          .location = {cudaMemLocationTypeDevice, device}};
    uint64_t kept_bytes = UINT64_MAX;
    int may_wait_for_other_streams = 0;
    TD_CUDA_TRY(error, cudaMemPoolCreate, pool, &properties);
    TD_CUDA_TRY(error, cudaMemPoolSetAttribute, *pool, cudaMemPoolAttrReleaseThreshold,
                &kept_bytes);
    TD_CUDA_TRY(error, cudaMemPoolSetAttribute, *pool, cudaMemPoolReuseAllowInternalDependencies,
                &may_wait_for_other_streams);
    return TD_OK;
}

static td_status take(td_job *job, cudaStream_t lane, size_t bytes, void **address) {
    td_janitor_sweep();
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaMallocFromPoolAsync, address, bytes, td_cuda_stream_of(job)->pool,
                lane);
    return TD_OK;
}

/* When the device is full, cached plans and what they hold give way, unless that cannot help. */
static td_status take_or_make_room(td_job *job, cudaStream_t lane, size_t bytes, void **address) {
    td_status status = take(job, lane, bytes, address);
    if (status != TD_RESOURCE_EXHAUSTED)
        return status;
    size_t unused = 0, total = 0;
    TD_CUDA_TRY(&job->error, cudaMemGetInfo, &unused, &total);
    if (bytes <= total) {
        td_plan_cache_reclaim(NULL);
        td_janitor_sweep();
        TD_TRY(td_cuda_enter(job));
        TD_TRY(td_cuda_wait(job));
        td_cuda_trim_pools();
        status = take(job, lane, bytes, address);
    }
    if (status == TD_RESOURCE_EXHAUSTED)
        td_error_set(&job->error, "cuda:%d has no room for %zu more bytes; it has %zu in all",
                     job->stream->device, bytes, total);
    return status;
}

static td_status fill(td_job *job, cudaStream_t lane, void *to, const void *from, size_t bytes) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_status status = td_cuda_upload_on(job, lane, to, from, bytes);
    if (lane != stream->work) {
        TD_TRY(td_cuda_enter(job));
        TD_CUDA_TRY(&job->error, cudaEventRecord, stream->mark, lane);
        TD_CUDA_TRY(&job->error, cudaStreamWaitEvent, stream->work, stream->mark,
                    cudaEventWaitDefault);
    }
    return status;
}

static cudaError_t give_back(void *block) {
    const allocation *gone = block;
    return cudaFreeAsync(gone->base.address, gone->litter.stream->work);
}

td_status td_cuda_allocate(td_job *job, size_t bytes, const void *contents,
                           td_device_block **block) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    cudaStream_t lane = contents && bytes >= WORTH_OVERLAPPING ? stream->uploads : stream->work;
    allocation *made = malloc(sizeof *made);
    if (!made)
        return TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED, "the system has no memory");
    *made = (allocation){{&stream->base}, {.stream = stream, .block = made, .dispose = give_back}};
    td_status status = take_or_make_room(job, lane, bytes, &made->base.address);
    if (status != TD_OK) {
        free(made);
        return status;
    }
    if (contents && (status = fill(job, lane, made->base.address, contents, bytes)) != TD_OK)
        td_cuda_free(&made->base);
    else
        *block = &made->base;
    return status;
}

void td_cuda_free(td_device_block *block) {
    td_janitor_leave(&((allocation *)block)->litter);
}
