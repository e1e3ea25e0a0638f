/* Keeps the process's resident memory within 1.25 times --memory plus 100 MB, and returns to the
 * system what has lain unused for a second or two. Loop thread only.
 *
 * The allocator refuses pages past a limit (protocol/base/footprint.h), which three kinds of memory
 * reach in turn. First the tenants' work is refused. New connections and sessions are let in for a
 * while longer. The rest is for hearing and answering those who are in, so that they can free
 * memory. */
#pragma once

#include "compute/runtime/job.h"
#include "server/host/config.h"

#include <uv.h>

typedef struct {
    td_account *newcomers;  /* for connections and sessions, which count against no quota */
    size_t strangers_bytes; /* the most for connections without a token, so that work keeps room */

    /* The rest is private. */
    uv_timer_t timer;
    td_pool *pool;
    td_job trimming;
    atomic_bool is_trimming;
    bool some_remain; /* of the unused pages, after the last trim */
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
