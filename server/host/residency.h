/* Keeps the process's resident memory within 1.25 times --memory plus 100 MB, and returns to the
 * system what has lain unused for a second or two; residency.c explains how. The context owns it.
 * Loop thread only. */
#pragma once

#include "compute/runtime/job.h"
#include "server/host/config.h"

#include <uv.h>

typedef struct {
    td_account *admission;        /* pays for connections and sessions, which no quota counts */
    size_t unauthenticated_bytes; /* the most that connections without a token may take together */

    /* The rest is private. */
    uv_timer_t timer;
    td_pool *pool;
    td_job trimming;
    atomic_bool is_trimming;
    bool has_unused_pages; /* that the last trim left, for a later one to return */
    bool worked_since_trim;
} td_residency;

/* How many threads' scratch memory fits within the bound, beside a --memory of that size. */
size_t td_residency_most_threads(size_t memory);

/* The limit on the process's footprint. It keeps the process within the bound, and within the
 * host's memory too if --memory leaves room for that. */
size_t td_residency_limit(const td_config *config);

/* `work` is the server's account, which nothing has used yet, or NULL if it could not be made. Stop
 * the residency even after a failure. */
TD_MUST_USE td_status td_residency_start(td_residency *residency, uv_loop_t *loop,
                                         const td_config *config, td_account *work,
                                         td_error *error);

/* Notes that memory may have been freed, which goes back to the system unless it is reused. That
 * takes time, so it is done in a job of the pool. */
void td_residency_note_work(td_residency *residency, td_pool *pool);

/* Waits for that job, and closes the timer. */
void td_residency_stop(td_residency *residency);
