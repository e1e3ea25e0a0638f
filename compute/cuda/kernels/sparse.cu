/* Sorting ids, and folding the rows that they belong to. */
#include "compute/cuda/kernels/sorted.cuh"

namespace td {
namespace {

constexpr int64_t WAYS = 16;

/* Merges WAYS runs at a time: each entry finds its own place, by a search in each other run. */
struct merge_pass : td_sort_work {
    const td_placed_row *from; /* NULL in the first pass, whose runs are single ids */
    td_placed_row *to;
    int64_t run;

    __device__ uint64_t id_at(int64_t i) const {
        return from ? from[i].id : ids ? ids[i] : i > 0 && sorted[i - 1].id == sorted[i].id;
    }

    __device__ void operator()(int64_t i) const {
        uint64_t id = id_at(i);
        int64_t first = i - (i % (run * WAYS)), place = first;
        for (int64_t start = first; start < TD_MIN(first + (run * WAYS), count); start += run) {
            auto is_before = [&](int64_t other) {
                return other < i ? id_at(other) <= id : id_at(other) < id;
            };
            place += search(start, TD_MIN(start + run, count), is_before) - start;
        }
        to[place] = {id, from ? from[i].row : i};
    }
};

template <class T> struct scatter : td_scatter_work {
    __device__ void operator()(int64_t place) const {
        int64_t column = split_off(place, rows.width);
        if (!begins_id(rows, place))
            return;
        int64_t target = ((int64_t)rows.sorted[place].id * rows.width) + column;
        T total = load<T>(table, target);
        each_of_id<T>(rows, place, column, [&](T value) { total = combine(fold, total, value); });
        store(table, target, total);
    }
};

template <class T> struct merge : td_merge_work {
    __device__ void operator()(int64_t item) const {
        int64_t row = item, column = split_off(row, TD_MAX(rows.width, 1));
        td_placed_row first = firsts[row];
        bool is_freed = first.id != 0;
        if (column == 0)
            ids[row] = is_freed ? -1 : (int64_t)rows.sorted[first.row].id;
        if (rows.width == 0)
            return;
        T sum = 0;
        if (!is_freed)
            each_of_id<T>(rows, first.row, column, [&](T value) { sum += value; });
        store(merged, item, sum);
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_sort(const td_sort_work *work, cudaStream_t lane) {
    int passes = 1;
    for (int64_t run = td::WAYS; run < work->count; run *= td::WAYS)
        passes++;
    td::merge_pass pass = {*work, nullptr, nullptr, 1};
    cudaError_t result = cudaSuccess;
    for (; passes-- > 0 && result == cudaSuccess; pass.run *= td::WAYS) {
        pass.from = pass.to;
        pass.to = work->room + (passes % 2 * work->count);
        result = td::for_each(pass, work->count, lane);
    }
    return result;
}

cudaError_t td_launch_scatter(const td_scatter_work *work, cudaStream_t lane) {
    return td::in_type(work->table.dtype, [&](auto zero) {
        return td::for_each(td::scatter<decltype(zero)>{*work}, work->rows.count * work->rows.width,
                            lane);
    });
}

cudaError_t td_launch_merge(const td_merge_work *work, cudaStream_t lane) {
    return td::in_real_type(work->merged.dtype, [&](auto zero) {
        return td::for_each(td::merge<decltype(zero)>{*work},
                            work->rows.count * TD_MAX(work->rows.width, 1), lane);
    });
}
