/* Frees GPU resources on behalf of threads that may not call CUDA, and tells the module when the
 * GPUs have gone idle.
 *
 * Any CUDA call may block, but a tensor or a recording may be released on the event loop. So every
 * free is deferred: the next job that allocates runs it, or else the cleanup thread does. Any
 * thread may call these functions. */
#pragma once

#include "compute/cuda/errors.h"

#include <sys/queue.h>

/* It lies within `object`, which is from malloc and is freed after `release`. */
typedef struct td_deferred_free {
    SLIST_ENTRY(td_deferred_free) link;
    int device; /* is current during `release` */
    void *object;
    cudaError_t (*release)(void *object);
} td_deferred_free;

/* The cleanup thread calls `on_idle` once the GPUs have been unused for two seconds. */
TD_MUST_USE td_status td_cleanup_start(void (*on_idle)(void), td_error *error);
void td_cleanup_stop(void);

void td_defer_free(td_deferred_free *entry);
/* It may change the thread's current device. Not during a capture. */
void td_run_deferred_frees(void);

/* Asks for a call to `on_idle`, as a deferred free also does. */
void td_cleanup_schedule(void);
/* Says that a GPU is in use, which puts that call off. It is cheap. */
void td_cleanup_note_activity(void);
/* For `on_idle`: whether a GPU has been used since it began. */
bool td_cleanup_saw_activity(void);
