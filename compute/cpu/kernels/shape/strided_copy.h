/* The one strided copy, under every op that only moves elements. */
#pragma once

#include "compute/ops/shape/strided.h"

#include <string.h>

/* `element` is 1, 2, 4 or 8 bytes, and the two sides do not overlap. Large copies are split over
 * the pool, and fail only if the job is stopped. */
TD_MUST_USE td_status td_copy_strided(td_job *job, void *to, const void *from, size_t element,
                                      td_strided copy);

/* Sets `count` elements to the one at `value`, or to zero if that is NULL. */
TD_MUST_USE td_status td_fill(td_job *job, void *to, const void *value, size_t element,
                              int64_t count);

/* memcpy, for many short runs: those of a few cache lines are copied without a call. */
static inline void td_copy_run(char *to, const char *from, int64_t bytes) {
    enum { PIECE = 32, LONGEST = 256 };
    if (bytes < PIECE || bytes > LONGEST) {
        memcpy(to, from, (size_t)bytes);
        return;
    }
    for (int64_t at = 0; at < bytes - PIECE; at += PIECE) {
        memcpy(to + at, from + at, PIECE);
        __asm__(""); /* or the compiler turns the loop back into the call */
    }
    memcpy(to + bytes - PIECE, from + bytes - PIECE, PIECE);
}
