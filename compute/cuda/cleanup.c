/* The cleanup thread sleeps until something is freed or closed. It then makes a round every quarter
 * of a second, in which it runs the deferred frees. After QUIET_ROUNDS in a row without activity it
 * calls `on_idle`, and goes back to sleep. */
#include "compute/cuda/cleanup.h"

#include "compute/runtime/job.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#define ROUND_NS 250000000
#define QUIET_ROUNDS 8

static pthread_t thread;
static void (*idle_callback)(void);
static atomic_bool saw_activity; /* since the last round */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest */
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static SLIST_HEAD(, td_deferred_free) pending;
static int quiet_rounds = QUIET_ROUNDS; /* the thread sleeps while it is QUIET_ROUNDS */
static bool stopping;

static void restart_rounds(void) {
    if (quiet_rounds == QUIET_ROUNDS)
        pthread_cond_signal(&wake);
    quiet_rounds = 0;
}

void td_defer_free(td_deferred_free *entry) {
    pthread_mutex_lock(&lock);
    SLIST_INSERT_HEAD(&pending, entry, link);
    restart_rounds();
    pthread_mutex_unlock(&lock);
}

void td_cleanup_schedule(void) {
    pthread_mutex_lock(&lock);
    restart_rounds();
    pthread_mutex_unlock(&lock);
}

bool td_cleanup_saw_activity(void) {
    return atomic_load_explicit(&saw_activity, memory_order_relaxed);
}

/* Reading first spares the workers from passing the flag's cache line around. */
void td_cleanup_note_activity(void) {
    if (!td_cleanup_saw_activity())
        atomic_store_explicit(&saw_activity, true, memory_order_relaxed);
}

/* Nobody waits for the outcome, but a fatal one is noted for the requests that follow. */
static td_status release(const td_deferred_free *entry, td_error *error) {
    TD_CUDA_TRY(error, cudaSetDevice, entry->device);
    return td_cuda_check(error, "releasing", entry->release(entry->object));
}

void td_run_deferred_frees(void) {
    pthread_mutex_lock(&lock);
    td_deferred_free *entry = SLIST_FIRST(&pending);
    SLIST_INIT(&pending);
    pthread_mutex_unlock(&lock);
    while (entry) {
        td_deferred_free *next = SLIST_NEXT(entry, link);
        td_error ignored;
        release(entry, &ignored);
        free(entry->object);
        entry = next;
    }
}

static void *make_rounds(void *unused) {
    pthread_mutex_lock(&lock);
    while (!stopping) {
        if (quiet_rounds == QUIET_ROUNDS) {
            pthread_cond_wait(&wake, &lock);
            continue;
        }
        uint64_t end = td_now() + ROUND_NS;
        struct timespec time = {(time_t)(end / TD_NS_PER_SECOND), (long)(end % TD_NS_PER_SECOND)};
        pthread_cond_clockwait(&wake, &lock, CLOCK_MONOTONIC, &time);
        quiet_rounds = atomic_exchange(&saw_activity, false) ? 0 : quiet_rounds + 1;
        bool is_idle = quiet_rounds == QUIET_ROUNDS;
        pthread_mutex_unlock(&lock);
        td_run_deferred_frees();
        if (is_idle)
            idle_callback();
        pthread_mutex_lock(&lock);
        if (td_cleanup_saw_activity())
            quiet_rounds = 0;
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

td_status td_cleanup_start(void (*on_idle)(void), td_error *error) {
    idle_callback = on_idle;
    if (pthread_create(&thread, NULL, make_rounds, NULL) != 0)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot start a thread");
    pthread_setname_np(thread, "tensord-cleanup");
    return TD_OK;
}

void td_cleanup_stop(void) {
    pthread_mutex_lock(&lock);
    stopping = true;
    pthread_cond_signal(&wake);
    pthread_mutex_unlock(&lock);
    pthread_join(thread, NULL);
    td_run_deferred_frees();
}
