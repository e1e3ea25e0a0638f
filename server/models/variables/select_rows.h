/* Reads some rows of a variable's value, as of an embedding table. Any job. */
#pragma once

#include "compute/core/tensor.h"

/* Gathers along the first axis, into a new reference. A negative id counts from the end. It may
 * overwrite `ids`. The arena is for the call. */
TD_MUST_USE td_status td_select_rows(td_job *job, td_tensor *value, int64_t *ids, size_t count,
                                     td_arena *arena, td_tensor **rows);
