/* The one strided copy, under every op that only moves elements. */
#pragma once

#include "compute/ops/strided.h"

/* `element` is 1, 2, 4 or 8 bytes, and the two sides do not overlap. Large copies are split over
 * the pool, and fail only if the job is stopped. */
TD_MUST_USE td_status td_copy_strided(td_job *job, void *to, const void *from, size_t element,
                                      td_strided copy);

/* Sets `count` elements to the one at `value`, or to zero if that is NULL. */
TD_MUST_USE td_status td_fill(td_job *job, void *to, const void *value, size_t element,
                              int64_t count);
