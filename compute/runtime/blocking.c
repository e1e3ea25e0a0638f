/* A few threads for calls that block, such as writing a file or resolving a name, so that no worker
 * has to. A job queues its call and parks, and the thread that has made the call wakes it.
 *
 * There are two sets of threads, so that a brief call never waits behind slow ones. Within a set,
 * calls start in order of arrival, but one tenant's calls never hold more than half of the threads.
 * Otherwise a tenant could keep all others from the disk with a few slow lookups. */
#include "compute/runtime/pool.h"
#include "protocol/base/account.h"

#include <stdlib.h>

#define SLOW_CALL_THREADS 8
#define BRIEF_CALL_THREADS 2

/* It lives on the stack of the parked job. */
typedef struct blocking_call {
    td_job *job;
    const struct td_heap *tenant; /* each tenant has a heap of its own */
    td_status (*function)(void *context);
    void *context;
    td_status status;
    bool has_started;
    atomic_bool has_returned;
    TAILQ_ENTRY(blocking_call) link;
} blocking_call;

typedef struct td_blocking_pool {
    pthread_mutex_t lock; /* guards both lists, `has_started` and `closing` */
    pthread_cond_t call_arrived;
    TAILQ_HEAD(, blocking_call) waiting, running;
    bool closing;
    int size, started;
    pthread_t threads[];
} td_blocking_pool;

static bool may_start(const td_blocking_pool *pool, const blocking_call *call) {
    int threads_held = 0;
    const blocking_call *other = NULL;
    TAILQ_FOREACH (other, &pool->running, link)
        threads_held += other->tenant == call->tenant;
    return threads_held < pool->size / 2;
}

static blocking_call *next_call(const td_blocking_pool *pool) {
    blocking_call *call = NULL;
    TAILQ_FOREACH (call, &pool->waiting, link)
        if (may_start(pool, call))
            return call;
    return NULL;
}

/* The caller holds the lock, which is released during the call. */
static void make_call(td_blocking_pool *pool, blocking_call *call) {
    TAILQ_REMOVE(&pool->waiting, call, link);
    TAILQ_INSERT_TAIL(&pool->running, call, link);
    call->has_started = true;
    pthread_mutex_unlock(&pool->lock);
    call->status = call->function(call->context);
    pthread_mutex_lock(&pool->lock);
    TAILQ_REMOVE(&pool->running, call, link);
    td_job_signal(call->job, &call->has_returned);
}

static void *run_thread(void *argument) {
    td_blocking_pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        blocking_call *call = next_call(pool);
        if (call)
            make_call(pool, call);
        else
            pthread_cond_wait(&pool->call_arrived, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

/* False if the call has started. */
static bool withdraw(td_blocking_pool *pool, blocking_call *call) {
    pthread_mutex_lock(&pool->lock);
    bool is_waiting = !call->has_started;
    if (is_waiting)
        TAILQ_REMOVE(&pool->waiting, call, link);
    pthread_mutex_unlock(&pool->lock);
    return is_waiting;
}

static td_status block_on(td_blocking_pool *pool, td_job *job, td_status (*function)(void *context),
                          void *context) {
    if (!job->fiber)
        return function(context);
    blocking_call call = {.job = job,
                          .tenant = td_account_heap(job->account),
                          .function = function,
                          .context = context};
    pthread_mutex_lock(&pool->lock);
    TAILQ_INSERT_TAIL(&pool->waiting, &call, link);
    pthread_cond_signal(&pool->call_arrived);
    pthread_mutex_unlock(&pool->lock);

    /* The job does not poll meanwhile, since a running call may be writing the job's error. */
    while (!call.has_returned && !td_job_is_stopped(job))
        td_job_park(job);
    if (withdraw(pool, &call))
        return td_job_poll(job);
    td_job_await(job, &call.has_returned);
    return call.status;
}

td_status td_job_block(td_job *job, td_status (*function)(void *context), void *context) {
    return block_on(job->pool->slow_calls, job, function, context);
}

td_status td_job_block_briefly(td_job *job, td_status (*function)(void *context), void *context) {
    return block_on(job->pool->brief_calls, job, function, context);
}

static td_status start_pool(int size, td_blocking_pool **made, td_error *error) {
    td_blocking_pool *pool = *made = calloc(1, sizeof *pool + ((size_t)size * sizeof(pthread_t)));
    if (!pool)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "no memory for the blocking threads");
    pool->size = size;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->call_arrived, NULL);
    TAILQ_INIT(&pool->waiting);
    TAILQ_INIT(&pool->running);
    for (; pool->started < size; pool->started++) {
        if (pthread_create(&pool->threads[pool->started], NULL, run_thread, pool) != 0)
            return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot start the blocking threads");
        pthread_setname_np(pool->threads[pool->started], "tensord-io");
    }
    return TD_OK;
}

static void stop_pool(td_blocking_pool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->call_arrived);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->call_arrived);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

td_status td_blocking_start(td_pool *pool, td_error *error) {
    TD_TRY(start_pool(SLOW_CALL_THREADS, &pool->slow_calls, error));
    return start_pool(BRIEF_CALL_THREADS, &pool->brief_calls, error);
}

void td_blocking_stop(td_pool *pool) {
    stop_pool(pool->slow_calls);
    stop_pool(pool->brief_calls);
}
