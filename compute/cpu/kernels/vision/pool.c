/* Pools and their gradients. This file shares their work out among tiles, and has the reference
 * loops; the float32 loops are in compute/cpu/vector/vision/pool.c. */
#include "compute/cpu/vector/vision/pool.h"

#include "compute/core/kernel.h"

#include <math.h>
#include <string.h>

enum { READS_PER_TILE = 1 << 17, MOST_READS_PER_TILE = 1 << 22 };

/* One channel of one output pixel's window. */
typedef struct {
    td_pixel pixel;
    td_footprint footprint;
    int64_t image; /* its first pixel in the batch */
    int64_t channel;
} site;

static site site_of(const td_pooling *pooling, int64_t index) {
    const td_window *window = &pooling->window;
    td_pixel pixel = td_pixel_at(window, index / pooling->channels);
    return (site){pixel, td_window_footprint(window, pixel.at),
                  pixel.image * td_window_inputs(window), index % pooling->channels};
}

static int64_t input_index(const td_pooling *pooling, const site *at, int64_t pixel) {
    return ((at->image + pixel) * pooling->channels) + at->channel;
}

/* The pixel of the image that has the window's largest value, or -1 if it is all padding. */
static int64_t find_winner(const td_pooling *pooling, const site *at, double *largest) {
    const double *x = pooling->x;
    int64_t winner = -1;
    *largest = -INFINITY;
    TD_FOR_EACH_TAP (tap, &at->footprint) {
        double value = x[input_index(pooling, at, tap.pixel)];
        if (winner < 0 || value > *largest || (isnan(value) && !isnan(*largest))) {
            winner = tap.pixel;
            *largest = value;
        }
    }
    return winner;
}

static void max(const td_pooling *pooling, int64_t first, int64_t end) {
    for (int64_t i = first * pooling->channels; i < end * pooling->channels; i++) {
        site at = site_of(pooling, i);
        find_winner(pooling, &at, (double *)pooling->result + i);
    }
}

static int64_t in_column_major_order(const td_window *window, int64_t pixel) {
    int64_t reversed = 0;
    for (int i = TD_WINDOW_AXES - 1; i >= 0; i--) {
        reversed = (reversed * window->axes[i].input) + (pixel % window->axes[i].input);
        pixel /= window->axes[i].input;
    }
    return reversed;
}

static void list_winners(const td_pooling *pooling, int64_t first, int64_t end, bool column_major) {
    int64_t *indices = pooling->result, inputs = td_window_inputs(&pooling->window);
    for (int64_t i = first * pooling->channels; i < end * pooling->channels; i++) {
        site at = site_of(pooling, i);
        double largest;
        int64_t winner = find_winner(pooling, &at, &largest);
        if (winner >= 0 && column_major)
            winner = in_column_major_order(&pooling->window, winner);
        int64_t plane = (at.pixel.image * pooling->channels) + at.channel;
        indices[i] = winner < 0 ? -1 : (plane * inputs) + winner;
    }
}

static void row_major_indices(const td_pooling *pooling, int64_t first, int64_t end) {
    list_winners(pooling, first, end, false);
}

static void column_major_indices(const td_pooling *pooling, int64_t first, int64_t end) {
    list_winners(pooling, first, end, true);
}

static void mean(const td_pooling *pooling, int64_t first, int64_t end) {
    const double *x = pooling->x;
    double *y = pooling->result;
    for (int64_t i = first * pooling->channels; i < end * pooling->channels; i++) {
        site at = site_of(pooling, i);
        double sum = 0;
        TD_FOR_EACH_TAP (tap, &at.footprint) {
            sum += x[input_index(pooling, &at, tap.pixel)];
        }
        y[i] = sum / td_window_divisor(&pooling->window, at.pixel.at, pooling->divisor);
    }
}

static void add_if_owned(const td_pooling *pooling, const site *at, int64_t pixel,
                         td_interval owned, double share) {
    if (pixel >= 0 && at->image + pixel >= owned.first && at->image + pixel < owned.end)
        ((double *)pooling->result)[input_index(pooling, at, pixel)] += share;
}

static void max_gradient(const td_pooling *pooling, int64_t first, int64_t end, td_interval owned) {
    const double *given = pooling->y_gradient;
    for (int64_t i = first * pooling->channels; i < end * pooling->channels; i++) {
        site at = site_of(pooling, i);
        double largest;
        add_if_owned(pooling, &at, find_winner(pooling, &at, &largest), owned, given[i]);
    }
}

static void mean_gradient(const td_pooling *pooling, int64_t first, int64_t end,
                          td_interval owned) {
    const double *given = pooling->y_gradient;
    for (int64_t i = first * pooling->channels; i < end * pooling->channels; i++) {
        site at = site_of(pooling, i);
        double divisor = td_window_divisor(&pooling->window, at.pixel.at, pooling->divisor);
        TD_FOR_EACH_TAP (tap, &at.footprint) {
            add_if_owned(pooling, &at, tap.pixel, owned, given[i] / divisor);
        }
    }
}

/* The reference kernels are the ones that see doubles. */
static const td_pooling_routines *routines_for(td_call *call) {
    static const td_pooling_routines reference = {max, mean, max_gradient, mean_gradient};
    return td_input(call, 0)->dtype == TD_FLOAT64 ? &reference : td_poolings(td_job_isa(call->job));
}

typedef struct {
    td_window window;
    td_divisor divisor; /* of a mean */
    bool column_major;  /* of WindowMaxIndices */
} pool_state;

static td_status prepare_max(td_call *call, void *memory) {
    pool_state *state = memory;
    state->window = td_window_of(call->attrs);
    return TD_OK;
}

static td_status prepare_indices(td_call *call, void *memory) {
    pool_state *state = memory;
    state->window = td_window_of(call->attrs);
    state->column_major = td_attr_int(call->attrs, "storage_order");
    return TD_OK;
}

static td_status prepare_mean(td_call *call, void *memory) {
    pool_state *state = memory;
    state->window = td_window_of(call->attrs);
    state->divisor = (td_divisor)td_attr_int(call->attrs, "divisor");
    return TD_OK;
}

static td_pooling pooling_of(td_call *call) {
    const pool_state *state = call->state;
    td_tensor *result = td_output(call, 0);
    return (td_pooling){.window = state->window,
                        .channels = td_channel_count(&result->shape),
                        .divisor = state->divisor,
                        .result = result->data};
}

/* How many windows make about that many reads. */
static int64_t windows_within(const td_pooling *pooling, int64_t reads) {
    int64_t each = TD_MAX(pooling->channels, TD_MAX_LANES);
    for (int i = 0; i < TD_WINDOW_AXES; i++)
        each *= TD_MIN(pooling->window.axes[i].kernel, pooling->window.axes[i].input);
    return 1 + (reads / (each + pooling->channels));
}

typedef struct {
    td_pooling pooling;
    td_pool_routine *routine;
} pool_work;

static void pool_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const pool_work *work = context;
    work->routine(&work->pooling, first, end);
}

static td_status pool(td_call *call, td_pool_routine *routine) {
    pool_work work = {pooling_of(call), routine};
    work.pooling.x = td_input(call, 0)->data;
    work.pooling.winners = td_output(call, 1) ? td_output(call, 1)->data : NULL;
    return td_parallel_ranges(call->job,
                              td_tensor_count(td_output(call, 0)) / work.pooling.channels,
                              windows_within(&work.pooling, READS_PER_TILE), pool_range, &work);
}

/* Windows overlap, so a tile owns a slab of the input's gradient: some slices along the images'
 * outermost axis. It visits every window that reaches into them, `quota` in each round. */
typedef struct {
    td_pooling pooling;
    td_unpool_routine *routine;
    const td_window_axis *axis;
    int64_t slice_inputs, slice_outputs, pixel_bytes;
    int64_t quota, round;
} unpool_work;

/* The first slice of the batch's outputs whose windows have reached that slice of its inputs, where
 * a window is taken to be at `reach` slices past its start. */
static int64_t first_reaching(const td_window_axis *axis, int64_t image, int64_t slice,
                              int64_t reach) {
    int64_t distance = TD_MAX(0, slice - (image * axis->input) + axis->before - reach);
    return (image * axis->output) + TD_MIN(axis->output, td_divide_up(distance, axis->stride));
}

static void unpool_slab(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const unpool_work *work = context;
    const td_window_axis *axis = work->axis;
    td_interval owned = {first * work->slice_inputs, end * work->slice_inputs};
    if (work->round == 0 && work->pooling.adds)
        memset((char *)work->pooling.result + (owned.first * work->pixel_bytes), 0,
               (size_t)((owned.end - owned.first) * work->pixel_bytes));
    int64_t from = first_reaching(axis, first / axis->input, first, td_window_span(axis) - 1);
    int64_t to = first_reaching(axis, (end - 1) / axis->input, end, 0) * work->slice_outputs;
    from = (from * work->slice_outputs) + (work->round * work->quota);
    if (from < to)
        work->routine(&work->pooling, from, TD_MIN(to, from + work->quota), owned);
}

static bool covers_once(const td_window *window) {
    for (const td_window_axis *axis = window->axes; axis < window->axes + TD_WINDOW_AXES; axis++)
        if (axis->kernel != axis->stride || axis->dilation != 1 ||
            td_window_start(axis, axis->output) < axis->input)
            return false;
    return true;
}

static td_status unpool(td_call *call, td_unpool_routine *routine) {
    const td_tensor *given = td_input(call, 0), *second = td_input(call, 1);
    unpool_work work = {pooling_of(call), routine};
    work.pooling.y_gradient = given->data;
    work.pooling.x = work.pooling.winners = second ? second->data : NULL;
    const td_window *window = &work.pooling.window;
    work.pooling.adds = given->dtype == TD_FLOAT64 || !covers_once(window);
    const td_window_axis *axis = window->axes;
    while (axis < &window->axes[TD_WINDOW_AXES - 1] && axis->input == 1 && axis->output == 1)
        axis++;
    work.axis = axis;
    work.slice_inputs = td_window_inputs(window) / axis->input;
    work.slice_outputs = td_window_outputs(window) / TD_MAX(axis->output, 1);
    work.pixel_bytes = work.pooling.channels * (int64_t)td_dtype_size(given->dtype);
    work.quota = windows_within(&work.pooling, MOST_READS_PER_TILE);

    /* Slabs are thicker than a window, so that none is visited by more than two of them. */
    int64_t batch = given->shape.sizes[0];
    int64_t thickness = TD_MAX(TD_MIN(td_window_span(axis), axis->input),
                               READS_PER_TILE / (work.slice_inputs * work.pixel_bytes));
    int64_t reached = TD_MIN(batch, (thickness / axis->input) + 2) * axis->output;
    if (thickness < axis->input)
        reached = TD_MIN(reached, 2 * (((thickness + td_window_span(axis)) / axis->stride) + 1));
    do {
        TD_TRY(td_parallel_ranges(call->job, batch * axis->input, thickness, unpool_slab, &work));
        work.round++;
    } while (work.round * work.quota < reached * work.slice_outputs);
    return TD_OK;
}

static td_status run_max(td_call *call) {
    return pool(call, routines_for(call)->max);
}

static td_status run_indices(td_call *call) {
    const pool_state *state = call->state;
    return pool(call, state->column_major ? column_major_indices : row_major_indices);
}

static td_status run_mean(td_call *call) {
    return pool(call, routines_for(call)->mean);
}

static td_status run_max_gradient(td_call *call) {
    return unpool(call, routines_for(call)->max_gradient);
}

static td_status run_mean_gradient(td_call *call) {
    return unpool(call, routines_for(call)->mean_gradient);
}

static td_status run_winners(td_call *call) {
    return pool(call, routines_for(call)->winners);
}

static td_status run_winners_gradient(td_call *call) {
    return unpool(call, routines_for(call)->winners_gradient);
}

// clang-format off
#define TUNED(op, run, prepare)                                                                    \
    {op, TD_HALVES | TD_ONLY(TD_FLOAT32), run, .computes_in = TD_FLOAT32,                          \
     TD_PREPARE(prepare, pool_state)}
#define REFERENCE(op, run, prepare)                                                                \
    {op, TD_FLOATS, run, TD_REFERENCE, .computes_in = TD_FLOAT64, TD_PREPARE(prepare, pool_state)}
// clang-format on

static const td_kernel kernels[] = {
    TUNED("WindowMax", run_max, prepare_max),
    REFERENCE("WindowMax", run_max, prepare_max),
    REFERENCE("WindowMaxIndices", run_indices, prepare_indices),
    TUNED("WindowMaxGradient", run_max_gradient, prepare_max),
    REFERENCE("WindowMaxGradient", run_max_gradient, prepare_max),
    {"WindowWinners", TD_ONLY(TD_FLOAT32), run_winners, TD_PREPARE(prepare_max, pool_state)},
    {"WindowWinnersGradient", TD_ONLY(TD_FLOAT32), run_winners_gradient,
     TD_PREPARE(prepare_max, pool_state)},
    TUNED("WindowMean", run_mean, prepare_mean),
    REFERENCE("WindowMean", run_mean, prepare_mean),
    TUNED("WindowMeanGradient", run_mean_gradient, prepare_mean),
    REFERENCE("WindowMeanGradient", run_mean_gradient, prepare_mean),
};
TD_REGISTER_KERNELS(kernels);
