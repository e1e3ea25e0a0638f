/* The module's entry, its devices and its pool of streams. A device is left alone until a session
 * first uses it, since a context takes hundreds of megabytes there. */
#include "compute/cuda/janitor.h"

#include <pthread.h>
#include <stdlib.h>

#define MOST_DEVICES 64

typedef struct {
    pthread_mutex_t starting;
    _Atomic(cudaMemPool_t) pool; /* set once the device is ready */
    td_cuda_stream *idle;
} device;

TD_DECLARE_TABLE(td_cuda_tables);
extern const td_device_module td_cuda_module;

td_entry_point *td_entry_points;
static device devices[MOST_DEVICES];
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

static td_status start(int *count, td_error *error) {
    cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaErrorNoDevice || (result == cudaSuccess && *count == 0))
        return TD_FAIL(error, TD_UNAVAILABLE, "the NVIDIA driver finds no GPU");
    if (result != cudaSuccess)
        return TD_FAIL(error, TD_UNAVAILABLE, "the NVIDIA driver cannot be used: %s",
                       cudaGetErrorString(result));
    *count = TD_MIN(*count, MOST_DEVICES);
    for (int i = 0; i < *count; i++)
        pthread_mutex_init(&devices[i].starting, NULL);
    return td_janitor_start(error);
}

void td_cuda_trim_pools(void) {
    for (int i = 0; i < MOST_DEVICES; i++) {
        td_error unheard;
        if (devices[i].pool &&
            td_cuda_check(&unheard, "cudaSetDevice", cudaSetDevice(i)) == TD_OK &&
            td_cuda_check(&unheard, "trimming", cudaMemPoolTrimTo(devices[i].pool, 0)) != TD_OK)
            return;
    }
}

/* A kernel that is loaded on first use may have to wait for every other session's work. */
static td_status start_device(int index, td_error *error) {
    for (const td_entry_point *entry = td_entry_points; entry; entry = entry->next) {
        struct cudaFuncAttributes attributes;
        TD_CUDA_TRY(error, cudaFuncGetAttributes, &attributes, entry->kernel);
    }
    cudaMemPool_t pool = NULL;
    TD_TRY(td_cuda_create_pool(index, &pool, error));
    devices[index].pool = pool;
    return TD_OK;
}

static td_status create_lane(cudaStream_t *lane, td_error *error) {
    if (!*lane)
        TD_CUDA_TRY(error, cudaStreamCreateWithFlags, lane, cudaStreamNonBlocking);
    return TD_OK;
}

static td_status create_event(cudaEvent_t *event, td_error *error) {
    if (!*event)
        TD_CUDA_TRY(error, cudaEventCreateWithFlags, event,
                    cudaEventBlockingSync | cudaEventDisableTiming);
    return TD_OK;
}

static td_status create_pinned(td_cuda_stream *stream, td_error *error) {
    if (stream->refusal)
        return TD_OK;
    void *pinned = NULL;
    size_t bytes = TD_STAGING_BUFFERS * TD_STAGING_BYTES;
    TD_CUDA_TRY(error, cudaHostAlloc, &pinned, bytes + sizeof(td_refusal), cudaHostAllocMapped);
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        stream->staging[i].memory = (char *)pinned + (i * TD_STAGING_BYTES);
    stream->refusal = (td_refusal *)((char *)pinned + bytes);
    *stream->refusal = (td_refusal){0};
    return TD_OK;
}

/* Makes what the job's stream lacks. One that is left unfinished goes back to the pool as it is. */
static td_status furnish(void *context) {
    td_job *job = context;
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_error *error = &job->error;
    device *own = &devices[stream->base.device];
    TD_TRY(td_cuda_enter(job));
    pthread_mutex_lock(&own->starting);
    td_status status = own->pool ? TD_OK : start_device(stream->base.device, error);
    pthread_mutex_unlock(&own->starting);
    TD_TRY(status);

    stream->pool = own->pool;
    TD_TRY(create_lane(&stream->work, error));
    TD_TRY(create_lane(&stream->uploads, error));
    TD_TRY(create_lane(&stream->captures, error));
    TD_TRY(create_event(&stream->mark, error));
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        TD_TRY(create_event(&stream->staging[i].drained, error));
    TD_TRY(create_pinned(stream, error));
    if (!stream->blas)
        TD_BLAS_TRY(error, cublasCreate, &stream->blas);
    TD_BLAS_TRY(error, cublasSetMathMode, stream->blas,
                CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    stream->lane = stream->work;
    return TD_OK;
}

static void close_stream(td_stream *base) {
    td_cuda_stream *stream = (td_cuda_stream *)base;
    pthread_mutex_lock(&idle_lock);
    stream->next_idle = devices[base->device].idle;
    devices[base->device].idle = stream;
    pthread_mutex_unlock(&idle_lock);
}

static td_status open_stream(td_job *job, int index) {
    TD_TRY(td_cuda_check_health(&job->error));
    pthread_mutex_lock(&idle_lock);
    td_cuda_stream *stream = devices[index].idle;
    if (stream)
        devices[index].idle = stream->next_idle;
    pthread_mutex_unlock(&idle_lock);
    if (!stream && !(stream = calloc(1, sizeof *stream)))
        return TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED, "the system has no memory for a stream");
    stream->base.module = &td_cuda_module;
    stream->base.device = index;
    job->stream = &stream->base;
    td_status status = stream->lane ? TD_OK : td_job_block(job, furnish, job);
    if (status != TD_OK)
        close_stream(&stream->base);
    job->stream = status == TD_OK ? &stream->base : NULL;
    return status;
}

const td_device_module td_cuda_module = {
    .version = TD_VERSION,
    .kernels = td_cuda_tables_begin,
    .kernels_end = td_cuda_tables_end,
    .start = start,
    .stop = td_janitor_stop,
    .open = open_stream,
    .close = close_stream,
    .check_health = td_cuda_check_health,
    .allocate = td_cuda_allocate,
    .free = td_cuda_free,
    .upload = td_cuda_upload,
    .download = td_cuda_download,
    .copy = td_cuda_copy,
    .wait = td_cuda_wait,
    .verdict = td_cuda_verdict,
    .record = td_cuda_record,
    .replay = td_cuda_replay,
    .forget = td_cuda_forget,
};
