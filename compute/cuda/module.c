/* The module's entry and its devices. A device is left alone until a session first uses it, since a
 * context takes hundreds of megabytes there. */
#include "compute/collective/devices.h"
#include "compute/cuda/janitor.h"

#include <pthread.h>

typedef struct {
    pthread_mutex_t starting;
    _Atomic(cudaMemPool_t) pool;
    bool is_ready;
} device;

TD_DECLARE_TABLE(td_cuda_tables);
/* At NULL in a build without nccl/. */
extern const td_device_network td_nccl_network __attribute__((weak));

td_entry_point *td_entry_points;
static device devices[TD_MOST_DEVICES];

static td_status start(int *count, td_error *error) {
    cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaErrorNoDevice || (result == cudaSuccess && *count == 0))
        return TD_FAIL(error, TD_UNAVAILABLE, "the NVIDIA driver finds no GPU");
    if (result != cudaSuccess)
        return TD_FAIL(error, TD_UNAVAILABLE, "the NVIDIA driver cannot be used: %s",
                       cudaGetErrorString(result));
    *count = TD_MIN(*count, TD_MOST_DEVICES);
    for (int i = 0; i < *count; i++)
        pthread_mutex_init(&devices[i].starting, NULL);
    if (td_cuda_module.network)
        td_cuda_module.network->start();
    return td_janitor_start(error);
}

static void stop(void) {
    if (td_cuda_module.network)
        td_cuda_module.network->stop();
    td_janitor_stop();
}

static td_status trim_pool(int index, td_error *error) {
    TD_CUDA_TRY(error, cudaSetDevice, index);
    TD_TRY(td_cuda_observe_streams(index, error));
    TD_CUDA_TRY(error, cudaMemPoolTrimTo, devices[index].pool, 0);
    return TD_OK;
}

void td_cuda_trim_pools(void) {
    td_error unheard;
    for (int i = 0; i < TD_MOST_DEVICES; i++)
        if (devices[i].pool)
            trim_pool(i, &unheard);
}

/* A kernel that is loaded on first use may have to wait for every other session's work. So they are
 * loaded now, while the device has no other. */
static td_status start_device(td_job *job, device *own) {
    td_error *error = &job->error;
    for (const td_entry_point *entry = td_entry_points; entry; entry = entry->next) {
        struct cudaFuncAttributes attributes;
        TD_CUDA_TRY(error, cudaFuncGetAttributes, &attributes, entry->kernel);
    }
    cudaMemPool_t pool = own->pool;
    if (!pool)
        TD_TRY(td_cuda_create_pool(job->stream->device, &pool, error));
    own->pool = pool;
    TD_TRY(td_blas_start(job, pool));
    own->is_ready = true;
    return TD_OK;
}

td_status td_cuda_start_device(td_job *job, cudaMemPool_t *pool) {
    device *own = &devices[job->stream->device];
    pthread_mutex_lock(&own->starting);
    td_status status = own->is_ready ? TD_OK : start_device(job, own);
    pthread_mutex_unlock(&own->starting);
    *pool = own->pool;
    return status;
}

static td_status queue(const td_kernel *kernel, td_call *call) {
    if (call->op->flags & TD_OP_EFFECT)
        return td_kernel_run(kernel, call); /* A collective parks, so it may not hold a handle. */
    td_cuda_stream *stream = td_cuda_stream_of(call->job);
    stream->blas = td_blas_borrow(stream->base.device);
    td_status status = td_kernel_run(kernel, call);
    td_blas_return(stream->base.device, stream->blas);
    stream->blas = NULL;
    return status;
}

const td_device_module td_cuda_module = {
    .version = TD_VERSION,
    .kernels = td_cuda_tables_begin,
    .kernels_end = td_cuda_tables_end,
    .network = &td_nccl_network,
    .stream_bytes = TD_PINNED_BYTES,
    .start = start,
    .stop = stop,
    .open = td_cuda_open,
    .close = td_cuda_close,
    .check_health = td_cuda_check_health,
    .allocate = td_cuda_allocate,
    .free = td_cuda_free,
    .queue = queue,
    .upload = td_cuda_upload,
    .download = td_cuda_download,
    .copy = td_cuda_copy,
    .wait = td_cuda_wait,
    .verdict = td_cuda_verdict,
    .record = td_cuda_record,
    .replay = td_cuda_replay,
    .forget = td_cuda_forget,
};
