#include "compute/runtime/fiber.h"
#include "compute/runtime/pool.h"
#include "protocol/base/account.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define SLICE_NS 2000000 /* how long a job keeps its worker while others wait */

/* How long a worker looks for work before it sleeps, since waking it costs tens of microseconds:
 * through a client's turnaround, and through the serial stretches of a job that is running. */
#define IDLE_SPIN_NS 250000
#define BUSY_SPIN_NS 300000

/* So many jobs can be set aside without the cost of measuring their stacks. */
#define UNCOUNTED_STACKS 16

enum { RUNNING, WOKEN, PARKED };
enum { YIELDED, WANTS_TO_PARK, FINISHED };

uint64_t td_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return ((uint64_t)now.tv_sec * 1000000000) + (uint64_t)now.tv_nsec;
}

static void enqueue_locked(td_pool *pool, td_job *job) {
    job->next = NULL;
    *(pool->first ? &pool->last->next : &pool->first) = job;
    pool->last = job;
    if (++pool->backlog > (size_t)pool->looking)
        pthread_cond_signal(&pool->work_arrived);
}

static td_job *dequeue(td_pool *pool) {
    if (atomic_load_explicit(&pool->backlog, memory_order_relaxed) == 0)
        return NULL;
    pthread_mutex_lock(&pool->lock);
    td_job *job = pool->first;
    if (job) {
        pool->first = job->next;
        pool->backlog--;
    }
    pthread_mutex_unlock(&pool->lock);
    return job;
}

void td_pool_rouse(td_pool *pool, int64_t count) {
    if (pool->sleeping <= pool->has_guest)
        return;
    /* Once the lock is had, all that count as sleeping wait; signalled under it, they would block.
     */
    pthread_mutex_lock(&pool->lock);
    count = TD_MIN(count, pool->sleeping - pool->has_guest);
    pthread_mutex_unlock(&pool->lock);
    for (; count > 0; count--)
        pthread_cond_signal(&pool->work_arrived);
}

/* A job that is set aside keeps its stack, and any number can be. So once they are many, each keeps
 * only the part in use, and that counts in its heap's footprint. A job without room is stopped. */
static void count_stack(td_job *job) {
    if (!job->stack_heap) {
        job->stack_heap = td_account_heap(job->account);
        job->pool->stacks_kept++;
    }
    if (job->pool->stacks_kept <= UNCOUNTED_STACKS)
        return;
    size_t bytes = td_fiber_shrink(job->fiber);
    if (bytes <= job->stack_bytes)
        return;
    td_error ignored;
    if (td_account_take_pages(job->account, bytes - job->stack_bytes, &ignored) == TD_OK)
        job->stack_bytes = bytes;
    else if (job->stop == TD_OK)
        td_job_stop(job, TD_RESOURCE_EXHAUSTED);
}

static void uncount_stack(td_job *job) {
    if (!job->stack_heap)
        return;
    td_heap_give_pages_back(job->stack_heap, job->stack_bytes);
    job->pool->stacks_kept--;
    job->stack_heap = NULL;
    job->stack_bytes = 0;
}

static void leave(td_job *job, int reason) {
    job->left_because = reason;
    td_fiber_suspend(job->fiber);
}

static void run_jobs(td_fiber *fiber) {
    for (;;) {
        td_job *job = td_fiber_argument(fiber);
        job->status = td_job_poll(job);
        if (job->status == TD_OK)
            job->status = job->work(job);
        leave(job, FINISHED);
    }
}

static void take_stack_back(td_worker *worker, td_job *job) {
    uncount_stack(job);
    if (worker->spare)
        td_fiber_destroy(job->fiber);
    else
        worker->spare = job->fiber;
    job->fiber = NULL;
    job->worker = NULL;
}

/* A job counts as parked only once it is off its stack, so that no other worker resumes it early.
 */
static void set_aside(td_pool *pool, td_job *job) {
    pthread_mutex_lock(&pool->lock);
    if (job->left_because == WANTS_TO_PARK)
        job->parking = job->parking == WOKEN ? RUNNING : PARKED;
    if (job->parking != PARKED)
        enqueue_locked(pool, job);
    pthread_mutex_unlock(&pool->lock);
}

/* True if the job has finished; otherwise the caller sets it aside. */
static bool run_slice(td_worker *worker, td_job *job, uint64_t end) {
    if (!job->fiber) {
        job->fiber = worker->spare ? worker->spare : td_fiber_create(run_jobs);
        worker->spare = NULL;
    }
    if (!job->fiber) {
        job->status = TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED,
                              "the system has no memory for a job's stack");
        return true;
    }
    job->worker = worker;
    job->slice_end = end;
    worker->pool->running++;
    td_fiber_resume(job->fiber, job);
    worker->pool->running--;
    if (job->left_because == FINISHED)
        take_stack_back(worker, job);
    return job->left_because == FINISHED;
}

static td_worker *guest_of(td_pool *pool) {
    return &pool->workers[pool->threads];
}

/* Whether a guest has taken the core of one of the workers, and none has made way yet. */
static bool is_crowded(const td_pool *pool) {
    return pool->has_guest && pool->sleeping == 0 && pool->backlog == 0;
}

static bool has_work(const td_pool *pool) {
    return pool->backlog > 0 || td_pool_has_offers(pool) || pool->closing;
}

/* With no job running, one worker looks, and the rest leave their cores to the event loop and the
 * clients. None yields instead: on a busy machine it would lose its core for milliseconds, during
 * which it would still count as looking. */
static bool spin_for_work(td_pool *pool) {
    uint64_t start = td_now();
    bool found = false;
    pool->looking++;
    for (unsigned spins = 1; !(found = has_work(pool)); spins++) {
        td_spin_once();
        if (spins % 32 != 0)
            continue;
        if (td_now() - start > (pool->running ? BUSY_SPIN_NS : IDLE_SPIN_NS))
            break;
        int looking = pool->looking;
        if (!pool->running && looking > 1 &&
            atomic_compare_exchange_strong(&pool->looking, &looking, looking - 1))
            return false;
    }
    pool->looking--;
    return found;
}

static void sleep_until_work(td_worker *worker) {
    td_pool *pool = worker->pool;
    worker->offer.core = -1;
    pthread_mutex_lock(&pool->lock);
    bool makes_way = is_crowded(pool);
    pool->sleeping++;
    if (makes_way || !has_work(pool))
        pthread_cond_wait(&pool->work_arrived, &pool->lock);
    pool->sleeping--;
    pthread_mutex_unlock(&pool->lock);
}

static void *work(void *argument) {
    td_worker *worker = argument;
    td_pool *pool = worker->pool;
    while (!pool->closing) {
        td_job *job = dequeue(pool);
        if (job && run_slice(worker, job, td_now() + SLICE_NS))
            job->done(job, job->status);
        else if (job)
            set_aside(pool, job);
        else if (is_crowded(pool) || (!td_pool_help(worker) && !spin_for_work(pool)))
            sleep_until_work(worker);
    }
    td_fiber_destroy(worker->spare);
    return NULL;
}

static size_t scratch_bytes(int threads) {
    return (size_t)(threads + 1) * TD_SCRATCH_BYTES;
}

td_status td_pool_create(int threads, td_pool **pool, td_error *error) {
    size_t bytes = sizeof(td_pool) + ((size_t)(threads + 1) * sizeof(td_worker));
    td_pool *made = aligned_alloc(alignof(td_pool), bytes);
    char *scratch = mmap(NULL, scratch_bytes(threads), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!made || scratch == MAP_FAILED) {
        free(made);
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "no memory for %d threads", threads);
    }
    madvise(scratch, scratch_bytes(threads), MADV_HUGEPAGE);
    memset(made, 0, bytes);
    made->threads = threads;
    made->scratch = scratch;
    *guest_of(made) = (td_worker){.offer = {.core = -1}, .pool = made, .scratch = scratch};
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->work_arrived, NULL);
    for (; made->started < threads; made->started++) {
        td_worker *worker = &made->workers[made->started];
        worker->pool = made;
        worker->scratch = scratch + scratch_bytes(made->started);
        if (pthread_create(&worker->thread, NULL, work, worker) != 0) {
            td_pool_destroy(made);
            return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot start %d threads", threads);
        }
        pthread_setname_np(worker->thread, "tensord-worker");
    }
    *pool = made;
    return TD_OK;
}

void td_pool_destroy(td_pool *pool) {
    if (!pool)
        return;
    pool->closing = true;
    td_pool_rouse(pool, pool->threads);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    td_fiber_destroy(guest_of(pool)->spare);
    pthread_cond_destroy(&pool->work_arrived);
    pthread_mutex_destroy(&pool->lock);
    munmap(pool->scratch, scratch_bytes(pool->threads));
    free(pool);
}

int td_pool_threads(const td_pool *pool) {
    return pool->threads;
}

size_t td_pool_backlog(const td_pool *pool) {
    return pool->backlog;
}

void td_job_init(td_job *job, td_pool *pool, td_account *account) {
    memset(job, 0, offsetof(td_job, error) + 1); /* All but the long tail of the message. */
    job->pool = pool;
    job->account = account;
}

void td_job_submit(td_job *job, td_status (*function)(td_job *job),
                   void (*done)(td_job *job, td_status status)) {
    td_pool *pool = job->pool;
    job->work = function;
    job->done = done;
    pthread_mutex_lock(&pool->lock);
    enqueue_locked(pool, job);
    pthread_mutex_unlock(&pool->lock);
}

bool td_job_begin_here(td_job *job, td_status (*function)(td_job *job),
                       void (*done)(td_job *job, td_status status), uint64_t until,
                       td_status *status) {
    td_pool *pool = job->pool;
    if (pool->running > 0 || pool->backlog > 0) {
        td_job_submit(job, function, done);
        return false;
    }
    job->work = function;
    job->done = done;
    pool->has_guest = true;
    bool finished = run_slice(guest_of(pool), job, until);
    pool->has_guest = false;
    guest_of(pool)->offer.core = -1;
    if (finished)
        *status = job->status;
    else
        set_aside(pool, job);
    return finished;
}

void td_job_move_to_worker(td_job *job) {
    if (job->fiber && job->worker == guest_of(job->pool))
        leave(job, YIELDED);
}

static void wake_locked(td_job *job) {
    if (job->parking == PARKED)
        enqueue_locked(job->pool, job);
    job->parking = job->parking == PARKED ? RUNNING : WOKEN;
}

void td_job_wake(td_job *job) {
    td_pool *pool = job->pool;
    pthread_mutex_lock(&pool->lock);
    wake_locked(job);
    pthread_mutex_unlock(&pool->lock);
}

void td_job_signal(td_job *job, atomic_bool *flag) {
    /* The job takes the lock before it acts on the flag, so it outlives this call. */
    td_pool *pool = job->pool;
    pthread_mutex_lock(&pool->lock);
    *flag = true;
    wake_locked(job);
    pthread_mutex_unlock(&pool->lock);
}

void td_job_await(td_job *job, const atomic_bool *flag) {
    while (!*flag)
        td_job_park(job);
    pthread_mutex_lock(&job->pool->lock);
    pthread_mutex_unlock(&job->pool->lock);
}

void td_job_stop(td_job *job, td_status reason) {
    td_status running = TD_OK;
    atomic_compare_exchange_strong(&job->stop, &running, reason);
    td_job_wake(job);
}

void td_job_park(td_job *job) {
    assert(job->fiber);
    count_stack(job);
    leave(job, WANTS_TO_PARK);
}

static bool is_stopped(td_job *job) {
    return atomic_load_explicit(&job->stop, memory_order_relaxed) != TD_OK && !job->committing;
}

static bool must_give_way(td_job *job) {
    return job->fiber &&
           (atomic_load_explicit(&job->pool->backlog, memory_order_relaxed) > 0 ||
            job->worker == guest_of(job->pool)) &&
           td_now() > job->slice_end;
}

bool td_job_should_pause(td_job *job) {
    return is_stopped(job) || must_give_way(job);
}

static const char *why_stopped(td_status reason) {
    switch (reason) {
    case TD_DEADLINE_EXCEEDED:
        return "the request ran past its deadline";
    case TD_RESOURCE_EXHAUSTED:
        return "--memory or --tenant-memory leaves no room for another running request's stack";
    default:
        return "the request was cancelled";
    }
}

TD_OUT_OF_LINE static void give_way(td_job *job) {
    count_stack(job);
    if (!is_stopped(job))
        leave(job, YIELDED);
}

td_status td_job_poll(td_job *job) {
    if (!is_stopped(job) && must_give_way(job))
        give_way(job);
    if (!is_stopped(job))
        return TD_OK;
    return TD_FAIL(&job->error, job->stop, "%s", why_stopped(job->stop));
}

typedef struct {
    td_job *job;
    td_status (*function)(void *context);
    void *context;
    td_status status;
    atomic_bool returned;
} blocking_call;

static void *run_blocking(void *argument) {
    blocking_call *call = argument;
    call->status = call->function(call->context);
    td_job_signal(call->job, &call->returned);
    return NULL;
}

td_status td_job_block(td_job *job, td_status (*function)(void *context), void *context) {
    if (!job->fiber)
        return function(context);
    blocking_call call = {.job = job, .function = function, .context = context};
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_blocking, &call) != 0)
        return TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED, "cannot start a thread");
    td_job_await(job, &call.returned);
    pthread_join(thread, NULL);
    return call.status;
}
