/* Checks and applies gradients. Each kernel takes tensors of any float dtypes together: float32
 * goes through the vector loops, and the rest through plain loops over double. */
#include "compute/cpu/vector/optimizer.h"

#include "compute/core/kernel.h"
#include "compute/core/rounding.h"

#include <math.h>
#include <string.h>

#define TILE_ELEMENTS ((int64_t)16384)

static void *element_at(const td_tensor *tensor, int64_t index) {
    return (char *)tensor->data + ((size_t)index * td_dtype_size(tensor->dtype));
}

/* A list of gradients, cut into tiles so that one parallel loop covers them all. */
typedef struct {
    td_tensor *const *gradients;
    size_t count;
    int64_t *first_tiles; /* of each gradient, and then the number of tiles */
} tiling;

typedef struct {
    size_t gradient;
    int64_t first, count;
} stretch;

static int64_t tiles_of(const td_tensor *tensor) {
    return td_divide_up(td_tensor_count(tensor), TILE_ELEMENTS);
}

static tiling cut_into_tiles(td_call *call, size_t first, size_t count) {
    int64_t *first_tiles = call->workspace;
    first_tiles[0] = 0;
    for (size_t i = 0; i < count; i++)
        first_tiles[i + 1] = first_tiles[i] + tiles_of(td_input(call, first + i));
    return (tiling){call->inputs + first, count, first_tiles};
}

static stretch stretch_of(const tiling *tiles, int64_t tile) {
    size_t low = 0;
    for (size_t high = tiles->count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(tiles->first_tiles[middle] <= tile ? &low : &high) = middle;
    }
    int64_t first = (tile - tiles->first_tiles[low]) * TILE_ELEMENTS;
    int64_t left = td_tensor_count(tiles->gradients[low]) - first;
    return (stretch){low, first, TD_MIN(left, TILE_ELEMENTS)};
}

static size_t tiling_workspace(td_call *call) {
    return (call->input_count + 1) * sizeof(int64_t);
}

typedef struct {
    const td_optimizer_routines *loops;
    tiling tiles;
    double *sums; /* by tile */
} norm_work;

static void norm_tile(void *context, int64_t tile, void *scratch) {
    const norm_work *work = context;
    stretch part = stretch_of(&work->tiles, tile);
    const td_tensor *gradient = work->tiles.gradients[part.gradient];
    const void *data = element_at(gradient, part.first);
    double sum = NAN;
    if (gradient->dtype == TD_FLOAT32)
        sum = work->loops->sum_of_squares(data, part.count);
    /* The squares of finite float32 numbers may overflow too, but not in double. */
    if (!isfinite(sum)) {
        double *wide = scratch;
        td_convert(wide, TD_FLOAT64, data, gradient->dtype, (size_t)part.count);
        sum = 0;
        for (int64_t i = 0; i < part.count; i++)
            sum += wide[i] * wide[i];
    }
    work->sums[tile] = sum;
}

static size_t norm_workspace(td_call *call) {
    int64_t tiles = 0;
    for (size_t i = 1; i < call->input_count; i++)
        tiles += tiles_of(td_input(call, i));
    return tiling_workspace(call) + ((size_t)tiles * sizeof(double));
}

static td_status gradient_norm(td_call *call) {
    double loss = td_tensor_double(td_input(call, 0), 0);
    if (!isfinite(loss))
        return TD_REFUSE(call, "the loss is not finite (%g), so the step was not taken", loss);
    norm_work work = {.loops = td_optimizer_loops(td_job_isa(call->job)),
                      .tiles = cut_into_tiles(call, 1, call->input_count - 1),
                      .sums = (void *)((char *)call->workspace + tiling_workspace(call))};
    const int64_t *first_tiles = work.tiles.first_tiles;
    TD_TRY(td_parallel(call->job, first_tiles[work.tiles.count], norm_tile, &work));
    double total = 0;
    for (size_t i = 0; i < work.tiles.count; i++) {
        for (int64_t tile = first_tiles[i]; tile < first_tiles[i + 1]; tile++)
            total += work.sums[tile];
        if (!isfinite(total))
            return TD_REFUSE(call, "the gradient of '%s' is not finite, so the step was not taken",
                             td_attr_strings(call->attrs, "names").items[i]);
    }
    *(double *)td_output(call, 0)->data = sqrt(total);
    return TD_OK;
}

static void update_doubles(const td_update_rule *rule, double *const *states,
                           const double *gradient, int64_t count) {
    double *w = states[TD_WEIGHTS], *m = states[TD_FIRST_MOMENT], *v = states[TD_SECOND_MOMENT];
    for (int64_t i = 0; i < count; i++) {
        double g = (rule->scale * gradient[i]) + (rule->decay != 0 ? rule->decay * w[i] : 0);
        double direction = g;
        if (rule->states > TD_FIRST_MOMENT) {
            m[i] = (rule->first_keep * m[i]) + (rule->first_gain * g);
            direction = rule->nesterov ? g + (rule->first_keep * m[i]) : m[i];
        }
        if (rule->states > TD_SECOND_MOMENT) {
            double square = v[i] = (rule->second_keep * v[i]) + ((1 - rule->second_keep) * g * g);
            if (rule->states > TD_PEAK_MOMENT)
                square = states[TD_PEAK_MOMENT][i] = fmax(states[TD_PEAK_MOMENT][i], square);
            direction /= (rule->root_gain * sqrt(square)) + rule->epsilon;
        }
        w[i] = (rule->shrink * w[i]) - (rule->rate * direction);
    }
}

typedef struct {
    const td_call *call;
    const td_optimizer_routines *loops;
    td_update_rule rule;
    tiling tiles;   /* of dense gradients */
    int64_t shares; /* of a table: a power of 2 */
} update_work;

static void update_converted(const td_update_rule *rule, td_tensor *const *states,
                             const td_tensor *gradient, td_update_run run, int64_t length,
                             double *scratch) {
    size_t count = (size_t)length;
    double *wide[TD_MAX_STATES];
    for (int i = 0; i < TD_MAX_STATES; i++)
        wide[i] = scratch + ((i + 1) * TILE_ELEMENTS);
    td_convert(scratch, TD_FLOAT64, element_at(gradient, run.gradient), gradient->dtype, count);
    for (int i = 0; i < rule->states; i++)
        td_convert(wide[i], TD_FLOAT64, element_at(states[i], run.state), states[i]->dtype, count);
    update_doubles(rule, wide, scratch, length);
    for (int i = 0; i < rule->states; i++)
        td_convert(element_at(states[i], run.state), states[i]->dtype, wide[i], TD_FLOAT64, count);
}

static void update_runs(const update_work *work, td_tensor *const *states,
                        const td_tensor *gradient, const td_update_run *runs, int64_t count,
                        int64_t length, void *scratch) {
    if (states[TD_WEIGHTS]->dtype == TD_FLOAT32 && gradient->dtype == TD_FLOAT32) {
        float *data[TD_MAX_STATES];
        for (int i = 0; i < work->rule.states; i++)
            data[i] = states[i]->data;
        work->loops->update(&work->rule, data, gradient->data, runs, count, length);
        return;
    }
    for (const td_update_run *run = runs; run < runs + count; run++)
        for (int64_t at = 0; at < length; at += TILE_ELEMENTS)
            update_converted(&work->rule, states, gradient,
                             (td_update_run){run->state + at, run->gradient + at},
                             TD_MIN(length - at, TILE_ELEMENTS), scratch);
}

/* Leaves each state in its output, to be updated there, and says whether there is a step to take.
 */
static td_status begin_update(td_call *call, update_work *work, bool *due) {
    for (size_t i = 0; i < call->output_count; i++) {
        const td_tensor *state = td_input(call, i);
        void *updated = td_output(call, i)->data;
        if (updated != state->data)
            TD_TRY(td_parallel_copy(call->job, updated, state->data, td_tensor_bytes(state)));
    }
    size_t factors = call->input_count - TD_FACTOR_COUNT;
    double learning_rate = td_tensor_double(td_input(call, factors + TD_LEARNING_RATE), 0);
    double scale = td_tensor_double(td_input(call, factors + TD_GRADIENT_SCALE), 0);
    int64_t step = td_tensor_int(td_input(call, factors + TD_STEP_NUMBER), 0);
    td_update_settings settings = td_update_settings_of(call);
    *due = step > 0;
    *work =
        (update_work){.call = call,
                      .loops = td_optimizer_loops(td_job_isa(call->job)),
                      .rule = td_update_rule_for(&settings, learning_rate, scale, TD_MAX(step, 1))};
    return TD_OK;
}

static void update_tile(void *context, int64_t tile, void *scratch) {
    const update_work *work = context;
    stretch part = stretch_of(&work->tiles, tile);
    td_tensor *const *states = work->call->outputs + (part.gradient * (size_t)work->rule.states);
    update_runs(work, states, work->tiles.gradients[part.gradient],
                &(td_update_run){part.first, part.first}, 1, part.count, scratch);
}

static td_status update(td_call *call) {
    update_work work;
    bool due = false;
    TD_TRY(begin_update(call, &work, &due));
    size_t parameters = call->output_count / (size_t)work.rule.states;
    work.tiles = cut_into_tiles(call, call->output_count, parameters);
    return td_parallel(call->job, due ? work.tiles.first_tiles[parameters] : 0, update_tile, &work);
}

static int64_t row_width(const td_tensor *rows) {
    return td_shape_product(&rows->shape, 1, rows->shape.rank);
}

/* Each share of the table takes its own rows, in the order given, so ids may repeat. */
static void update_share(void *context, int64_t share, void *scratch) {
    enum { BATCH = 1024, NEIGHBOURS = 16 };
    const update_work *work = context;
    const td_call *call = work->call;
    const td_tensor *rows = call->inputs[call->output_count + 1];
    const int64_t *ids = call->inputs[call->output_count]->data;
    int64_t width = row_width(rows), end = rows->shape.sizes[0];
    td_update_run runs[BATCH];
    for (int64_t row = 0; row < end && ids[row] >= 0;) {
        int64_t count = 0;
        for (; row < end && ids[row] >= 0 && count < BATCH; row++) {
            runs[count] = (td_update_run){ids[row] * width, row * width};
            count += ((ids[row] / NEIGHBOURS) & (work->shares - 1)) == share;
        }
        update_runs(work, call->outputs, rows, runs, count, width, scratch);
    }
}

static td_status update_rows(td_call *call) {
    enum { MOST_SHARES = 64 };
    update_work work;
    bool due = false;
    TD_TRY(begin_update(call, &work, &due));
    int64_t rows = td_tensor_count(td_input(call, call->output_count));
    int64_t elements = rows * row_width(td_input(call, call->output_count + 1));
    /* Every share reads all the ids, so there are no more than the threads can use. */
    int64_t most =
        TD_MIN(TD_MIN(td_pool_threads(call->job->pool), MOST_SHARES), elements / TILE_ELEMENTS);
    for (work.shares = 1; work.shares < most;)
        work.shares *= 2;
    return td_parallel(call->job, due ? work.shares : 0, update_share, &work);
}

typedef struct {
    int64_t id, row;
} placed_row;

typedef struct {
    const td_tensor *rows;
    td_tensor *merged;
    const placed_row *sorted;
    const int64_t *starts; /* in `sorted`, of each merged row and of the end */
} merge_work;

/* A radix sort, whose stability fixes the order in which rows are added. The result is in `items`
 * or in `spare`. */
static td_status sort_by_id(td_job *job, placed_row *items, placed_row *spare, int64_t count,
                            const placed_row **sorted) {
    enum { DIGIT_BITS = 10, DIGITS = 1 << DIGIT_BITS };
    int64_t used_bits = 0;
    for (int64_t i = 0; i < count; i++)
        used_bits |= items[i].id;
    for (int shift = 0; used_bits >> shift > 0; shift += DIGIT_BITS) {
        int64_t places[DIGITS + 1] = {0};
        for (int64_t i = 0; i < count; i++)
            places[((items[i].id >> shift) & (DIGITS - 1)) + 1]++;
        for (int digit = 0; digit < DIGITS; digit++)
            places[digit + 1] += places[digit];
        for (int64_t i = 0; i < count; i++)
            spare[places[(items[i].id >> shift) & (DIGITS - 1)]++] = items[i];
        placed_row *filled = spare;
        spare = items;
        items = filled;
        TD_TRY(td_job_poll(job));
    }
    *sorted = items;
    return TD_OK;
}

static void add_elements(td_dtype dtype, void *restrict to, const void *restrict from,
                         int64_t count) {
    if (dtype == TD_FLOAT32)
        for (int64_t i = 0; i < count; i++)
            ((float *)to)[i] += ((const float *)from)[i];
    else
        for (int64_t i = 0; i < count; i++)
            ((double *)to)[i] += ((const double *)from)[i];
}

static void merge_row_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    enum { ROWS_AHEAD = 12 };
    const merge_work *work = context;
    const char *rows = work->rows->data;
    int64_t width = row_width(work->rows), count = work->rows->shape.sizes[0];
    size_t bytes = (size_t)width * td_dtype_size(work->rows->dtype);
    for (int64_t row = first; row < end; row++) {
        char *sum = (char *)work->merged->data + ((size_t)row * bytes);
        int64_t at = work->starts[row], stop = work->starts[row + 1];
        if (at + ROWS_AHEAD < count)
            __builtin_prefetch(rows + ((size_t)work->sorted[at + ROWS_AHEAD].row * bytes));
        if (at == stop)
            memset(sum, 0, bytes);
        else
            memcpy(sum, rows + ((size_t)work->sorted[at++].row * bytes), bytes);
        for (; at < stop; at++)
            add_elements(work->rows->dtype, sum, rows + ((size_t)work->sorted[at].row * bytes),
                         width);
    }
}

static size_t merge_workspace(td_call *call) {
    size_t count = (size_t)td_tensor_count(td_input(call, 0));
    return (2 * count * sizeof(placed_row)) + ((count + 1) * sizeof(int64_t));
}

static td_status merge_rows(td_call *call) {
    const int64_t *ids = td_input(call, 0)->data;
    int64_t count = td_tensor_count(td_input(call, 0));
    placed_row *items = call->workspace;
    int64_t *starts = (int64_t *)(items + (2 * count)), *merged_ids = td_output(call, 0)->data;
    merge_work work = {.rows = td_input(call, 1), .merged = td_output(call, 1), .starts = starts};
    for (int64_t i = 0; i < count; i++)
        items[i] = (placed_row){ids[i], i};
    TD_TRY(sort_by_id(call->job, items, items + count, count, &work.sorted));
    for (int64_t row = 0, at = 0; row < count; row++) {
        starts[row] = at;
        merged_ids[row] = at < count ? work.sorted[at].id : -1;
        while (at < count && work.sorted[at].id == merged_ids[row])
            at++;
    }
    starts[count] = count;
    int64_t grain = TD_MAX(TILE_ELEMENTS / TD_MAX(row_width(work.rows), 16), 1);
    return td_parallel_ranges(call->job, count, grain, merge_row_range, &work);
}

static const td_kernel kernels[] = {
    {"GradientNorm", TD_ONLY(TD_FLOAT64), gradient_norm, .workspace = norm_workspace},
    {"MergeRows", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64), merge_rows,
     .workspace = merge_workspace},
    {"OptimizerUpdate", TD_ONLY(TD_FLOAT64), update, .workspace = tiling_workspace},
    {"OptimizerUpdateRows", TD_ONLY(TD_FLOAT64), update_rows},
};
TD_REGISTER_KERNELS(kernels);
