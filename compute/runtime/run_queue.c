/* The jobs that are ready to run, first in, first out. */
#include "compute/runtime/pool.h"

void td_pool_enqueue_locked(td_pool *pool, td_job *job) {
    STAILQ_INSERT_TAIL(&pool->queue, job, queue_link);
    size_t backlog = ++pool->backlog;
    /* Each spinning worker will take a job without being told. */
    if (backlog > (size_t)pool->spinning)
        pthread_cond_signal(&pool->work_arrived);
}

td_job *td_pool_dequeue(td_pool *pool) {
    if (atomic_load_explicit(&pool->backlog, memory_order_relaxed) == 0)
        return NULL;
    pthread_mutex_lock(&pool->lock);
    td_job *job = STAILQ_FIRST(&pool->queue);
    if (job) {
        STAILQ_REMOVE_HEAD(&pool->queue, queue_link);
        pool->backlog--;
    }
    pthread_mutex_unlock(&pool->lock);
    return job;
}

/* One worker stays asleep while a job runs inline, since the caller's thread is using its core. */
static int wakeable_workers(const td_pool *pool) {
    return pool->sleeping - (pool->runs_inline ? 1 : 0);
}

void td_pool_wake_workers(td_pool *pool, int64_t count) {
    if (wakeable_workers(pool) <= 0)
        return;
    /* A worker counts itself as sleeping just before it waits, and holds the lock in between. So
     * taking the lock makes sure that it is waiting, and will not miss the signal. The signals are
     * sent after unlocking, or each woken worker would block on the lock straight away. */
    pthread_mutex_lock(&pool->lock);
    count = TD_MIN(count, wakeable_workers(pool));
    pthread_mutex_unlock(&pool->lock);
    for (; count > 0; count--)
        pthread_cond_signal(&pool->work_arrived);
}

size_t td_pool_backlog(const td_pool *pool) {
    return pool->backlog;
}
