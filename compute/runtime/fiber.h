/* A stack of its own for a function, which can leave it midway and be resumed on any thread. */
#pragma once

#include "protocol/base/status.h"

typedef struct td_fiber td_fiber;

/* The first resume calls `body`, which must never return. NULL when the system has no memory. */
td_fiber *td_fiber_create(void (*body)(td_fiber *fiber));
void td_fiber_destroy(td_fiber *fiber);

/* Runs the fiber until it suspends itself. One thread at a time. */
void td_fiber_resume(td_fiber *fiber, void *argument);

/* On the fiber: returns to whoever resumed it. */
void td_fiber_suspend(td_fiber *fiber);

/* On the fiber: returns the part of its stack that is not in use now to the system, and says how
 * much memory the fiber still takes. */
size_t td_fiber_shrink(td_fiber *fiber);

/* What the latest resume passed. */
void *td_fiber_argument(const td_fiber *fiber);
