/* The pool of streams. A closed one is kept for the next session, since tensors and recordings may
 * still point to it. Only its pinned memory is large, and the janitor takes that back. */
#include "compute/cuda/janitor.h"

#include <pthread.h>
#include <stdlib.h>

#define MOST_STREAMS 1024 /* of one device */
#define SPARE_STREAMS 2   /* closed ones that keep their pinned memory */

typedef struct {
    td_cuda_stream *all[MOST_STREAMS];
    size_t count;
    td_cuda_stream *closed; /* the latest first */
} stream_pool;

static stream_pool pools[TD_MOST_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

td_status td_cuda_create_lane(cudaStream_t *lane, td_error *error) {
    if (!*lane)
        TD_CUDA_TRY(error, cudaStreamCreateWithFlags, lane, cudaStreamNonBlocking);
    return TD_OK;
}

td_status td_cuda_create_event(cudaEvent_t *event, td_error *error) {
    if (!*event)
        TD_CUDA_TRY(error, cudaEventCreateWithFlags, event,
                    cudaEventBlockingSync | cudaEventDisableTiming);
    return TD_OK;
}

/* The refusal is apart from the staging buffers, since recordings hold its address. */
static td_status create_pinned(td_cuda_stream *stream, td_error *error) {
    void *pinned = NULL;
    if (!stream->refusal) {
        TD_CUDA_TRY(error, cudaHostAlloc, &pinned, sizeof(td_refusal), cudaHostAllocMapped);
        stream->refusal = pinned;
        *stream->refusal = (td_refusal){0};
    }
    TD_CUDA_TRY(error, cudaHostAlloc, &pinned, TD_PINNED_BYTES, cudaHostAllocDefault);
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        stream->staging[i].memory = (char *)pinned + (i * TD_STAGING_BYTES);
    return TD_OK;
}

static bool is_furnished(const td_cuda_stream *stream) {
    return stream->staging[0].memory != NULL;
}

/* Makes what the job's stream lacks. One that is left unfinished goes back to the pool as it is. */
static td_status furnish(void *context) {
    td_job *job = context;
    td_cuda_stream *stream = td_cuda_stream_of(job);
    td_error *error = &job->error;
    TD_TRY(td_cuda_enter(job));
    TD_TRY(td_cuda_create_lane(&stream->work, error));
    TD_TRY(td_cuda_create_lane(&stream->uploads, error));
    TD_TRY(td_cuda_create_lane(&stream->captures, error));
    TD_TRY(td_cuda_create_event(&stream->mark, error));
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        TD_TRY(td_cuda_create_event(&stream->staging[i].drained, error));
    stream->lane = stream->work;
    stream->has_lanes = true;
    TD_TRY(td_cuda_start_device(job, &stream->pool));
    return create_pinned(stream, error);
}

static td_status take(int device, td_cuda_stream **stream, td_error *error) {
    stream_pool *pool = &pools[device];
    if ((*stream = pool->closed)) {
        pool->closed = (*stream)->next_closed;
        return TD_OK;
    }
    if (pool->count == MOST_STREAMS)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED,
                       "cuda:%d is serving %d sessions and unordered runs, which is the most",
                       device, MOST_STREAMS);
    if (!(*stream = calloc(1, sizeof **stream)))
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory for a stream");
    (*stream)->base = (td_stream){&td_cuda_module, device};
    pool->all[pool->count++] = *stream;
    return TD_OK;
}

td_status td_cuda_open(td_job *job, int device) {
    TD_TRY(td_cuda_check_health(&job->error));
    td_cuda_stream *stream = NULL;
    pthread_mutex_lock(&lock);
    td_status status = take(device, &stream, &job->error);
    pthread_mutex_unlock(&lock);
    TD_TRY(status);
    job->stream = &stream->base;
    if (!is_furnished(stream) && (status = td_job_block(job, furnish, job)) != TD_OK) {
        td_cuda_close(job->stream);
        job->stream = NULL;
    }
    return status;
}

void td_cuda_close(td_stream *base) {
    td_cuda_stream *stream = (td_cuda_stream *)base;
    stream_pool *pool = &pools[base->device];
    pthread_mutex_lock(&lock);
    stream->next_closed = pool->closed;
    pool->closed = stream;
    pthread_mutex_unlock(&lock);
    td_janitor_rouse();
}

/* Whether all its work is done. Only a synchronising call tells the pool so, and until then the
 * pool keeps what the stream has freed. */
static td_status observe(const td_cuda_stream *stream, bool *is_idle, td_error *error) {
    cudaError_t result = cudaStreamQuery(stream->work);
    if (!(*is_idle = result != cudaErrorNotReady)) {
        cudaGetLastError();
        return TD_OK;
    }
    TD_TRY(td_cuda_check(error, "cudaStreamQuery", result));
    TD_CUDA_TRY(error, cudaStreamSynchronize, stream->work);
    return TD_OK;
}

td_status td_cuda_observe_streams(int device, td_error *error) {
    pthread_mutex_lock(&lock);
    size_t count = pools[device].count;
    pthread_mutex_unlock(&lock);
    bool is_idle = false;
    for (size_t i = 0; i < count; i++)
        if (pools[device].all[i]->has_lanes)
            TD_TRY(observe(pools[device].all[i], &is_idle, error));
    return TD_OK;
}

static td_status unfurnish(td_cuda_stream *stream, td_error *error) {
    bool is_idle = false;
    TD_CUDA_TRY(error, cudaSetDevice, stream->base.device);
    TD_TRY(observe(stream, &is_idle, error));
    if (!is_idle)
        return TD_OK;
    TD_CUDA_TRY(error, cudaFreeHost, stream->staging[0].memory);
    for (size_t i = 0; i < TD_STAGING_BUFFERS; i++)
        stream->staging[i] = (td_staging){.drained = stream->staging[i].drained};
    return TD_OK;
}

/* The link to the closed streams beyond the spare ones. */
static td_cuda_stream **past_spares(stream_pool *pool) {
    td_cuda_stream **link = &pool->closed;
    for (int i = 0; i < SPARE_STREAMS && *link; i++)
        link = &(*link)->next_closed;
    return link;
}

/* They leave the list meanwhile, since the event loop takes the lock and must not wait for CUDA. */
static void trim(stream_pool *pool) {
    pthread_mutex_lock(&lock);
    td_cuda_stream **link = past_spares(pool), *surplus = *link;
    *link = NULL;
    pthread_mutex_unlock(&lock);
    td_error unheard;
    for (td_cuda_stream *stream = surplus; stream; stream = stream->next_closed)
        if (is_furnished(stream) && !td_janitor_is_disturbed())
            unfurnish(stream, &unheard);
    pthread_mutex_lock(&lock);
    for (link = &pool->closed; *link;)
        link = &(*link)->next_closed;
    *link = surplus;
    pthread_mutex_unlock(&lock);
}

void td_cuda_trim_streams(void) {
    for (int device = 0; device < TD_MOST_DEVICES; device++)
        trim(&pools[device]);
}
