#include "compute/core/byte_limits.h"

#include <stdlib.h>
#include <string.h>

/* ---- Quads ---- */

/* Whether each pair of neighbours in one quad, with the same pair in the other, stays within an
 * int16 whatever unsigned bytes it meets. */
static bool cannot_saturate(const int8_t *one, const int8_t *other) {
    int16_t worst = 0;
    for (int i = 0; i < TD_QUAD_BYTES; i += 2) {
        const int sum = one[i] + one[i + 1] + other[i] + other[i + 1];
        const int size = abs(one[i]) + abs(one[i + 1]) + abs(other[i]) + abs(other[i + 1]);
        /* The sum of the positive weights or of the negative ones, whichever is larger. */
        worst = TD_MAX(worst, (int16_t)((size + abs(sum)) / 2));
    }
    return worst * UINT8_MAX <= INT16_MAX;
}

void td_list_quads(const int8_t *panel, int64_t count, td_quad_list *list, uint8_t *scratch) {
    uint8_t *kinds = scratch;
    static const int8_t zeros[TD_QUAD_BYTES];
    memset(list, 0, sizeof *list + ((size_t)count * sizeof *list->quads));
    for (int64_t q = 0; q < count; q++) {
        const int8_t *quad = panel + (q * TD_QUAD_BYTES);
        if (q + 1 < count && cannot_saturate(quad, quad + TD_QUAD_BYTES)) {
            kinds[q++] = TD_SMALL_QUADS;
            kinds[q] = TD_QUAD_KINDS;
        } else {
            kinds[q] = cannot_saturate(quad, zeros) ? TD_MEDIUM_QUADS : TD_LARGE_QUADS;
        }
    }
    uint16_t *next = list->quads;
    for (int kind = 0; kind < TD_QUAD_KINDS; kind++)
        for (int64_t q = 0; q < count; q++)
            if (kinds[q] == kind) {
                *next++ = (uint16_t)q;
                list->counts[kind]++;
            }
}

/* ---- Spans ---- */

enum { SUMS_PER_QUAD = TD_QUAD_BYTES / 2, SPAN_BYTES = TD_SPAN_DEPTH * TD_PANEL_WIDTH };

/* For each 16-bit sum, the squared norm of its positive weights and that of its negative ones. The
 * other operand is unsigned, so the one bounds the sum from above and the other from below. */
typedef struct {
    int32_t positive[SUMS_PER_QUAD], negative[SUMS_PER_QUAD];
} squared_norms;

static squared_norms measure_span(const int8_t *span, int64_t bytes) {
    squared_norms norms = {0};
    for (const int8_t *quad = span; quad < span + bytes; quad += TD_QUAD_BYTES)
        for (int64_t i = 0; i < SUMS_PER_QUAD; i++) {
            const int8_t one = quad[2 * i], other = quad[(2 * i) + 1];
            const int up[] = {TD_MAX(one, 0), TD_MAX(other, 0)};
            const int down[] = {up[0] - one, up[1] - other};
            norms.positive[i] += (up[0] * up[0]) + (up[1] * up[1]);
            norms.negative[i] += (down[0] * down[0]) + (down[1] * down[1]);
        }
    return norms;
}

static int32_t limit_of(const squared_norms *one, const squared_norms *other) {
    int32_t largest = 1;
    for (int i = 0; i < SUMS_PER_QUAD; i++) {
        largest = TD_MAX(largest, one->positive[i] + other->positive[i]);
        largest = TD_MAX(largest, one->negative[i] + other->negative[i]);
    }
    return INT16_MAX * INT16_MAX / largest;
}

void td_find_span_limits(const int8_t *panel, int64_t quad_count, td_span_limits *limits) {
    static const squared_norms none;
    const int64_t bytes = quad_count * TD_QUAD_BYTES;
    for (int64_t first = 0; first < bytes; first += (int64_t)2 * SPAN_BYTES) {
        const int64_t second = TD_MIN(first + SPAN_BYTES, bytes);
        const squared_norms one = measure_span(panel + first, second - first);
        const squared_norms other =
            measure_span(panel + second, TD_MIN(SPAN_BYTES, bytes - second));
        *limits++ = (td_span_limits){{limit_of(&one, &none), limit_of(&other, &none)},
                                     second < bytes ? limit_of(&one, &other) : -1};
    }
}
