/* What the pool's two halves share: job.c runs jobs, and parallel.c shares out their tiles. */
#pragma once

#include "compute/runtime/job.h"

#include <pthread.h>
#include <stdalign.h>

/* The tiles that the job on one worker offers to the others. */
typedef struct {
    /* Those not yet taken, as first | end << 32. The job takes from the front and its helpers from
     * the back, so that each tends to meet the data that it had in the step before. */
    alignas(TD_ALIGNMENT) _Atomic uint64_t untaken;
    _Atomic uint32_t helped; /* how many the helpers have finished */
    td_tile_function *function;
    void *context;
    int64_t base;
    atomic_int core; /* that the worker is on, as of its last offer or help; -1 while it sleeps */
} td_offer;

typedef struct td_worker {
    td_offer offer;
    alignas(TD_ALIGNMENT) td_pool *pool;
    pthread_t thread;
    void *scratch;
    uint64_t moved_at;
    struct td_fiber *spare; /* from its last job, for its next */
} td_worker;

struct td_pool {
    pthread_mutex_t lock; /* guards the queue, sleeping, and each job's `parking` */
    pthread_cond_t work_arrived;
    td_job *first, *last;
    atomic_size_t backlog;
    atomic_int running, sleeping, looking; /* workers: in a job, asleep, and spinning for work */
    atomic_bool closing;
    atomic_size_t stacks_kept; /* by unfinished jobs that have given way or parked */
    void *scratch;             /* for jobs that were not submitted; the workers' follows it */
    int threads, started;
    atomic_bool has_guest; /* a thread from outside runs a job, and one worker rests for it */
    td_worker workers[];   /* one for each thread, and then the guest's */
};

/* Runs tiles of other workers' jobs until none is left or a job waits; true if it ran any. */
bool td_pool_help(td_worker *worker);

bool td_pool_has_offers(const td_pool *pool);

/* Wakes up to `count` sleeping workers. */
void td_pool_rouse(td_pool *pool, int64_t count);

/* Whether td_job_poll would now fail or give way to another job. */
bool td_job_should_pause(td_job *job);

static inline void td_spin_once(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
