/* A vector holds neighbouring channels of one pixel. visit_windows walks over the outputs and their
 * channels, and is inlined into each routine together with what that routine does to one window. */
#include "compute/cpu/vector/vision/pool.h"

#include "compute/cpu/vector/vector.h"

#include <math.h>

/* Vectors of channels that share one walk over a window. */
enum { WIDE = 4 };

/* One window, and some of its channels. */
typedef struct {
    td_footprint footprint;
    int64_t stride;    /* between pixels */
    int64_t x, y;      /* where the first channel is in the image's first input, and the output */
    td_interval owned; /* within the image */
    float weight;
} site;

/* `vectors` whole vectors of channels, or if that is 0, the first `lanes` of one. */
typedef struct {
    int vectors, lanes;
} width;

#define FOR_EACH_VECTOR(v, w) TD_UNROLL for (int v = 0; (v) < TD_MAX((w).vectors, 1); (v)++)

TD_INLINE td_vec load(const void *data, int64_t index, int64_t v, width w) {
    const float *from = (const float *)data + index + (v * TD_LANES);
    return w.vectors ? td_vec_load(from) : td_vec_load_part(from, w.lanes);
}

TD_INLINE void store(void *data, int64_t index, int64_t v, width w, td_vec value) {
    float *to = (float *)data + index + (v * TD_LANES);
    if (w.vectors)
        td_vec_store(to, value);
    else
        td_vec_store_part(to, value, w.lanes);
}

TD_INLINE int64_t input_index(const site *at, const td_tap *tap) {
    return at->x + (tap->pixel * at->stride);
}

TD_INLINE bool is_owned(const site *at, const td_tap *tap) {
    return tap->pixel >= at->owned.first && tap->pixel < at->owned.end;
}

/* A NaN sets every bit of the result, which is a NaN too, and one that td_vec_max then keeps. */
TD_INLINE void find_largest(const td_pooling *pooling, const site *at, width w, td_vec *largest) {
    FOR_EACH_VECTOR (v, w) {
        largest[v] = td_vec_splat(-INFINITY);
    }
    TD_FOR_EACH_TAP (tap, &at->footprint) {
        FOR_EACH_VECTOR (v, w) {
            td_vec x = load(pooling->x, input_index(at, &tap), v, w);
            largest[v] = (td_vec)((td_ivec)td_vec_max(x, largest[v]) | td_vec_is_nan(x));
        }
    }
}

TD_INLINE void take_max(const td_pooling *pooling, const site *at, width w) {
    td_vec largest[WIDE];
    find_largest(pooling, at, w, largest);
    FOR_EACH_VECTOR (v, w) {
        store(pooling->result, at->y, v, w, largest[v]);
    }
}

/* A winner is the pixel with a window's largest value. Its int32 number is kept in a float's bits.
 */
TD_INLINE td_vec number_of(int64_t pixel) {
    return (td_vec)((td_ivec){0} + (int32_t)pixel);
}

TD_INLINE void take_winners(const td_pooling *pooling, const site *at, width w) {
    td_vec largest[WIDE], numbers[WIDE];
    FOR_EACH_VECTOR (v, w) {
        largest[v] = td_vec_splat(-INFINITY);
        numbers[v] = number_of(at->footprint.first_pixel);
    }
    TD_FOR_EACH_TAP (tap, &at->footprint) {
        FOR_EACH_VECTOR (v, w) {
            td_vec x = load(pooling->x, input_index(at, &tap), v, w);
            td_ivec loses = (x <= largest[v]) | td_vec_is_nan(largest[v]);
            largest[v] = td_vec_select(loses, largest[v], x);
            numbers[v] = td_vec_select(loses, numbers[v], number_of(tap.pixel));
        }
    }
    FOR_EACH_VECTOR (v, w) {
        store(pooling->result, at->y, v, w, largest[v]);
        store(pooling->winners, at->y, v, w, numbers[v]);
    }
}

TD_INLINE void take_mean(const td_pooling *pooling, const site *at, width w) {
    td_vec sums[WIDE] = {0};
    TD_FOR_EACH_TAP (tap, &at->footprint) {
        FOR_EACH_VECTOR (v, w) {
            sums[v] += load(pooling->x, input_index(at, &tap), v, w);
        }
    }
    FOR_EACH_VECTOR (v, w) {
        store(pooling->result, at->y, v, w, sums[v] * at->weight);
    }
}

TD_INLINE void add_to_input(const td_pooling *pooling, int64_t index, int v, width w,
                            td_vec share) {
    if (pooling->adds)
        share += load(pooling->result, index, v, w);
    store(pooling->result, index, v, w, share);
}

TD_INLINE void spread_max(const td_pooling *pooling, const site *at, width w) {
    td_vec largest[WIDE], unclaimed[WIDE];
    find_largest(pooling, at, w, largest);
    FOR_EACH_VECTOR (v, w) {
        unclaimed[v] = load(pooling->y_gradient, at->y, v, w);
    }
    TD_FOR_EACH_TAP (tap, &at->footprint) {
        int64_t index = input_index(at, &tap);
        FOR_EACH_VECTOR (v, w) {
            td_vec x = load(pooling->x, index, v, w);
            td_ivec wins = (x == largest[v]) | td_vec_is_nan(x);
            if (is_owned(at, &tap))
                add_to_input(pooling, index, v, w, td_vec_keep(wins, unclaimed[v]));
            unclaimed[v] = td_vec_keep(~wins, unclaimed[v]);
        }
    }
}

TD_INLINE void spread_to_winners(const td_pooling *pooling, const site *at, width w) {
    td_vec given[WIDE], numbers[WIDE];
    FOR_EACH_VECTOR (v, w) {
        given[v] = load(pooling->y_gradient, at->y, v, w);
        numbers[v] = load(pooling->winners, at->y, v, w);
    }
    TD_FOR_EACH_TAP (tap, &at->footprint) {
        if (!is_owned(at, &tap))
            continue;
        FOR_EACH_VECTOR (v, w) {
            td_ivec wins = (td_ivec)numbers[v] == (int32_t)tap.pixel;
            add_to_input(pooling, input_index(at, &tap), v, w, td_vec_keep(wins, given[v]));
        }
    }
}

TD_INLINE void spread_mean(const td_pooling *pooling, const site *at, width w) {
    td_vec shares[WIDE];
    FOR_EACH_VECTOR (v, w) {
        shares[v] = load(pooling->y_gradient, at->y, v, w) * at->weight;
    }
    TD_FOR_EACH_TAP (tap, &at->footprint) {
        if (!is_owned(at, &tap))
            continue;
        FOR_EACH_VECTOR (v, w) {
            add_to_input(pooling, input_index(at, &tap), v, w, shares[v]);
        }
    }
}

typedef void window_function(const td_pooling *pooling, const site *at, width w);

TD_INLINE void visit_windows(const td_pooling *shared, int64_t first, int64_t end,
                             td_interval owned, window_function *visit) {
    const td_pooling pooling = *shared; /* a copy, so the compiler knows that no store changes it */
    const td_window *window = &shared->window;
    int64_t channels = pooling.channels, inputs = td_window_inputs(window);
    td_pixel pixel = td_pixel_at(window, first);
    for (int64_t i = first; i < end; i++, td_pixel_advance(window, &pixel, 1)) {
        int64_t image = pixel.image * inputs;
        site at = {
            td_window_footprint(window, pixel.at),    channels, image * channels, i * channels,
            {owned.first - image, owned.end - image}, 1};
        if (pooling.divisor != TD_DIVIDE_BY_ONE)
            at.weight = (float)(1 / td_window_divisor(window, pixel.at, pooling.divisor));
        int64_t left = channels, step = (int64_t)WIDE * TD_LANES;
        for (; left >= step; left -= step, at.x += step, at.y += step)
            visit(&pooling, &at, (width){WIDE});
        for (; left > 0; left -= TD_LANES, at.x += TD_LANES, at.y += TD_LANES)
            visit(&pooling, &at, (width){0, (int)TD_MIN(left, TD_LANES)});
    }
}

static void max(const td_pooling *pooling, int64_t first, int64_t end) {
    visit_windows(pooling, first, end, (td_interval){0}, take_max);
}

static void mean(const td_pooling *pooling, int64_t first, int64_t end) {
    visit_windows(pooling, first, end, (td_interval){0}, take_mean);
}

static void max_gradient(const td_pooling *pooling, int64_t first, int64_t end, td_interval owned) {
    visit_windows(pooling, first, end, owned, spread_max);
}

static void mean_gradient(const td_pooling *pooling, int64_t first, int64_t end,
                          td_interval owned) {
    visit_windows(pooling, first, end, owned, spread_mean);
}

static void find_winners(const td_pooling *pooling, int64_t first, int64_t end) {
    visit_windows(pooling, first, end, (td_interval){0}, take_winners);
}

static void winners_gradient(const td_pooling *pooling, int64_t first, int64_t end,
                             td_interval owned) {
    visit_windows(pooling, first, end, owned, spread_to_winners);
}

const td_pooling_routines TD_VARIANT(td_poolings) = {max,           mean,         max_gradient,
                                                     mean_gradient, find_winners, winners_gradient};
