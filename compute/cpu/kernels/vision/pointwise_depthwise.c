/* The kernel of PointwiseDepthwise. The image between the two convolutions is the largest of a
 * mobile network, so a tile makes only the lines and channels that it needs, in its own cache. */
#include "compute/core/kernel.h"
#include "compute/cpu/kernels/vision/direct_conv.h"
#include "compute/cpu/vector/gemm32.h"
#include "compute/cpu/vector/vision/depthwise.h"
#include "compute/cpu/vector/vision/depthwise3x3.h"

enum { CACHED_FLOATS = 1 << 16, LEAST_COLUMNS = 32, LEAST_LINES = 7, TILES_PER_THREAD = 2 };
_Static_assert(TD_MOST_BAND_PIXELS *LEAST_COLUMNS * sizeof(float) <= TD_SCRATCH_BYTES,
               "a tile's scratch is too small");

typedef struct {
    td_isa isa;
    td_conv depthwise;
    int64_t inputs;
    const float *x, *pointwise_filter, *depthwise_filter;
    float *y;
    td_epilogue first, second; /* of the pointwise convolution, and of the depthwise one */
    int64_t lines, columns;    /* of a tile's output */
    int64_t bands, column_tiles;
} pair;

/* The depthwise convolution of some lines of one image, for the channels of `part`. */
static void convolve_band(const pair *p, const td_conv *part, const float *x, int64_t image,
                          td_interval lines, int64_t channel) {
    const td_window_axis *down = &part->window.axes[1], *across = down + 1;
    const int64_t channels = p->depthwise.groups;
    const float *filter = p->depthwise_filter + (channel * td_window_taps(&part->window));
    for (int64_t line = lines.first; line < lines.end; line++) {
        int64_t pixel = ((image * down->output) + line) * across->output;
        float *y = p->y + (pixel * channels) + channel;
        td_epilogue epilogue = td_epilogue_at(p->second, pixel, channel);
        if (td_suits_depthwise3x3(&p->depthwise, &p->second)) { /* It takes them all at once. */
            td_depthwise3x3(p->isa)->convolve(part, x, filter, lines, y, channels, &epilogue);
            return;
        }
        td_depthwise(p->isa)->convolve(part, x, filter, (td_pixel){.at = {0, line, 0}},
                                       across->output, y, channels, &epilogue);
    }
}

static void convolve_tile(void *context, int64_t tile, void *scratch) {
    const pair *p = context;
    const td_window_axis *down = &p->depthwise.window.axes[1], *across = down + 1;
    int64_t channels = p->depthwise.groups, channel = tile % p->column_tiles * p->columns;
    int64_t image = tile / p->column_tiles / p->bands;
    int64_t first = tile / p->column_tiles % p->bands * p->lines;
    int64_t end = TD_MIN(first + p->lines, down->output);
    int64_t top = TD_MIN(TD_MAX(td_window_start(down, first), 0), down->input);
    int64_t bottom = TD_MIN(td_window_start(down, end - 1) + td_window_span(down), down->input);

    td_conv part = p->depthwise;
    part.groups = TD_MIN(p->columns, channels - channel);
    part.window.axes[1].input = TD_MAX(bottom - top, 0);
    part.window.axes[1].before += top;
    td_gemm_block product = {.rows = part.window.axes[1].input * across->input,
                             .columns = part.groups,
                             .depth = p->inputs,
                             .a =
                                 p->x + (((image * down->input) + top) * across->input * p->inputs),
                             .a_row_stride = p->inputs,
                             .a_depth_stride = 1,
                             .b = p->pointwise_filter + (channel * p->inputs),
                             .b_panel_stride = p->inputs * TD_PANEL_WIDTH,
                             .b_is_cold = true,
                             .c = scratch,
                             .c_row_stride = part.groups,
                             .epilogue = td_epilogue_at(p->first, 0, channel)};
    td_gemm_run_block(p->isa, &product);
    convolve_band(p, &part, scratch, image, (td_interval){first, end}, channel);
}

/* A band is some lines of the output. Neighbouring bands both compute the input lines that they
 * share, so bands are as tall as will fit in the cache. But a tall image has an even number of
 * them: the convolutions before and after this one share out pixels too, and then each core keeps
 * the same data. */
static void choose_tiles(pair *p, int64_t threads) {
    const td_window_axis *down = &p->depthwise.window.axes[1], *across = down + 1;
    int64_t channels = p->depthwise.groups, span = td_window_span(down);
    int64_t best_columns = TD_MAX(LEAST_COLUMNS, td_gemm_loops(p->isa)->strip_columns);
    int64_t room = CACHED_FLOATS / TD_MIN(best_columns, channels) / across->input;
    p->bands = td_divide_up(down->output, TD_MAX(1, ((room - span) / down->stride) + 1));
    if (p->bands > 1 || down->output >= 2 * LEAST_LINES)
        p->bands = td_round_up(p->bands, 2);
    p->lines = td_divide_up(down->output, p->bands);
    p->bands = td_divide_up(down->output, p->lines);
    int64_t pixels = TD_MIN(((p->lines - 1) * down->stride) + span, down->input) * across->input;
    int64_t wanted = td_divide_up(threads * TILES_PER_THREAD, p->depthwise.batch * p->bands);
    int64_t most = TD_MIN(CACHED_FLOATS / pixels / TD_PANEL_WIDTH * TD_PANEL_WIDTH,
                          td_round_up(td_divide_up(channels, wanted), TD_PANEL_WIDTH));
    p->columns = td_even_part(channels, TD_MAX(most, LEAST_COLUMNS), TD_PANEL_WIDTH);
    p->column_tiles = td_divide_up(channels, p->columns);
}

/* The 1 x 1 convolution, as far as packing its filter needs it. */
static td_conv pointwise_of(td_call *call) {
    const td_conv_state *depthwise = call->state;
    td_conv conv = {.groups = 1,
                    .inputs = td_channel_count(&td_input(call, TD_CONV_X)->shape),
                    .outputs = depthwise->conv.groups};
    for (int i = 0; i < TD_WINDOW_AXES; i++)
        conv.window.axes[i].kernel = 1;
    return conv;
}

static td_format filter_format(td_call *call, size_t input) {
    (void)call;
    return input == TD_CONV_FILTER || input == TD_POINTWISE_FILTER ? TD_PANELS_FIRST : TD_PLAIN;
}

static size_t pair_workspace(td_call *call) {
    const td_conv_state *depthwise = call->state;
    td_conv pointwise = pointwise_of(call);
    return td_filter_workspace(&depthwise->conv, td_input(call, TD_CONV_FILTER)) +
           td_filter_workspace(&pointwise, td_input(call, TD_POINTWISE_FILTER));
}

static td_status convolve_pair(td_call *call) {
    const td_conv_state *depthwise = call->state;
    td_conv pointwise = pointwise_of(call);
    pair p = {.isa = td_job_isa(call->job),
              .depthwise = depthwise->conv,
              .inputs = pointwise.inputs,
              .x = td_input_data(call, TD_CONV_X),
              .y = td_output(call, 0)->data,
              .second = td_conv_epilogue(call, depthwise->activation)};
    p.first = (td_epilogue){.scale = td_input_data(call, TD_POINTWISE_SCALE),
                            .shift = td_input_data(call, TD_POINTWISE_SHIFT),
                            .activation = p.second.activation};
    const td_tensor *filter = td_input(call, TD_CONV_FILTER);
    char *space = call->workspace;
    TD_TRY(td_filter_in_panels(call->job, &p.depthwise, filter, space, &p.depthwise_filter));
    if (filter->format == TD_PLAIN)
        space += td_filter_workspace(&p.depthwise, filter);
    TD_TRY(td_filter_in_panels(call->job, &pointwise, td_input(call, TD_POINTWISE_FILTER), space,
                               &p.pointwise_filter));
    choose_tiles(&p, td_pool_threads(call->job->pool));
    return td_parallel(call->job, p.depthwise.batch * p.bands * p.column_tiles, convolve_tile, &p);
}

static const td_kernel kernels[] = {
    {"PointwiseDepthwise", TD_ONLY(TD_FLOAT32), convolve_pair, .format = filter_format,
     TD_PREPARE_CONV, .workspace = pair_workspace},
};
TD_REGISTER_KERNELS(kernels);
