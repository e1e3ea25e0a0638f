/* The kernels of Winograd's method; see compute/cpu/vector/winograd.h. */
#include "compute/cpu/vector/winograd.h"

#include "compute/core/kernel.h"
#include "compute/cpu/convolution.h"
#include "compute/cpu/vector/gemm.h"

enum {
    TAPS = 9,
    ROW_UNIT = 6, /* the microkernel's */
    /* How many squares a tile takes by itself, and how many a round has. */
    OWN_ROWS = 24,
    SHARED_ROWS = 72,
    GRADIENT_ROWS = 128,
    MOST_COLUMNS = 64,
    FILTER_ROWS = 64,
    /* In multiply-adds. */
    LEAST_TILE_WORK = 1 << 19,
    MOST_TILE_WORK = 1 << 26,
};

/* What the kernels that read images have in common. */
typedef struct {
    td_isa isa;
    const td_winograd_transforms *transforms;
    td_window window;
    int64_t points, squares, inputs, outputs;
} problem;

static const td_winograd_transforms *transforms_of(const td_call *call) {
    const td_winograd_routines *routines = td_winograd(td_job_isa(call->job));
    return td_attr_int(call->attrs, "tile") == 2 ? &routines->of_2 : &routines->of_4;
}

static problem problem_of(td_call *call, const td_shape *y) {
    const td_shape *x = &td_input(call, 0)->shape;
    int64_t tile = td_attr_int(call->attrs, "tile");
    td_window window = td_window_of(call->attrs);
    return (problem){td_job_isa(call->job),
                     transforms_of(call),
                     window,
                     td_winograd_points(tile),
                     x->sizes[0] * td_winograd_squares(&window, tile),
                     td_channel_count(x),
                     td_channel_count(y)};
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
    return (td_squares){&p->window, first, count, channels, 0, channels};
}

/* How many squares' transforms make a tile. */
static int64_t transform_grain(const problem *p, int64_t channels) {
    return 1 + (LEAST_TILE_WORK / (8 * p->points * channels));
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
    if (work->filter->layout == TD_PANELS_FIRST) {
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

static td_status transform_filter(td_call *call) {
    const td_tensor *filter = td_input(call, 0), *result = td_output(call, 0);
    bool transposed = td_attr_int(call->attrs, "transposed");
    filter_work work = {td_job_isa(call->job),
                        transforms_of(call),
                        filter,
                        transposed,
                        filter->shape.sizes[!transposed],
                        filter->shape.sizes[transposed],
                        {result->data, .point_stride = td_shape_product(&result->shape, 1, 4)}};
    return td_parallel(call->job, result->shape.sizes[1] * td_divide_up(work.inputs, FILTER_ROWS),
                       transform_filter_tile, &work);
}

/* The one that Convolve asks for, since other plans may use the same weights directly. */
static td_layout filter_layout(td_call *call, size_t input) {
    (void)input;
    return td_attr_int(call->attrs, "transposed") ? TD_PLAIN : TD_PANELS_FIRST;
}

/* ---- The convolution ---- */

/* With many squares, each tile takes a few of them all the way, within its own cache. With few,
 * or a large filter, a round's squares are first transformed for all to share, and then each tile
 * takes some of the output channels, so that the filter is read once a round. */
typedef struct {
    problem p;
    const float *x, *filter;
    float *y;
    td_epilogue epilogue;
    bool shares;
    int64_t rows;         /* squares in a tile, or in a round */
    int64_t columns;      /* output channels that are multiplied before they are interpolated */
    int64_t first, count; /* the squares of this round */
    td_points shared;
} convolution;

static convolution convolution_of(td_call *call) {
    convolution c = {problem_of(call, &td_output(call, 0)->shape)};
    const problem *p = &c.p;
    int64_t filter_floats = p->points * p->inputs * p->outputs;
    int64_t own_rows = OWN_ROWS;
    c.shares = p->squares < 4 * own_rows || own_rows * filter_floats > MOST_TILE_WORK ||
               floats_for(p, own_rows, p->inputs) + floats_for(p, own_rows, MOST_COLUMNS) >
                   (int64_t)(TD_SCRATCH_BYTES / sizeof(float));
    c.rows = c.shares ? td_even_part(p->squares, SHARED_ROWS, ROW_UNIT) : own_rows;
    c.columns = MOST_COLUMNS;
    return c;
}

static size_t convolve_workspace(td_call *call) {
    convolution c = convolution_of(call);
    return c.shares ? (size_t)floats_for(&c.p, c.rows, c.p.inputs) * sizeof(float) : 0;
}

static void multiply_and_interpolate(const convolution *c, td_points evaluated, td_squares squares,
                                     void *scratch) {
    const problem *p = &c->p;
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
    p->transforms->to_output(&squares, products, &c->epilogue, c->y);
}

static td_squares output_part(const convolution *c, int64_t first, int64_t count, int64_t channel) {
    return (td_squares){&c->p.window, first,   count,
                        c->p.outputs, channel, TD_MIN(c->columns, c->p.outputs - channel)};
}

static void convolve_squares(void *context, int64_t first, int64_t end, void *scratch) {
    const convolution *c = context;
    const problem *p = &c->p;
    td_squares squares = squares_of(p, first, end - first, p->inputs);
    td_points evaluated = points_in(scratch, squares.count, p->inputs);
    p->transforms->from_input(&squares, c->x, evaluated);
    for (int64_t channel = 0; channel < p->outputs; channel += c->columns)
        multiply_and_interpolate(c, evaluated, output_part(c, first, squares.count, channel),
                                 evaluated.data + floats_for(p, squares.count, p->inputs));
}

static void share_inputs(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const convolution *c = context;
    td_squares squares = squares_of(&c->p, c->first + first, end - first, c->p.inputs);
    c->p.transforms->from_input(&squares, c->x, from_row(c->shared, first));
}

static void convolve_channels(void *context, int64_t tile, void *scratch) {
    const convolution *c = context;
    multiply_and_interpolate(c, c->shared, output_part(c, c->first, c->count, tile * c->columns),
                             scratch);
}

static td_status convolve(td_call *call) {
    convolution c = convolution_of(call);
    const problem *p = &c.p;
    c.x = td_input(call, TD_CONV_X)->data;
    c.filter = td_input(call, TD_CONV_FILTER)->data;
    c.y = td_output(call, 0)->data;
    c.epilogue = td_conv_epilogue(call);
    if (!c.shares)
        return td_parallel_ranges(call->job, p->squares, c.rows, convolve_squares, &c);
    int64_t threads = td_pool_threads(call->job->pool);
    c.columns = TD_MIN(c.columns, td_round_up(td_divide_up(p->outputs, threads), TD_PANEL_WIDTH));
    c.shared = points_in(call->workspace, c.rows, p->inputs);
    for (; c.first < p->squares; c.first += c.count) {
        c.count = TD_MIN(c.rows, p->squares - c.first);
        TD_TRY(td_parallel_ranges(call->job, c.count, transform_grain(p, p->inputs), share_inputs,
                                  &c));
        TD_TRY(td_parallel(call->job, td_divide_up(p->outputs, c.columns), convolve_channels, &c));
        TD_TRY(td_job_poll(call->job));
    }
    return TD_OK;
}

/* ---- The filter's gradient ---- */

/* Each round evaluates the input and the output's gradient for some squares, and adds their
 * products to an [inputs, outputs] matrix at each point. */
typedef struct {
    problem p;
    const float *x, *y_gradient;
    float *result;
    int64_t rows, first, count;
    int64_t inputs_per_tile;
    td_points inputs, outputs, sums;
} correlation;

static correlation correlation_of(td_call *call) {
    correlation c = {problem_of(call, &td_input(call, 1)->shape)};
    c.rows = td_even_part(c.p.squares, GRADIENT_ROWS, 1);
    c.inputs_per_tile = td_even_part(c.p.inputs, 96, ROW_UNIT);
    return c;
}

static size_t correlate_workspace(td_call *call) {
    correlation c = correlation_of(call);
    const problem *p = &c.p;
    return sizeof(float) *
           (size_t)(floats_for(p, c.rows, p->inputs) + floats_for(p, c.rows, p->outputs) +
                    floats_for(p, p->inputs, p->outputs));
}

static void evaluate_both(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const correlation *c = context;
    td_squares squares = squares_of(&c->p, c->first + first, end - first, c->p.inputs);
    c->p.transforms->from_input(&squares, c->x, from_row(c->inputs, first));
    squares = squares_of(&c->p, c->first + first, end - first, c->p.outputs);
    c->p.transforms->from_output(&squares, c->y_gradient, from_row(c->outputs, first));
}

static void add_products(void *context, int64_t tile, void *scratch) {
    (void)scratch;
    const correlation *c = context;
    int64_t blocks = td_divide_up(c->p.inputs, c->inputs_per_tile);
    int64_t point = tile / blocks, input = tile % blocks * c->inputs_per_tile;
    td_gemm_block block = {.rows = TD_MIN(c->inputs_per_tile, c->p.inputs - input),
                           .columns = c->p.outputs,
                           .depth = c->count,
                           .a = c->inputs.data + (point * c->inputs.point_stride) + input,
                           .a_row_stride = 1,
                           .a_depth_stride = c->inputs.row_stride,
                           .b = c->outputs.data + (point * c->outputs.point_stride),
                           .b_panel_stride = TD_PANEL_WIDTH,
                           .b_row_stride = c->outputs.row_stride,
                           .c = from_row(c->sums, input).data + (point * c->sums.point_stride),
                           .c_row_stride = c->sums.row_stride,
                           .accumulate = c->first > 0};
    td_gemm_run_block(c->p.isa, &block);
}

static void interpolate_filters(void *context, int64_t first, int64_t end, void *scratch) {
    const correlation *c = context;
    float *taps = scratch;
    for (int64_t output = 0; output < c->p.outputs; output += MOST_COLUMNS) {
        int64_t count = TD_MIN(MOST_COLUMNS, c->p.outputs - output);
        for (int64_t input = first; input < end; input++) {
            td_points from = from_row(c->sums, input);
            from.data += output;
            c->p.transforms->to_filter(from, td_round_up(count, TD_PANEL_WIDTH),
                                       taps + ((input - first) * TAPS * MOST_COLUMNS),
                                       MOST_COLUMNS);
        }
        td_gemm_loops(c->p.isa)->gather(c->result + (((output * c->p.inputs) + first) * TAPS),
                                        c->p.inputs * TAPS, taps, 1, MOST_COLUMNS, count,
                                        (end - first) * TAPS);
    }
}

static td_status correlate(td_call *call) {
    correlation c = correlation_of(call);
    const problem *p = &c.p;
    c.x = td_input(call, 0)->data;
    c.y_gradient = td_input(call, 1)->data;
    c.result = td_output(call, 0)->data;
    c.inputs = points_in(call->workspace, c.rows, p->inputs);
    c.outputs = points_in(c.inputs.data + floats_for(p, c.rows, p->inputs), c.rows, p->outputs);
    c.sums = points_in(c.outputs.data + floats_for(p, c.rows, p->outputs), p->inputs, p->outputs);
    for (; c.first < p->squares; c.first += c.count) {
        c.count = TD_MIN(c.rows, p->squares - c.first);
        TD_TRY(td_parallel_ranges(call->job, c.count, transform_grain(p, p->inputs + p->outputs),
                                  evaluate_both, &c));
        TD_TRY(td_parallel(call->job, p->points * td_divide_up(p->inputs, c.inputs_per_tile),
                           add_products, &c));
    }
    return td_parallel_ranges(call->job, p->inputs, TD_PANEL_WIDTH, interpolate_filters, &c);
}

static const td_kernel kernels[] = {
    {"WinogradFilter", TD_ONLY(TD_FLOAT32), transform_filter, .layout = filter_layout},
    {"WinogradConvolve", TD_ONLY(TD_FLOAT32), convolve, .workspace = convolve_workspace},
    {"WinogradFilterGradient", TD_ONLY(TD_FLOAT32), correlate, .workspace = correlate_workspace},
};
TD_REGISTER_KERNELS(kernels);
