#include "compute/cuda/janitor.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#define ROUND_NS 250000000
#define QUIET_ROUNDS 8 /* before the pools are trimmed and it goes to sleep */
#define NS_PER_SECOND 1000000000

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t bell = PTHREAD_COND_INITIALIZER;
static pthread_t thread;
static td_litter *pile;
static int quiet_rounds = QUIET_ROUNDS;
static bool stopping;
static atomic_bool disturbed; /* since the last round */

static void begin_rounds(void) {
    if (quiet_rounds == QUIET_ROUNDS)
        pthread_cond_signal(&bell);
    quiet_rounds = 0;
}

void td_janitor_leave(td_litter *litter) {
    pthread_mutex_lock(&lock);
    litter->next = pile;
    pile = litter;
    begin_rounds();
    pthread_mutex_unlock(&lock);
}

void td_janitor_rouse(void) {
    pthread_mutex_lock(&lock);
    begin_rounds();
    pthread_mutex_unlock(&lock);
}

bool td_janitor_is_disturbed(void) {
    return atomic_load_explicit(&disturbed, memory_order_relaxed);
}

void td_janitor_disturb(void) {
    if (!td_janitor_is_disturbed())
        atomic_store_explicit(&disturbed, true, memory_order_relaxed);
}

/* Nobody waits for the outcome, but a fatal one is noted for the requests that follow. */
static td_status dispose(const td_litter *litter, td_error *error) {
    TD_CUDA_TRY(error, cudaSetDevice, litter->stream->base.device);
    return td_cuda_check(error, "releasing", litter->dispose(litter->block));
}

void td_janitor_sweep(void) {
    pthread_mutex_lock(&lock);
    td_litter *litter = pile;
    pile = NULL;
    pthread_mutex_unlock(&lock);
    for (td_litter *next = NULL; litter; litter = next) {
        td_error unheard;
        next = litter->next;
        dispose(litter, &unheard);
        free(litter->block);
    }
}

static void *make_rounds(void *unused) {
    pthread_mutex_lock(&lock);
    while (!stopping) {
        if (quiet_rounds == QUIET_ROUNDS) {
            pthread_cond_wait(&bell, &lock);
            continue;
        }
        uint64_t end = td_now() + ROUND_NS;
        struct timespec time = {(time_t)(end / NS_PER_SECOND), (long)(end % NS_PER_SECOND)};
        pthread_cond_clockwait(&bell, &lock, CLOCK_MONOTONIC, &time);
        quiet_rounds = atomic_exchange(&disturbed, false) ? 0 : quiet_rounds + 1;
        bool is_last = quiet_rounds == QUIET_ROUNDS;
        pthread_mutex_unlock(&lock);
        td_janitor_sweep();
        if (is_last) {
            td_cuda_trim_pools();
            td_cuda_trim_streams();
        }
        pthread_mutex_lock(&lock);
        if (td_janitor_is_disturbed())
            quiet_rounds = 0;
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

td_status td_janitor_start(td_error *error) {
    if (pthread_create(&thread, NULL, make_rounds, NULL) != 0)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot start a thread");
    pthread_setname_np(thread, "tensord-janitor");
    return TD_OK;
}

void td_janitor_stop(void) {
    pthread_mutex_lock(&lock);
    stopping = true;
    pthread_cond_signal(&bell);
    pthread_mutex_unlock(&lock);
    pthread_join(thread, NULL);
    td_janitor_sweep();
}
