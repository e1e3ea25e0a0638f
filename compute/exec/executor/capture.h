/* Replays a plan's steps on a GPU as recordings, which cost one launch for any number of kernels.
 *
 * A recording holds addresses. So each stream that keeps running a plan gets memory that lasts: an
 * arena, the outputs, and a place for each input that arrives somewhere new each time. The other
 * inputs, such as a trainer's weights, are read where they are. It all goes with the plan. */
#pragma once

#include "compute/exec/executor/execute.h"

typedef struct td_capture td_capture;

/* Streams past this many run the plan step by step. */
#define TD_CAPTURES_PER_PLAN 16

typedef struct td_captures {
    td_account *account; /* borrowed: whose sessions share the plan */
    struct {
        _Atomic(struct td_stream *) stream; /* which alone touches `capture` */
        td_capture *capture;
    } slots[TD_CAPTURES_PER_PLAN];
} td_captures;

typedef struct {
    uint64_t captures, failed_captures, replays;
} td_capture_statistics;

/* Totals of the whole process. Any thread. */
td_capture_statistics td_capture_totals(void);

/* Lets a plan that is about to be cached be captured, if all its steps have kernels. */
void td_captures_allow(td_builder *builder, td_schedule *schedule, td_account *account);
/* Accepts NULL. */
void td_captures_clear(td_captures *captures);

/* Sets the run's `capture`, arena and outputs, and stages its inputs, once the plan has come round
 * with its inputs in the same places. Until then it only takes note of them. */
TD_MUST_USE td_status td_capture_begin(td_execution *run);
/* Queues steps from `first` on as one recording, and says how many; 0 if that step runs alone. */
TD_MUST_USE td_status td_capture_replay(td_execution *run, size_t first, size_t *count);

/* Allocates, on the device, a schedule's arena and, by id, the values that outlive a run. */
TD_MUST_USE td_status td_device_create_memory(td_job *job, const td_schedule *schedule,
                                              td_tensor **tensors, td_tensor **arena);
