/* Sorting ids, and folding the rows that they belong to. */
#include "compute/cuda/kernels/device/sorted.cuh"

namespace td {
namespace {

constexpr int64_t WAYS = 32;

/* Merges WAYS runs at a time: each entry's team finds its place, by a search in each run. */
struct merge_pass : td_sort_work {
    const td_placed_row *from; /* NULL in the first pass, whose runs are single ids */
    td_placed_row *to;
    int64_t run; /* a power of two */

    __device__ uint64_t id_at(int64_t i) const {
        if (from)
            return from[i].id;
        if (ids)
            return ids[i];
        return i > 0 && sorted[i - 1].id == sorted[i].id;
    }

    __device__ void operator()(int64_t i, team crew) const {
        uint64_t id = id_at(i);
        auto is_before = [&](int64_t other) {
            uint64_t others = id_at(other);
            return others < id || (others == id && other < i);
        };
        int64_t first = i & -(run * WAYS), earlier = 0;
        crew.share_out(WAYS, [&](int64_t way) {
            int64_t start = first + (way * run);
            earlier += search(start, TD_MIN(start + run, count), is_before) - start;
        });
        earlier = crew.sum(earlier);
        if (crew.leads())
            to[first + earlier] = {id, from ? from[i].row : i};
    }
};

/* Folds each aligned batch of sorted rows that all have one id; see td_sorted_rows. */
template <class T> struct batching : td_sorted_rows {
    T start;
    __device__ void operator()(int64_t batch, team crew) const {
        columns own = split_off_quad(batch, width);
        int64_t size = int64_t{1} << batch_bits, first = batch * size;
        bool has_one_id = sorted[first].id == sorted[first + size - 1].id;
        quad<T> total = repeated(start);
        crew.share_out(has_one_id ? size : 0, [&](int64_t i) {
            total = combine(fold, total, sorted_row<T>(*this, first + i, own));
        });
        total = join_lanes(crew, fold, total);
        if (has_one_id && crew.leads())
            batch_at<T>(*this, first, own) = total;
    }
};

template <class T> struct scatter : td_scatter_work {
    __device__ void operator()(int64_t place) const {
        columns own = split_off_quad(place, rows.width);
        if (!begins_id(rows, place))
            return;
        int64_t target = ((int64_t)rows.sorted[place].id * rows.width) + own.first;
        store_quad(table, target, own.count,
                   fold_id(rows, place, own, load_quad<T>(table, target, own.count)));
    }
};

template <class T> struct merge : td_merge_work {
    __device__ void operator()(int64_t row) const {
        columns own = split_off_quad(row, TD_MAX(rows.width, 1));
        td_placed_row first = firsts[row];
        bool is_freed = first.id != 0;
        if (own.first == 0)
            ids[row] = is_freed ? -1 : (int64_t)rows.sorted[first.row].id;
        if (rows.width == 0)
            return;
        quad<T> sum = {};
        if (!is_freed)
            sum = fold_id(rows, first.row, own, sum);
        store_quad(merged, (row * rows.width) + own.first, own.count, sum);
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_sort(const td_sort_work *work, cudaStream_t stream) {
    int passes = 1;
    for (int64_t run = td::WAYS; run < work->count; run *= td::WAYS)
        passes++;
    td::merge_pass pass = {*work, nullptr, nullptr, 1};
    cudaError_t result = cudaSuccess;
    /* The passes alternate between the halves of `room`, and the last one writes the first. */
    for (int left = passes - 1; left >= 0 && result == cudaSuccess; left--) {
        pass.from = pass.to;
        pass.to = work->room + (left % 2 * work->count);
        result = td::for_each_in_teams(pass, work->count, td::WAYS, work->count, stream);
        pass.run *= td::WAYS;
    }
    return result;
}

cudaError_t td_launch_batches(const td_sorted_rows *rows, cudaStream_t stream) {
    int64_t across = td::quads_in(rows->width);
    return td::in_type(rows->values.dtype, [&](auto zero) {
        using T = decltype(zero);
        return td::for_each_in_teams(td::batching<T>{*rows, td::neutral<T>(rows->fold)},
                                     (rows->count >> rows->batch_bits) * across,
                                     int64_t{1} << rows->batch_bits, across, stream);
    });
}

cudaError_t td_launch_scatter(const td_scatter_work *work, cudaStream_t stream) {
    return td::in_type(work->table.dtype, [&](auto zero) {
        return td::for_each(td::scatter<decltype(zero)>{*work},
                            work->rows.count * td::quads_in(work->rows.width), stream);
    });
}

cudaError_t td_launch_merge(const td_merge_work *work, cudaStream_t stream) {
    return td::in_real_type(work->merged.dtype, [&](auto zero) {
        return td::for_each(td::merge<decltype(zero)>{*work},
                            work->rows.count * td::quads_in(TD_MAX(work->rows.width, 1)), stream);
    });
}
