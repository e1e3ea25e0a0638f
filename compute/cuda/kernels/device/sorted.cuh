/* Rows whose ids are in order. One thread takes all the rows of an id, in four columns, so sums
 * need no atomics and repeat bit for bit. */
#pragma once

#include "compute/cuda/kernels/device/elements.cuh"

namespace td {

/* The first place in [first, end) that does not satisfy `is_before`, by binary search. */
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

template <class T>
__device__ quad<T> sorted_row(const td_sorted_rows &rows, int64_t place, columns own) {
    return load_quad<T>(rows.values, (rows.sorted[place].row * rows.width) + own.first, own.count);
}

/* Where the fold of the batch that begins at `place` is kept. */
template <class T>
__device__ quad<T> &batch_at(const td_sorted_rows &rows, int64_t place, columns own) {
    static_assert(sizeof(quad<T>) <= TD_BATCH_BYTES);
    int64_t row = (place >> rows.batch_bits) * quads_in(rows.width);
    return ((quad<T> *)rows.batches)[row + (own.first / LANES)];
}

/* Folds into `total` the rows that have the id which begins at `place`. */
template <class T>
__device__ quad<T> fold_id(const td_sorted_rows &rows, int64_t place, columns own, quad<T> total) {
    uint64_t id = rows.sorted[place].id;
    auto has_id = [&](int64_t other) { return rows.sorted[other].id == id; };
    int64_t end = place + 1, batch = int64_t{1} << rows.batch_bits;
    if (end < rows.count && has_id(end))
        end = search(end, rows.count, has_id);
    TD_ROLLED
    for (int64_t next = rows.fold == TD_FOLD_LAST ? end - 1 : place; next < end;) {
        bool is_batch = rows.batches && (next & (batch - 1)) == 0 && next + batch <= end;
        total = combine(rows.fold, total,
                        is_batch ? batch_at<T>(rows, next, own) : sorted_row<T>(rows, next, own));
        next += is_batch ? batch : 1;
    }
    return total;
}

} // namespace td
