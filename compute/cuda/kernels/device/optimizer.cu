/* Checks and applies gradients, many tensors to a launch. */
#include "compute/cuda/kernels/device/sorted.cuh"

#include <string.h>

namespace td {
namespace {

/* The elements of one tile: which tensor of the list, and where in it. */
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
            report(errors, TD_BAD_LOSS, bits, 0);
        else if (!isfinite(sum))
            report(errors, TD_BAD_GRADIENT, sums[first_bad].gradient, 0);
        *norm = sqrt(sum);
    }
};

struct make_rule : td_rule_work {
    __device__ void operator()(int64_t) const {
        *rule = td_update_rule_for(&settings, *learning_rate, *scale, TD_MAX(*step, 1));
        bool is_needless =
            is_trial &&
            td_update_stays_finite(&settings, rule, td_known_magnitudes(&settings, *norm, repeats));
        if (*step <= 0 || is_needless)
            rule->states = 0;
        /* A trial takes each sparse row alone, though up to `repeats` may share an id. If each is
         * safe at that many times the rate, so is their sum. */
        if (is_trial)
            rule->rate *= (double)repeats;
    }
};

template <class T>
__device__ void step(const td_update_rule &rule, T g, T &w, T &m, T &v, T &peak) {
    /* Without decay, an infinite weight must not make the gradient NaN. */
    g = ((T)rule.scale * g) + (rule.decay != 0 ? (T)rule.decay * w : 0);
    T direction = g;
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

/* Four elements of each of a parameter's states. */
template <class T> struct state_quads { quad<T> of[TD_MAX_STATES]; };

template <class T>
__device__ state_quads<T> load_states(const td_update_rule &rule, const td_parameter_elements &from,
                                      int64_t first, int count) {
    state_quads<T> held = {};
    TD_UNROLLED
    for (int i = 0; i < TD_MAX_STATES; i++) {
        if (i < rule.states)
            held.of[i] = load_quad<T>(from.states[i], first, count);
    }
    return held;
}

template <class T>
__device__ state_quads<T> stepped(const td_update_rule &rule, state_quads<T> held,
                                  quad<T> gradient) {
    TD_FOR_EACH_LANE (i)
        step(rule, gradient.at[i], held.of[0].at[i], held.of[1].at[i], held.of[2].at[i],
             held.of[3].at[i]);
    return held;
}

template <class T>
__device__ void step_quad(td_update_rule rule, const td_parameter_elements &parameter,
                          int64_t first, int count, quad<T> gradient) {
    state_quads<T> held = stepped(rule, load_states<T>(rule, parameter, first, count), gradient);
    TD_UNROLLED
    for (int i = 0; i < TD_MAX_STATES; i++) {
        if (i < rule.states)
            store_quad(parameter.states[i], first, count, held.of[i]);
    }
    if (parameter.half.data)
        store_quad(parameter.half, first, count, held.of[TD_WEIGHTS]);
}

/* As td_stops_being_finite, for a dtype in which `limit` and all above it round to infinity. */
template <class T>
__device__ bool any_overflows(quad<T> before, quad<T> after, int count, T limit = (T)INFINITY) {
    bool found = false;
    TD_FOR_EACH_LANE (i)
        found |= i < count && !(fabs(after.at[i]) < limit) && after.at[i] != before.at[i] &&
                 !isnan(before.at[i]);
    return found;
}

/* Halfway between a half's largest value and the next power of 2. */
__device__ float overflow_limit(td_dtype half) {
    return half == TD_FLOAT16 ? 0x1.ffep15F : 0x1.ffp127F;
}

/* Takes the step without storing it, and reports a value that it would make infinite or NaN. */
template <class T>
__device__ void try_quad(td_update_rule rule, const td_parameter_elements &parameter, int64_t first,
                         int count, quad<T> gradient, td_error_sink errors, int64_t which) {
    state_quads<T> before = load_states<T>(rule, parameter, first, count);
    state_quads<T> after = stepped(rule, before, gradient);
    T weight_limit = parameter.half.data ? overflow_limit(parameter.half.dtype) : INFINITY;
    TD_UNROLLED
    for (int i = 0; i < TD_MAX_STATES; i++) {
        T limit = i == TD_WEIGHTS ? weight_limit : (T)INFINITY;
        if (i < rule.states && any_overflows(before.of[i], after.of[i], count, limit))
            report(errors, TD_BAD_UPDATE, which, i);
    }
}

template <class T, bool is_trial> struct update : td_update_work {
    static_assert(TD_UPDATE_TILE == LANES);
    __device__ void operator()(int64_t tile) const {
        if (rule->states == 0)
            return;
        stretch part = stretch_of(list, tile, TD_UPDATE_TILE);
        quad<T> gradient = load_quad<T>(list.gradients[part.tensor], part.first, part.count);
        if constexpr (is_trial)
            try_quad(*rule, parameters[part.tensor], part.first, part.count, gradient, errors,
                     first_parameter + part.tensor);
        else
            step_quad(*rule, parameters[part.tensor], part.first, part.count, gradient);
    }
};

/* Ids repeat only under a rule that is linear, for which one step by their rows' sum will do. */
template <class T> struct update_rows : td_update_rows_work {
    __device__ void operator()(int64_t place) const {
        columns own = split_off_quad(place, rows.width);
        if (rule->states > 0 && begins_id(rows, place))
            step_quad(*rule, table, ((int64_t)rows.sorted[place].id * rows.width) + own.first,
                      own.count, fold_id<T>(rows, place, own, {}));
    }
};

template <class T> struct try_rows : td_try_rows_work {
    __device__ void operator()(int64_t row) const {
        columns own = split_off_quad(row, width);
        if (rule->states > 0 && (uint64_t)ids[row] < (uint64_t)height)
            try_quad(*rule, table, (ids[row] * width) + own.first, own.count,
                     load_quad<T>(rows, (row * width) + own.first, own.count), errors, 0);
    }
};

struct check_finite : td_finite_work {
    __device__ void operator()(int64_t tile) const {
        stretch part = stretch_of(list, tile, TD_UPDATE_TILE);
        quad<double> before = {};
        quad<double> after = load_quad<double>(list.gradients[part.tensor], part.first, part.count);
        if (!any_overflows(before, after, part.count))
            return;
        if (old[part.tensor].data)
            before = load_quad<double>(old[part.tensor], part.first, part.count);
        if (any_overflows(before, after, part.count))
            report(errors, TD_BAD_VARIABLE, first_variable + part.tensor, 0);
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_squares(const td_squares_work *work, cudaStream_t stream) {
    return td::for_each_in_teams(td::squares{*work}, work->list.first_tiles[work->list.count],
                                 td::quads_in(TD_NORM_TILE), 1, stream);
}

cudaError_t td_launch_total(const td_total_work *work, cudaStream_t stream) {
    return td::for_each_in_teams(td::total{*work}, 1, work->count, 1, stream);
}

cudaError_t td_launch_rule(const td_rule_work *work, cudaStream_t stream) {
    return td::for_each(td::make_rule{*work}, 1, stream);
}

cudaError_t td_launch_update(const td_update_work *work, cudaStream_t stream) {
    int64_t tiles = work->list.first_tiles[work->list.count];
    return td::in_real_type(work->parameters[0].states[TD_WEIGHTS].dtype, [&](auto zero) {
        if (work->errors.record)
            return td::for_each(td::update<decltype(zero), true>{*work}, tiles, stream);
        return td::for_each(td::update<decltype(zero), false>{*work}, tiles, stream);
    });
}

cudaError_t td_launch_update_rows(const td_update_rows_work *work, cudaStream_t stream) {
    return td::in_real_type(work->table.states[TD_WEIGHTS].dtype, [&](auto zero) {
        return td::for_each(td::update_rows<decltype(zero)>{*work},
                            work->rows.count * td::quads_in(work->rows.width), stream);
    });
}

cudaError_t td_launch_try_rows(const td_try_rows_work *work, cudaStream_t stream) {
    return td::in_real_type(work->table.states[TD_WEIGHTS].dtype, [&](auto zero) {
        return td::for_each(td::try_rows<decltype(zero)>{*work},
                            work->count * td::quads_in(work->width), stream);
    });
}

cudaError_t td_launch_finite(const td_finite_work *work, cudaStream_t stream) {
    return td::for_each(td::check_finite{*work}, work->list.first_tiles[work->list.count], stream);
}
