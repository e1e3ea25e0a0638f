/* Rows whose ids are in order. One thread takes all the rows of an id, in one column, so sums need
 * no atomics and repeat bit for bit. */
#pragma once

#include "compute/cuda/kernels/elements.cuh"

namespace td {

/* The first place in [first, end) whose id does not satisfy `is_before`. */
template <class Test> __device__ int64_t search(int64_t first, int64_t end, Test is_before) {
    while (first < end) {
        int64_t middle = first + ((end - first) / 2);
        if (is_before(middle))
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

__device__ inline bool begins_id(const td_sorted_rows &rows, int64_t place) {
    uint64_t id = rows.sorted[place].id;
    return id < (uint64_t)rows.height && (place == 0 || rows.sorted[place - 1].id != id);
}

/* Calls `visit` on each element in a column of the rows that have the id at `place`. */
template <class T, class Visit>
__device__ void each_of_id(const td_sorted_rows &rows, int64_t place, int64_t column, Visit visit) {
    auto has_id = [&](int64_t other) { return rows.sorted[other].id == rows.sorted[place].id; };
    int64_t end = place + 1;
    if (end < rows.count && has_id(end))
        end = search(end, rows.count, has_id);
    for (int64_t next = place; next < end; next++)
        visit(load<T>(rows.values, (rows.sorted[next].row * rows.width) + column));
}

} // namespace td
