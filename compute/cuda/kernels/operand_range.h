/* Bounds on an integer operand that the host knows without asking the GPU. If they show that a
 * kernel's check of that operand must pass, the request need not wait for its outcome. When they
 * are unknown or too wide, the check on the GPU decides. */
#pragma once

#include "compute/core/call.h"
#include "compute/core/device.h"

/* For `prepare`: the bounds that follow from the op that produces the input. */
td_integer_range td_range_from_producer(const td_call *call, size_t input);

/* For `run`: the bounds that were noted when the input was uploaded, or else `from_producer`. */
td_integer_range td_range_of_input(td_call *call, size_t input, td_integer_range from_producer);

static inline bool td_range_is_within(td_integer_range range, int64_t least, int64_t most) {
    return range.is_known && range.least >= least && range.most <= most;
}

/* Whether all are indices into an axis of `size`. With `from_end`, they may be negative. */
static inline bool td_range_fits_axis(td_integer_range range, int64_t size, bool from_end) {
    return td_range_is_within(range, from_end ? -size : 0, size - 1);
}
