#include "compute/cuda/context.h"

#include "compute/cuda/blas.h"
#include "compute/cuda/stream.h"

typedef struct {
    _Atomic(cudaMemPool_t) memory_pool;
    bool is_ready;
} context;

td_entry_point *td_entry_points;
static context contexts[TD_MOST_DEVICES];

/* A kernel that is loaded on first use may have to wait for every other session's work. So all are
 * loaded at the start, by asking for their attributes. */
static td_status load_kernels(td_error *error) {
    for (const td_entry_point *entry = td_entry_points; entry; entry = entry->next) {
        struct cudaFuncAttributes attributes;
        TD_CUDA_TRY(error, cudaFuncGetAttributes, &attributes, entry->kernel);
    }
    return TD_OK;
}

/* By default, a pool gives its unused memory back at each wait, and may make one session's stream
 * wait for another's in order to reuse a block. */
static td_status create_memory_pool(int device, cudaMemPool_t *pool, td_error *error) {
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

/* After a failure, the next call keeps what this one has made. */
td_status td_cuda_start_context(td_job *job) {
    context *own = &contexts[job->stream->device];
    if (own->is_ready)
        return TD_OK;
    TD_TRY(load_kernels(&job->error));
    cudaMemPool_t pool = own->memory_pool;
    if (!pool)
        TD_TRY(create_memory_pool(job->stream->device, &pool, &job->error));
    own->memory_pool = pool;
    TD_TRY(td_blas_start(job, pool));
    own->is_ready = true;
    return TD_OK;
}

cudaMemPool_t td_cuda_memory_pool(int device) {
    return contexts[device].memory_pool;
}
