/* Runs a Loop for its gradient, which needs to see each trip. Called on the job. */
#pragma once

#include "compute/core/call.h"

/* Places among the inputs of a Loop, and among those of its body. */
enum { TD_LOOP_TRIP_COUNT, TD_LOOP_CONDITION, TD_LOOP_FIRST_CARRIED };

/* Is shown the body's inputs, borrowed, before a trip. */
typedef td_status td_trip_observer(void *context, td_tensor *const *inputs);

/* The op's `run`. `observe` may be NULL. */
TD_MUST_USE td_status td_loop_run(td_call *call, td_trip_observer *observe, void *context);
