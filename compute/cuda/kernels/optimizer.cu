/* Checks and applies gradients, many tensors to a launch. */
#include "compute/cuda/kernels/sorted.cuh"

#include <string.h>

namespace td {
namespace {

struct stretch {
    int tensor, count;
    int64_t first;
};

__device__ stretch stretch_of(const td_gradient_list &list, int64_t tile, int tile_size) {
    int tensor =
        (int)search(0, list.count, [&](int64_t i) { return list.first_tiles[i + 1] <= tile; });
    int64_t first = (tile - list.first_tiles[tensor]) * tile_size;
    return {tensor, (int)TD_MIN(list.sizes[tensor] - first, tile_size), first};
}

/* In double, where the squares of finite float32 numbers cannot overflow. */
struct squares : td_squares_work {
    __device__ void operator()(int64_t tile, team crew) const {
        stretch part = stretch_of(list, tile, TD_NORM_TILE);
        double sum = 0;
        crew.share_out(quads_in(part.count), [&](int64_t place) {
            columns own = quad_at(place, part.count);
            quad<double> values =
                load_quad<double>(list.gradients[part.tensor], part.first + own.first, own.count);
            TD_FOR_EACH_LANE (i)
                sum += i < own.count ? values.at[i] * values.at[i] : 0;
        });
        sum = crew.sum(sum);
        if (crew.leads())
            sums[tile] = {sum, first_gradient + part.tensor};
    }
};

struct total : td_total_work {
    __device__ void operator()(int64_t, team crew) const {
        double sum = 0;
        int64_t first_bad = count - 1;
        crew.share_out(count, [&](int64_t i) {
            sum += sums[i].squares;
            first_bad = isfinite(sums[i].squares) ? first_bad : TD_MIN(first_bad, i);
        });
        sum = crew.sum(sum);
        first_bad = crew.join(first_bad, [](int64_t a, int64_t b) { return TD_MIN(a, b); });
        if (!crew.leads())
            return;
        int64_t bits;
        memcpy(&bits, loss, sizeof bits);
        if (!isfinite(*loss))
            refuse(alarm, TD_BAD_LOSS, bits, 0);
        else if (!isfinite(sum))
            refuse(alarm, TD_BAD_GRADIENT, sums[first_bad].gradient, 0);
        *norm = sqrt(sum);
    }
};

struct ruling : td_rule_work {
    __device__ void operator()(int64_t) const {
        *rule = td_update_rule_for(&settings, *learning_rate, *scale, TD_MAX(*step, 1));
        if (*step <= 0)
            rule->states = 0;
    }
};

template <class T>
__device__ void step(const td_update_rule &rule, T g, T &w, T &m, T &v, T &peak) {
    /* Without decay, an infinite weight must not make the gradient NaN. */
    T direction = g = ((T)rule.scale * g) + (rule.decay != 0 ? (T)rule.decay * w : 0);
    if (rule.states > TD_FIRST_MOMENT) {
        m = ((T)rule.first_keep * m) + ((T)rule.first_gain * g);
        direction = rule.nesterov ? g + ((T)rule.first_keep * m) : m;
    }
    if (rule.states > TD_SECOND_MOMENT) {
        v = ((T)rule.second_keep * v) + ((T)(1 - rule.second_keep) * g * g);
        peak = rule.states > TD_PEAK_MOMENT ? fmax(peak, v) : v;
        direction /= ((T)rule.root_gain * sqrt(peak)) + (T)rule.epsilon;
    }
    w = ((T)rule.shrink * w) - ((T)rule.rate * direction);
}

template <class T>
__device__ void step_quad(td_update_rule rule, const td_elements *states, int64_t first, int count,
                          quad<T> gradient) {
    quad<T> held[TD_MAX_STATES] = {};
    TD_UNROLLED
    for (int i = 0; i < TD_MAX_STATES; i++) {
        if (i < rule.states)
            held[i] = load_quad<T>(states[i], first, count);
    }
    TD_FOR_EACH_LANE (i)
        step(rule, gradient.at[i], held[0].at[i], held[1].at[i], held[2].at[i], held[3].at[i]);
    TD_UNROLLED
    for (int i = 0; i < TD_MAX_STATES; i++) {
        if (i < rule.states)
            store_quad(states[i], first, count, held[i]);
    }
}

template <class T> struct update : td_update_work {
    static_assert(TD_UPDATE_TILE == LANES);
    __device__ void operator()(int64_t tile) const {
        stretch part = stretch_of(list, tile, TD_UPDATE_TILE);
        step_quad(*rule, states[part.tensor], part.first, part.count,
                  load_quad<T>(list.gradients[part.tensor], part.first, part.count));
    }
};

/* Ids repeat only under a rule that is linear, for which one step by their rows' sum will do. */
template <class T> struct update_rows : td_update_rows_work {
    __device__ void operator()(int64_t place) const {
        columns own = split_off_quad(place, rows.width);
        if (begins_id(rows, place))
            step_quad(*rule, states, ((int64_t)rows.sorted[place].id * rows.width) + own.first,
                      own.count, fold_id<T>(rows, place, own, {}));
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_squares(const td_squares_work *work, cudaStream_t lane) {
    return td::for_each_in_teams(td::squares{*work}, work->list.first_tiles[work->list.count],
                                 td::quads_in(TD_NORM_TILE), 1, lane);
}

cudaError_t td_launch_total(const td_total_work *work, cudaStream_t lane) {
    return td::for_each_in_teams(td::total{*work}, 1, work->count, 1, lane);
}

cudaError_t td_launch_rule(const td_rule_work *work, cudaStream_t lane) {
    return td::for_each(td::ruling{*work}, 1, lane);
}

cudaError_t td_launch_update(const td_update_work *work, cudaStream_t lane) {
    return td::in_real_type(work->states[0][TD_WEIGHTS].dtype, [&](auto zero) {
        return td::for_each(td::update<decltype(zero)>{*work},
                            work->list.first_tiles[work->list.count], lane);
    });
}

cudaError_t td_launch_update_rows(const td_update_rows_work *work, cudaStream_t lane) {
    return td::in_real_type(work->states[TD_WEIGHTS].dtype, [&](auto zero) {
        return td::for_each(td::update_rows<decltype(zero)>{*work},
                            work->rows.count * td::quads_in(work->rows.width), lane);
    });
}
