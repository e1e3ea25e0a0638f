/* 3 x 3 convolutions by Winograd's method, which needs 2.25 or 4 times fewer multiplications.
 *
 * The output is cut into squares of 2 x 2 or 4 x 4 pixels, and each is computed in three stages:
 *   1. The input under the square is evaluated at 16 or 36 points, for each channel.
 *   2. At each point, a matrix of [squares, inputs] is multiplied by the filter's matrix of
 *      [inputs, outputs].
 *   3. The square is interpolated from the products at all the points.
 *
 * WinogradFilter evaluates the filter at the same points; a plan does that once for a constant.
 * WinogradFilterGradient evaluates both the input and the output's gradient, sums their products
 * over the squares, and interpolates the filter from the sums. The transforms themselves are in
 * compute/cpu/vector/vision/winograd.c. */
#include "compute/cpu/vector/vision/winograd.h"

#include "compute/core/kernel.h"
#include "compute/cpu/kernels/vision/direct_conv.h"
#include "compute/cpu/vector/gemm32.h"

#include <assert.h>
#include <math.h>

enum {
    TAPS = 9,
    ROW_UNIT = 6, /* the microkernel's */
    MOST_ROWS = 60,
    LARGE_FILTER = 1 << 20,
    MOST_COLUMNS = 64,
    FILTER_ROWS = 64,
    /* In multiply-adds. */
    LEAST_TILE_WORK = 1 << 19,
    MOST_TILE_WORK = 1 << 26,
};

/* What the kernels that read images have in common. */
typedef struct {
    td_window window;
    int64_t side; /* of a square: 2 or 4 */
    int64_t points, squares, inputs, outputs;

    /* Set by each run, in its own copy. */
    td_isa isa;
    const td_winograd_transforms *transforms;
} problem;

static const td_winograd_transforms *transforms_for(td_isa isa, int64_t side) {
    return side == 2 ? &td_winograd(isa)->of_2 : &td_winograd(isa)->of_4;
}

static problem problem_of(td_call *call, const td_shape *y) {
    const td_shape *x = &td_input(call, 0)->shape;
    int64_t side = td_attr_int(call->attrs, "tile");
    td_window window = td_window_of(call->attrs);
    return (problem){.window = window,
                     .side = side,
                     .points = td_winograd_points(side),
                     .squares = x->sizes[0] * td_winograd_squares(&window, side),
                     .inputs = td_channel_count(x),
                     .outputs = td_channel_count(y)};
}

static void choose_transforms(problem *p, const td_job *job) {
    p->isa = td_job_isa(job);
    p->transforms = transforms_for(p->isa, p->side);
}

/* An odd number of cache lines apart, rows and points do not compete for the same sets. */
static td_points points_in(void *memory, int64_t rows, int64_t columns) {
    int64_t lines = td_divide_up(columns, TD_PANEL_WIDTH) | 1;
    return (td_points){memory, lines * TD_PANEL_WIDTH, ((rows * lines) | 1) * TD_PANEL_WIDTH};
}

static int64_t floats_for(const problem *p, int64_t rows, int64_t columns) {
    return p->points * points_in(NULL, rows, columns).point_stride;
}

static td_points from_row(td_points points, int64_t row) {
    points.data += row * points.row_stride;
    return points;
}

static td_squares squares_of(const problem *p, int64_t first, int64_t count, int64_t channels) {
    return (td_squares){.window = &p->window,
                        .first = first,
                        .count = count,
                        .channels = channels,
                        .columns = channels};
}

/* ---- The filter ---- */

typedef struct {
    td_isa isa;
    const td_winograd_transforms *transforms;
    const td_tensor *filter;
    bool transposed;
    int64_t inputs, outputs;
    td_points result;
} filter_work;

static void transform_filter_tile(void *context, int64_t tile, void *scratch) {
    const filter_work *work = context;
    int64_t blocks = td_divide_up(work->inputs, FILTER_ROWS);
    int64_t output = tile / blocks * TD_PANEL_WIDTH, input = tile % blocks * FILTER_ROWS;
    int64_t rows = TD_MIN(FILTER_ROWS, work->inputs - input), count = rows * TD_PANEL_WIDTH;
    const float *filter = work->filter->data;
    td_points to = work->result;
    to.data += (output * work->inputs) + (input * TD_PANEL_WIDTH);
    if (work->filter->format == TD_PANELS_FIRST) {
        work->transforms->from_filter(filter + (output * work->inputs * TAPS) +
                                          (input * TD_PANEL_WIDTH),
                                      work->inputs * TD_PANEL_WIDTH, count, to);
        return;
    }
    int64_t input_stride = work->transposed ? work->outputs * TAPS : TAPS;
    int64_t output_stride = work->transposed ? TAPS : work->inputs * TAPS;
    filter += (input * input_stride) + (output * output_stride);
    for (int64_t tap = 0; tap < TAPS; tap++)
        td_gemm_pack(work->isa, (float *)scratch + (tap * count),
                     filter + (work->transposed ? TAPS - 1 - tap : tap), input_stride,
                     output_stride, rows, TD_MIN(TD_PANEL_WIDTH, work->outputs - output));
    work->transforms->from_filter(scratch, count, count, to);
}

typedef struct {
    int64_t side;
    bool transposed;
} filter_state;

static td_status prepare_filter(td_call *call, void *memory) {
    filter_state *state = memory;
    state->side = td_attr_int(call->attrs, "tile");
    state->transposed = td_attr_int(call->attrs, "transposed");
    return TD_OK;
}

static td_status transform_filter(td_call *call) {
    const filter_state *state = call->state;
    const td_tensor *filter = td_input(call, 0), *result = td_output(call, 0);
    td_isa isa = td_job_isa(call->job);
    filter_work work = {
        .isa = isa,
        .transforms = transforms_for(isa, state->side),
        .filter = filter,
        .transposed = state->transposed,
        .inputs = filter->shape.sizes[state->transposed ? 0 : 1],
        .outputs = filter->shape.sizes[state->transposed ? 1 : 0],
        .result = {result->data, .point_stride = td_shape_product(&result->shape, 1, 4)}};
    return td_parallel(call->job, result->shape.sizes[1] * td_divide_up(work.inputs, FILTER_ROWS),
                       transform_filter_tile, &work);
}

/* It is the format that Convolve asks for, so a plan that uses the same weights in a direct
 * convolution shares the packed copy. */
static td_format filter_format(td_call *call, size_t input) {
    (void)input;
    return td_attr_int(call->attrs, "transposed") ? TD_PLAIN : TD_PANELS_FIRST;
}

/* ---- The convolution ---- */

/* A tile takes some squares and some output channels all the way, within its own caches. Where two
 * have the same squares, evaluating them twice costs less than passing them between cores. */
typedef struct {
    problem problem;
    const float *x, *filter;
    float *y;
    td_epilogue epilogue;
    int64_t row_tiles, column_tiles, columns;
    atomic_bool met_non_finite;
} convolution;

/* A NaN or an infinity in any input channel reaches every column, so the first one tells. */
static bool are_finite(td_points products, int64_t points, int64_t rows) {
    for (int64_t point = 0; point < points; point++)
        for (int64_t row = 0; row < rows; row++)
            if (!isfinite(from_row(products, row).data[point * products.point_stride]))
                return false;
    return true;
}

static void multiply_and_interpolate(convolution *c, td_points evaluated, td_squares squares,
                                     void *scratch) {
    const problem *p = &c->problem;
    td_points products = points_in(scratch, squares.count, squares.columns);
    int64_t point_stride = p->inputs * td_round_up(p->outputs, TD_PANEL_WIDTH);
    td_gemm_block block = {.rows = squares.count,
                           .columns = td_round_up(squares.columns, TD_PANEL_WIDTH),
                           .depth = p->inputs,
                           .a_row_stride = evaluated.row_stride,
                           .a_depth_stride = 1,
                           .b_panel_stride = p->inputs * TD_PANEL_WIDTH,
                           .b_is_cold = true,
                           .c_row_stride = products.row_stride};
    for (int64_t point = 0; point < p->points; point++) {
        block.a = evaluated.data + (point * evaluated.point_stride);
        block.b = c->filter + (point * point_stride) + (squares.first_channel * p->inputs);
        block.b_next = point + 1 < p->points ? block.b + point_stride : NULL;
        block.c = products.data + (point * products.point_stride);
        td_gemm_run_block(p->isa, &block);
    }
    if (squares.first_channel == 0 && !are_finite(products, p->points, squares.count))
        c->met_non_finite = true;
    p->transforms->to_output(&squares, products, &c->epilogue, c->y);
}

/* Rows are cut at whole strips of the microkernel. */
static int64_t first_square(const convolution *c, int64_t row_tile) {
    int64_t strips = td_divide_up(c->problem.squares, ROW_UNIT);
    int64_t strip = (strips / c->row_tiles * row_tile) +
                    TD_MAX(0, row_tile - c->row_tiles + (strips % c->row_tiles));
    return TD_MIN(strip * ROW_UNIT, c->problem.squares);
}

static void convolve_tile(void *context, int64_t tile, void *scratch) {
    convolution *c = context;
    const problem *p = &c->problem;
    int64_t first = first_square(c, tile % c->row_tiles);
    int64_t count = first_square(c, (tile % c->row_tiles) + 1) - first;
    td_squares squares = squares_of(p, first, count, p->inputs);
    td_points evaluated = points_in(scratch, count, p->inputs);
    assert(floats_for(p, count, p->inputs) + floats_for(p, count, MOST_COLUMNS) <=
           (int64_t)(TD_SCRATCH_BYTES / sizeof(float)));
    p->transforms->from_input(&squares, c->x, evaluated);
    int64_t channel = tile / c->row_tiles * c->columns;
    for (int64_t end = TD_MIN(channel + c->columns, p->outputs); channel < end;
         channel += MOST_COLUMNS) {
        squares = squares_of(p, first, count, p->outputs);
        squares.first_channel = channel;
        squares.columns = TD_MIN(MOST_COLUMNS, end - channel);
        multiply_and_interpolate(c, evaluated, squares,
                                 evaluated.data + floats_for(p, count, p->inputs));
    }
}

/* Each tile reads the whole filter. A large one comes from memory, so tiles then take more squares.
 * A small one stays in the caches, and fewer squares leave it room there. */
static void choose_tiles(convolution *c, int64_t threads) {
    const problem *p = &c->problem;
    int64_t filter = p->points * p->inputs * p->outputs,
            strips = td_divide_up(p->squares, ROW_UNIT);
    int64_t rows = TD_MIN(filter > LARGE_FILTER ? MOST_ROWS : MOST_ROWS / 2,
                          td_winograd_block(p->points, p->inputs));
    c->row_tiles = td_divide_up(strips, rows / ROW_UNIT);
    if (c->row_tiles > 1 && td_round_up(c->row_tiles, threads) * 3 <= strips)
        c->row_tiles = td_round_up(c->row_tiles, threads);
    int64_t work = td_divide_up(p->squares, c->row_tiles) * filter;
    int64_t column_tiles = td_divide_up(work, MOST_TILE_WORK);
    while (c->row_tiles * column_tiles < 4 * threads &&
           c->row_tiles * column_tiles % threads != 0 && work / column_tiles > LEAST_TILE_WORK)
        column_tiles++;
    c->columns = td_round_up(td_divide_up(p->outputs, column_tiles), TD_PANEL_WIDTH);
    c->column_tiles = td_divide_up(p->outputs, c->columns);
}

typedef struct {
    problem problem;
    td_activation activation;
    bool transposed; /* the original filter is that of the convolution whose gradient this is */
} convolve_state;

static td_status prepare_convolve(td_call *call, void *memory) {
    convolve_state *state = memory;
    state->problem = problem_of(call, &td_output(call, 0)->shape);
    state->activation = td_activation_read(call->attrs);
    state->transposed = td_attr_int(call->attrs, "transposed");
    return TD_OK;
}

static td_conv direct_form(td_call *call) {
    const convolve_state *state = call->state;
    return (td_conv){.window = state->problem.window,
                     .batch = td_input(call, TD_CONV_X)->shape.sizes[0],
                     .groups = 1,
                     .inputs = state->problem.inputs,
                     .outputs = state->problem.outputs};
}

static size_t convolve_workspace(td_call *call) {
    td_conv conv = direct_form(call);
    return td_filter_workspace(&conv, td_input(call, TD_WINOGRAD_ORIGINAL));
}

static td_format convolve_format(td_call *call, size_t input) {
    return input == TD_WINOGRAD_ORIGINAL ? filter_format(call, input) : TD_PLAIN;
}

static td_status convolve_directly(td_call *call, const convolution *c, const td_tensor *filter) {
    const convolve_state *state = call->state;
    td_convolution direct = {.conv = direct_form(call),
                             .x = c->x,
                             .packed_filter = call->workspace,
                             .y = c->y,
                             .epilogue = c->epilogue};
    if (state->transposed) {
        /* Its channels are swapped, and its taps are read from the last to the first. */
        td_filter turned = {.first = (const float *)filter->data + TAPS - 1,
                            .input_stride = c->problem.outputs * TAPS,
                            .output_stride = TAPS,
                            .tap_strides = {0, -3, -1}};
        TD_TRY(td_filter_pack(call->job, &direct.conv, &turned, call->workspace));
    } else {
        TD_TRY(td_filter_in_panels(call->job, &direct.conv, filter, call->workspace,
                                   &direct.packed_filter));
    }
    return td_convolve(call->job, &direct);
}

/* The method mixes all the pixels of a square, so it would spread a NaN or an infinity to outputs
 * whose window does not hold it. Such an input is convolved again, the direct way. */
static td_status convolve(td_call *call) {
    const td_tensor *original = td_input(call, TD_WINOGRAD_ORIGINAL);
    const convolve_state *state = call->state;
    convolution c = {.problem = state->problem,
                     .x = td_input(call, TD_CONV_X)->data,
                     .filter = td_input(call, TD_CONV_FILTER)->data,
                     .y = td_output(call, 0)->data,
                     .epilogue = td_conv_epilogue(call, state->activation)};
    choose_transforms(&c.problem, call->job);
    choose_tiles(&c, td_pool_threads(call->job->pool));
    TD_TRY(td_parallel(call->job, c.row_tiles * c.column_tiles, convolve_tile, &c));
    return c.met_non_finite ? convolve_directly(call, &c, original) : TD_OK;
}

/* ---- The filter's gradient ---- */

/* Each round evaluates the input and the output's gradient for some squares, and adds their
 * products to an [inputs, outputs] matrix at each point. The workers share each round, unless the
 * matrices are small: then there are several parts, each with its own sums and its own rounds. */
typedef struct {
    problem problem;
    int64_t parts, rows, inputs_per_tile;

    /* Set by each run, in its own copy. */
    const float *x, *y_gradient;
    float *result;
    int64_t first, count; /* the squares of this round */
    bool accumulates;
    td_points inputs, outputs, sums;
} correlation;

enum { FEW_CHANNELS = 128, PARTS = 8, OWN_ROWS = 32, OWN_ROUNDS = 8, SHARED_ROWS = 128 };

static td_status prepare_correlation(td_call *call, void *memory) {
    correlation *state = memory;
    state->problem = problem_of(call, &td_input(call, 1)->shape);
    const problem *p = &state->problem;
    bool has_parts =
        p->inputs + p->outputs <= FEW_CHANNELS && p->squares >= (int64_t)PARTS * OWN_ROWS;
    state->parts = has_parts ? PARTS : 1;
    state->rows = has_parts ? OWN_ROWS : td_even_part(p->squares, SHARED_ROWS, 1);
    state->inputs_per_tile = td_even_part(p->inputs, 96, ROW_UNIT);
    return TD_OK;
}

static int64_t sum_floats(const correlation *c) {
    return floats_for(&c->problem, c->problem.inputs, c->problem.outputs);
}

static size_t correlate_workspace(td_call *call) {
    const correlation *c = call->state;
    int64_t round = floats_for(&c->problem, c->rows, c->problem.inputs) +
                    floats_for(&c->problem, c->rows, c->problem.outputs);
    return sizeof(float) * (size_t)((c->parts * sum_floats(c)) + (c->parts > 1 ? 0 : round));
}

static void place_round(correlation *c, float *memory) {
    c->inputs = points_in(memory, c->rows, c->problem.inputs);
    c->outputs = points_in(memory + floats_for(&c->problem, c->rows, c->problem.inputs), c->rows,
                           c->problem.outputs);
}

static int64_t product_tiles(const correlation *c) {
    return c->problem.points * td_divide_up(c->problem.inputs, c->inputs_per_tile);
}

static void evaluate_both(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const correlation *c = context;
    td_squares squares = squares_of(&c->problem, c->first + first, end - first, c->problem.inputs);
    c->problem.transforms->from_input(&squares, c->x, from_row(c->inputs, first));
    squares = squares_of(&c->problem, c->first + first, end - first, c->problem.outputs);
    c->problem.transforms->from_output(&squares, c->y_gradient, from_row(c->outputs, first));
}

static void add_products(void *context, int64_t tile, void *scratch) {
    (void)scratch;
    const correlation *c = context;
    int64_t blocks = td_divide_up(c->problem.inputs, c->inputs_per_tile);
    int64_t point = tile / blocks, input = tile % blocks * c->inputs_per_tile;
    td_gemm_block block = {.rows = TD_MIN(c->inputs_per_tile, c->problem.inputs - input),
                           .columns = c->problem.outputs,
                           .depth = c->count,
                           .a = c->inputs.data + (point * c->inputs.point_stride) + input,
                           .a_row_stride = 1,
                           .a_depth_stride = c->inputs.row_stride,
                           .b = c->outputs.data + (point * c->outputs.point_stride),
                           .b_panel_stride = TD_PANEL_WIDTH,
                           .b_row_stride = c->outputs.row_stride,
                           .c = from_row(c->sums, input).data + (point * c->sums.point_stride),
                           .c_row_stride = c->sums.row_stride,
                           .accumulate = c->accumulates};
    td_gemm_run_block(c->problem.isa, &block);
}

/* `context` says which squares the parts are to share out. */
static void correlate_part(void *context, int64_t part, void *scratch) {
    correlation c = *(const correlation *)context;
    int64_t end = c.first + (c.count * (part + 1) / c.parts);
    c.sums.data += part * sum_floats(&c);
    place_round(&c, scratch);
    for (c.first += c.count * part / c.parts; c.first < end; c.first += c.count) {
        c.count = td_even_part(end - c.first, c.rows, 1);
        evaluate_both(&c, 0, c.count, NULL);
        for (int64_t tile = 0; tile < product_tiles(&c); tile++)
            add_products(&c, tile, NULL);
        c.accumulates = true;
    }
}

static void add_part(float *restrict taps, const float *restrict more) {
    for (int i = 0; i < TAPS * MOST_COLUMNS; i++)
        taps[i] += more[i];
}

static void interpolate_filters(void *context, int64_t first, int64_t end, void *scratch) {
    const correlation *c = context;
    for (int64_t output = 0; output < c->problem.outputs; output += MOST_COLUMNS) {
        int64_t count = TD_MIN(MOST_COLUMNS, c->problem.outputs - output);
        float *taps = scratch, more[TAPS * MOST_COLUMNS] = {0};
        for (int64_t input = first; input < end; input++, taps += TD_COUNT_OF(more)) {
            td_points from = from_row(c->sums, input);
            from.data += output;
            c->problem.transforms->to_filter(from, count, taps, MOST_COLUMNS);
            for (int64_t part = 1; part < c->parts; part++) {
                from.data += sum_floats(c);
                c->problem.transforms->to_filter(from, count, more, MOST_COLUMNS);
                add_part(taps, more);
            }
        }
        td_gemm_loops(c->problem.isa)
            ->gather(c->result + (((output * c->problem.inputs) + first) * TAPS),
                     c->problem.inputs * TAPS, scratch, 1, MOST_COLUMNS, count,
                     (end - first) * TAPS);
    }
}

static td_status correlate_next(td_job *job, correlation *c) {
    const problem *p = &c->problem;
    if (c->parts > 1) {
        c->count = TD_MIN(c->parts * c->rows * OWN_ROUNDS, p->squares - c->first);
        return td_parallel(job, c->parts, correlate_part, c);
    }
    c->count = TD_MIN(c->rows, p->squares - c->first);
    place_round(c, c->sums.data + sum_floats(c));
    int64_t grain = 1 + (LEAST_TILE_WORK / (8 * p->points * (p->inputs + p->outputs)));
    TD_TRY(td_parallel_ranges(job, c->count, grain, evaluate_both, c));
    return td_parallel(job, product_tiles(c), add_products, c);
}

static td_status correlate(td_call *call) {
    correlation c = *(const correlation *)call->state;
    choose_transforms(&c.problem, call->job);
    c.x = td_input(call, 0)->data;
    c.y_gradient = td_input(call, 1)->data;
    c.result = td_output(call, 0)->data;
    c.sums = points_in(call->workspace, c.problem.inputs, c.problem.outputs);
    for (; c.first < c.problem.squares; c.first += c.count, c.accumulates = true) {
        TD_TRY(correlate_next(call->job, &c));
        TD_TRY(td_job_poll(call->job));
    }
    return td_parallel_ranges(call->job, c.problem.inputs, TD_PANEL_WIDTH, interpolate_filters, &c);
}

static const td_kernel kernels[] = {
    {"WinogradFilter", TD_ONLY(TD_FLOAT32), transform_filter, .format = filter_format,
     TD_PREPARE(prepare_filter, filter_state)},
    {"WinogradConvolve", TD_ONLY(TD_FLOAT32), convolve, .format = convolve_format,
     TD_PREPARE(prepare_convolve, convolve_state), .workspace = convolve_workspace},
    {"WinogradFilterGradient", TD_ONLY(TD_FLOAT32), correlate,
     TD_PREPARE(prepare_correlation, correlation), .workspace = correlate_workspace},
};
TD_REGISTER_KERNELS(kernels);
