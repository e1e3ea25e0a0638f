/* A best-fit allocator over a list of gaps, which is in no order.
 *
 *     0                                              size
 *     |#####|  gap  |########|   gap    |####| gap |
 *
 * A request takes the start of the smallest gap that fits it. If none does, the arena grows, from
 * the start of the gap at its end if there is one. What is given back merges with the gaps on
 * either side. The list is bounded, so that planning takes time in proportion to the graph. */
#include "compute/plan/offsets.h"

#include "compute/core/kernel.h"

static size_t padded(size_t bytes) {
    return (bytes + TD_ALIGNMENT - 1) / TD_ALIGNMENT * TD_ALIGNMENT;
}

static size_t gap_size(const td_offsets *offsets, size_t gap) {
    return offsets->gaps[gap].end - offsets->gaps[gap].start;
}

static void remove_gap(td_offsets *offsets, size_t gap) {
    offsets->gaps[gap] = offsets->gaps[--offsets->gap_count];
}

size_t td_offsets_take(td_offsets *offsets, size_t bytes) {
    bytes = padded(bytes);
    if (bytes == 0)
        return 0;
    size_t none = offsets->gap_count, best = none, at_end = none;
    for (size_t gap = 0; gap < offsets->gap_count; gap++) {
        size_t size = gap_size(offsets, gap);
        if (size >= bytes && (best == none || size < gap_size(offsets, best)))
            best = gap;
        if (offsets->gaps[gap].end == offsets->size)
            at_end = gap;
    }
    if (best != none) {
        size_t start = offsets->gaps[best].start;
        offsets->gaps[best].start += bytes;
        if (gap_size(offsets, best) == 0)
            remove_gap(offsets, best);
        return start;
    }
    size_t start = at_end == none ? offsets->size : offsets->gaps[at_end].start;
    if (at_end != none)
        remove_gap(offsets, at_end);
    offsets->size = TD_MIN(start + bytes, TD_MAX_WORKSPACE);
    return start;
}

void td_offsets_give_back(td_offsets *offsets, size_t offset, size_t bytes) {
    size_t start = offset, end = offset + padded(bytes);
    if (start == end)
        return;
    for (size_t gap = offsets->gap_count; gap-- > 0;)
        if (offsets->gaps[gap].end == start || offsets->gaps[gap].start == end) {
            start = TD_MIN(start, offsets->gaps[gap].start);
            end = TD_MAX(end, offsets->gaps[gap].end);
            remove_gap(offsets, gap);
        }
    offsets->gaps[offsets->gap_count].start = start;
    offsets->gaps[offsets->gap_count++].end = end;
    if (offsets->gap_count <= TD_MOST_GAPS)
        return;
    size_t smallest = 0;
    for (size_t gap = 1; gap < offsets->gap_count; gap++)
        if (gap_size(offsets, gap) < gap_size(offsets, smallest))
            smallest = gap;
    remove_gap(offsets, smallest);
}
