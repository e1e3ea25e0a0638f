/* The inside of the pool, for the files of this folder. job.h has the overview.
 *
 *     run_queue.c  the jobs that are ready to run, and waking workers for them
 *     job.c        running a job on its fiber; yielding, parking and stopping
 *     parallel.c   sharing a job's tiles with idle workers
 *     blocking.c   the threads for calls that block
 *     poller.c     the thread that wakes jobs at a time, or when a descriptor is readable
 *     pool.c       the workers' loop; starting and stopping all threads
 *
 * Each calls only those above it. */
#pragma once

#include "compute/runtime/job.h"

#include <pthread.h>
#include <stdalign.h>

/* The tiles that the job on one worker offers to the other workers, its helpers. */
typedef struct {
    /* Those not yet taken, as first | end << 32. The job takes from the front and its helpers from
     * the back, so that each tends to meet the data that it had in the step before. */
    alignas(TD_ALIGNMENT) _Atomic uint64_t untaken;
    _Atomic uint32_t helped; /* how many the helpers have finished */
    td_tile_function *function;
    void *context;
    int64_t base;    /* the number of the offer's tile 0 among all of the job's tiles */
    atomic_int core; /* that the worker is on, as of its last offer or help; -1 while it sleeps */
} td_offer;

typedef struct td_worker {
    td_offer offer;
    alignas(TD_ALIGNMENT) td_pool *pool;
    pthread_t thread;
    void *scratch;
    uint64_t moved_at;            /* when it last moved itself to another core */
    struct td_fiber *spare_fiber; /* from its last job, for its next */
} td_worker;

struct td_pool {
    pthread_mutex_t lock; /* guards the queue, going to sleep, and each job's `wait_state` */
    pthread_cond_t work_arrived;
    STAILQ_HEAD(, td_job) queue;
    atomic_size_t backlog;                  /* the queue's length */
    atomic_int running, sleeping, spinning; /* how many workers do each */
    _Atomic uint64_t spin_until;            /* no worker that spins gives up before this time */
    atomic_bool closing;
    atomic_size_t suspended_stacks; /* of unfinished jobs that have yielded or parked */
    void *scratch;                  /* for the caller's thread; the workers' follows it */
    struct td_blocking_pool *slow_calls, *brief_calls;
    struct td_poller *poller;
    int threads, started;
    atomic_bool runs_inline; /* a job runs on its caller's thread, and one worker sleeps for it */
    td_worker workers[];     /* one for each thread, and then td_inline_worker */
};

/* What stands in for a worker while a job runs on its caller's thread. */
static inline td_worker *td_inline_worker(td_pool *pool) {
    return &pool->workers[pool->threads];
}

static inline void td_spin_once(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* ---- run_queue.c ---- */

/* The caller holds the pool's lock. */
void td_pool_enqueue_locked(td_pool *pool, td_job *job);

/* The job that has waited longest, or NULL. */
td_job *td_pool_dequeue(td_pool *pool);

/* Wakes up to `count` sleeping workers. */
void td_pool_wake_workers(td_pool *pool, int64_t count);

/* ---- job.c ---- */

/* Runs the job until it finishes, parks, or yields after `slice_end`. True if it has finished.
 * Otherwise it is queued or parked, and the caller must not touch it again. */
bool td_job_run_slice(td_worker *worker, td_job *job, uint64_t slice_end);

/* Whether td_job_poll would now fail. */
bool td_job_is_stopped(td_job *job);

/* Whether it would fail or yield. */
bool td_job_should_pause(td_job *job);

/* ---- parallel.c ---- */

/* Runs tiles of other workers' jobs until none is left or a job waits; true if it ran any. */
bool td_pool_help(td_worker *worker);

bool td_pool_has_offers(const td_pool *pool);

/* ---- blocking.c and poller.c ---- */

/* Whatever the status of a start, its stop follows, when no job is left. */
TD_MUST_USE td_status td_blocking_start(td_pool *pool, td_error *error);
void td_blocking_stop(td_pool *pool);
TD_MUST_USE td_status td_poller_start(td_pool *pool, td_error *error);
void td_poller_stop(td_pool *pool);
