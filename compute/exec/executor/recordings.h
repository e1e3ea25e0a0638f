/* Replays a plan's steps on a GPU as recordings (CUDA graphs), which cost one launch for any number
 * of kernels. A recorder holds those of one plan on one stream, and is freed with the plan. Only
 * the stream's job uses it. */
#pragma once

#include "compute/exec/executor/steps.h"

typedef struct {
    uint64_t recordings, failures, replays;
} td_recording_statistics;

/* Totals of the whole process. Any thread. */
td_recording_statistics td_recording_totals(void);

/* Called when the run has its inputs. If it is to replay, this sets its `recorder` and
 * `device_arena`, gives it its outputs, and copies the inputs that are staged. */
TD_MUST_USE td_status td_recorder_begin(td_execution *run);

/* Queues steps from `first` on as one recording, and says how many; 0 if that step runs alone. */
TD_MUST_USE td_status td_recorder_replay(td_execution *run, size_t first, size_t *count);
