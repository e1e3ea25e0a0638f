/* Cutting sizes into parts. Sizes are not negative, and divisors are positive. */
#pragma once

#include <stdint.h>

static inline int64_t td_divide_up(int64_t size, int64_t divisor) {
    return (size + divisor - 1) / divisor;
}

static inline int64_t td_round_up(int64_t size, int64_t unit) {
    return td_divide_up(size, unit) * unit;
}

/* The size of the nearly equal parts, of about `most` at most and at least 1, that `size` is best
 * cut into at multiples of `unit`. */
static inline int64_t td_even_part(int64_t size, int64_t most, int64_t unit) {
    if (size <= most)
        return size > 0 ? size : 1;
    return td_round_up(td_divide_up(size, td_divide_up(size, most)), unit);
}

/* Where piece `index` starts, if `size` is cut at multiples of `unit` into `count` that are nearly
 * equal. The larger ones are spread out, so that workers that take runs of them get equal shares.
 */
static inline int64_t td_piece_start(int64_t size, int64_t unit, int64_t count, int64_t index) {
    const int64_t units = td_divide_up(size, unit);
    const int64_t start = ((units / count * index) + (units % count * index / count)) * unit;
    return start < size ? start : size;
}

/* The least odd multiple of `unit` that holds `size`. Rows that are an odd number of cache lines
 * apart do not compete for the same sets. */
static inline int64_t td_round_up_to_odd(int64_t size, int64_t unit) {
    return (td_divide_up(size, unit) | 1) * unit;
}
