/* A stream is never destroyed, since tensors and recordings may outlive its session and still point
 * to it. A closed one is kept for the next session. Only its staging buffers are large, so those
 * are freed once the GPUs are idle, and made again when it is next opened. */
#include "compute/cuda/stream_pool.h"

#include "compute/cuda/cleanup.h"
#include "compute/cuda/context.h"
#include "compute/cuda/stream.h"

#include <pthread.h>
#include <stdlib.h>

#define MOST_STREAMS 1024 /* of one device */
#define SPARE_STREAMS 2   /* closed ones that keep their staging buffers */
#define RETRY_NS 500000   /* while another stream of the device is being initialised */

typedef TAILQ_HEAD(stream_list, td_cuda_stream) stream_list;

typedef struct {
    td_cuda_stream *all[MOST_STREAMS]; /* only ever appended to */
    size_t count;
    stream_list closed; /* the latest first */
    atomic_bool is_initialising;
} stream_pool;

static stream_pool pools[TD_MOST_DEVICES];
/* The event loop takes it, so nobody calls CUDA while holding it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* ---- Opening and closing ---- */

/* The error record is apart from the staging buffers, since recordings hold its address. */
static td_status create_pinned(td_cuda_stream *stream, td_error *error) {
    void *pinned = NULL;
    if (!stream->operand_error) {
        TD_CUDA_TRY(error, cudaHostAlloc, &pinned, sizeof(td_operand_error), cudaHostAllocMapped);
        stream->operand_error = pinned;
        *stream->operand_error = (td_operand_error){0};
    }
    TD_CUDA_TRY(error, cudaHostAlloc, &pinned, TD_PINNED_BYTES, cudaHostAllocDefault);
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        stream->staging[i].memory = (char *)pinned + (i * TD_STAGING_BYTES);
    return TD_OK;
}

/* The staging buffers are made last, so a stream that has them is complete. */
static bool has_staging(const td_cuda_stream *stream) {
    return stream->staging[0].memory != NULL;
}

/* Makes what the job's stream lacks. After a failure it goes back to the pool as it is. */
static td_status create_resources(void *context) {
    td_job *job = context;
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_error *error = &job->error;
    TD_TRY(td_cuda_enter(job));
    TD_TRY(td_cuda_ensure_stream(&stream->work, error));
    TD_TRY(td_cuda_ensure_stream(&stream->uploads, error));
    TD_TRY(td_cuda_ensure_stream(&stream->captures, error));
    TD_TRY(td_cuda_ensure_event(&stream->mark, error));
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        TD_TRY(td_cuda_ensure_event(&stream->staging[i].drained, error));
    stream->current = stream->work;
    stream->has_cuda_streams = true;
    TD_TRY(td_cuda_start_context(job));
    return create_pinned(stream, error);
}

/* A device's first stream takes seconds, and CUDA would block the others meanwhile. They take turns
 * here instead, parked, so that a device holds at most one of the threads for blocking calls. */
static td_status initialise(td_job *job, stream_pool *pool) {
    while (atomic_exchange(&pool->is_initialising, true)) {
        TD_TRY(td_job_poll(job));
        td_job_park_until(job, td_now() + RETRY_NS);
    }
    td_status status = td_job_block(job, create_resources, job);
    pool->is_initialising = false;
    return status;
}

/* With the lock held. */
static td_status take(const td_device_module *module, int device, td_cuda_stream **stream,
                      td_error *error) {
    stream_pool *pool = &pools[device];
    if (pool->count == 0)
        TAILQ_INIT(&pool->closed);
    *stream = TAILQ_FIRST(&pool->closed);
    if (*stream) {
        TAILQ_REMOVE(&pool->closed, *stream, closed_link);
        return TD_OK;
    }
    if (pool->count == MOST_STREAMS)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED,
                       "cuda:%d is serving %d sessions and unordered runs, which is the most",
                       device, MOST_STREAMS);
    *stream = calloc(1, sizeof **stream);
    if (!*stream)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory for a stream");
    (*stream)->base = (td_stream){.module = module, .device = device};
    pool->all[pool->count++] = *stream;
    return TD_OK;
}

td_status td_cuda_open(const td_device_module *module, td_job *job, int device) {
    TD_TRY(td_cuda_check_health(&job->error));
    td_cuda_stream *stream = NULL;
    pthread_mutex_lock(&lock);
    td_status status = take(module, device, &stream, &job->error);
    pthread_mutex_unlock(&lock);
    TD_TRY(status);
    job->stream = &stream->base;
    if (!has_staging(stream))
        status = initialise(job, &pools[device]);
    if (status != TD_OK) {
        td_cuda_close(job->stream);
        job->stream = NULL;
    }
    return status;
}

void td_cuda_close(td_stream *base) {
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_HEAD(&pools[base->device].closed, (td_cuda_stream *)base, closed_link);
    pthread_mutex_unlock(&lock);
    td_cleanup_schedule();
}

/* ---- Trimming ---- */

/* The memory pool keeps what a stream has freed until a synchronising call has seen that free
 * complete. This makes such a call, but only if the stream is idle, so it never waits. */
static td_status synchronise_if_idle(const td_cuda_stream *stream, bool *is_idle, td_error *error) {
    cudaError_t result = cudaStreamQuery(stream->work);
    *is_idle = result != cudaErrorNotReady;
    if (!*is_idle) {
        cudaGetLastError(); /* That was no failure, and must not pass for a later call's. */
        return TD_OK;
    }
    TD_TRY(td_cuda_check(error, "cudaStreamQuery", result));
    TD_CUDA_TRY(error, cudaStreamSynchronize, stream->work);
    return TD_OK;
}

static td_status trim_memory_pool(int device, td_error *error) {
    const stream_pool *pool = &pools[device];
    TD_CUDA_TRY(error, cudaSetDevice, device);
    pthread_mutex_lock(&lock);
    size_t count = pool->count;
    pthread_mutex_unlock(&lock);
    bool is_idle = false;
    for (size_t i = 0; i < count; i++)
        if (pool->all[i]->has_cuda_streams)
            TD_TRY(synchronise_if_idle(pool->all[i], &is_idle, error));
    TD_CUDA_TRY(error, cudaMemPoolTrimTo, td_cuda_memory_pool(device), 0);
    return TD_OK;
}

void td_cuda_trim_memory_pools(void) {
    td_error ignored;
    for (int device = 0; device < TD_MOST_DEVICES; device++)
        if (td_cuda_memory_pool(device))
            trim_memory_pool(device, &ignored);
}

static td_status free_staging(td_cuda_stream *stream, td_error *error) {
    bool is_idle = false;
    TD_CUDA_TRY(error, cudaSetDevice, stream->base.device);
    TD_TRY(synchronise_if_idle(stream, &is_idle, error));
    if (!is_idle)
        return TD_OK;
    TD_CUDA_TRY(error, cudaFreeHost, stream->staging[0].memory);
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        stream->staging[i] = (td_staging){.drained = stream->staging[i].drained};
    return TD_OK;
}

/* Moves the closed streams, all but the spare ones, to an empty list. */
static void take_surplus(stream_pool *pool, stream_list *surplus) {
    pthread_mutex_lock(&lock);
    TAILQ_CONCAT(surplus, &pool->closed, closed_link);
    for (int i = 0; i < SPARE_STREAMS && !TAILQ_EMPTY(surplus); i++) {
        td_cuda_stream *spare = TAILQ_FIRST(surplus);
        TAILQ_REMOVE(surplus, spare, closed_link);
        TAILQ_INSERT_TAIL(&pool->closed, spare, closed_link);
    }
    pthread_mutex_unlock(&lock);
}

/* The streams are off the pool's list meanwhile, so that no job opens one. */
static void trim_closed(stream_pool *pool) {
    stream_list surplus = TAILQ_HEAD_INITIALIZER(surplus);
    take_surplus(pool, &surplus);
    td_error ignored;
    td_cuda_stream *stream = NULL;
    TAILQ_FOREACH (stream, &surplus, closed_link)
        if (has_staging(stream) && !td_cleanup_saw_activity())
            free_staging(stream, &ignored);
    pthread_mutex_lock(&lock);
    TAILQ_CONCAT(&pool->closed, &surplus, closed_link);
    pthread_mutex_unlock(&lock);
}

void td_cuda_trim_closed_streams(void) {
    for (int device = 0; device < TD_MOST_DEVICES; device++)
        trim_closed(&pools[device]);
}
