/* What every layer of the server runs on: the settings, the event loop, the pool and the root
 * memory account. The server owns it, and it outlives all that points to it.
 *
 * One thread, the loop thread, runs the event loop, and owns the connections, queues and sessions.
 * Other threads reach those by posting a task. Loop thread only, unless a comment says otherwise.
 */
#pragma once

#include "compute/runtime/job.h"
#include "server/host/config.h"
#include "server/host/residency.h"

#include <uv.h>

/* The struct of that type whose `member` the pointer points to. */
#define TD_OWNER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* A call that another thread leaves for the loop thread. It is a member of the struct that it
 * concerns, so posting it allocates nothing and cannot fail. */
typedef struct td_task {
    void (*run)(struct td_task *task);
    struct td_task *next;
} td_task;

typedef struct {
    /* Constant once it has started; any thread. */
    const td_config *config;
    td_pool *pool;
    td_account *account; /* borrowed; the --memory quota, and the parent of the tenants' accounts */

    uv_loop_t loop;
    td_residency residency;
    bool draining; /* the server is stopping, and takes no more work */

    /* Private. */
    _Atomic(td_task *) posted; /* a lock-free stack, with the newest on top */
    uv_async_t async;
} td_context;

/* Sets up the loop of a zeroed context, which borrows `config`. After a success, call
 * td_context_start and then td_context_stop, even if the start fails. */
TD_MUST_USE td_status td_context_init(td_context *context, const td_config *config,
                                      td_error *error);

/* Limits the process's memory, and starts the workers. `account` is as for td_residency_start. */
TD_MUST_USE td_status td_context_start(td_context *context, td_account *account, td_error *error);

/* Ends the workers and closes the loop. All jobs must be done, and all other handles closing. */
void td_context_stop(td_context *context);

/* Has the loop thread call `run`, in order of posting. Any thread. */
void td_context_post(td_context *context, td_task *task, void (*run)(td_task *task));

/* Notes that memory may have been freed, which goes back to the system unless it is reused. */
void td_context_note_work(td_context *context);
