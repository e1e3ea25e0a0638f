/* The float32 kernel of ConvolveFilterGradient: the transposed patches times the output's gradient.
 *
 * The result is small and its sums are long, so spans of pixels are dealt to a few parts in turn.
 * Each part has sums of its own, [taps * inputs, channels], and these are added at the end. */
#include "compute/core/kernel.h"
#include "compute/cpu/gemm.h"
#include "compute/cpu/kernels/vision/patches.h"
#include "compute/cpu/vector/vision/depthwise.h"

#include <string.h>

enum {
    PIXELS_AT_ONCE = 192,
    MOST_COLUMNS = 256,
    ENOUGH_TILES = 16,
    /* In multiply-adds. */
    LEAST_TILE_WORK = 1 << 19,
    MOST_TILE_WORK = 1 << 25,
};

typedef struct {
    td_conv conv;
    td_patches patches;
    int64_t pixels, depth, channels;
    int64_t columns, column_tiles; /* within a group */
    int64_t tiles_per_part, parts;
    int64_t span; /* the pixels that a part takes in one round */

    /* Set by each run, in its own copy. */
    td_isa isa;
    const float *x, *y_gradient;
    float *sums, *result;
    int64_t first_pixel; /* of this round */
} correlation;

typedef struct {
    char gemm[TD_GEMM_SCRATCH_BYTES];
    float patches[PIXELS_AT_ONCE * TD_PATCH_DEPTH];
    const float *pieces[PIXELS_AT_ONCE * TD_PATCH_PIECES];
} tile_scratch;
_Static_assert(sizeof(tile_scratch) <= TD_SCRATCH_BYTES, "a tile's scratch is too small");

static correlation correlation_of(td_call *call) {
    correlation c = {
        .conv = td_conv_of(call->attrs, &td_input(call, 0)->shape, &td_output(call, 0)->shape)};
    const td_conv *conv = &c.conv;
    c.patches = td_patches_of(&conv->window, conv->inputs, conv->groups * conv->inputs);
    c.pixels = conv->batch * td_window_outputs(&conv->window);
    c.depth = td_window_taps(&conv->window) * conv->inputs;
    c.channels = conv->groups * conv->outputs;
    if (c.depth * c.channels == 0)
        return c;
    c.columns = td_even_part(conv->outputs, MOST_COLUMNS, TD_PANEL_WIDTH);
    c.column_tiles = td_divide_up(conv->outputs, c.columns);
    bool depthwise = td_conv_is_depthwise(conv);
    c.tiles_per_part = depthwise ? 1 : conv->groups * c.patches.blocks * c.column_tiles;
    int64_t pixel_work = depthwise ? 8 * c.depth * TD_MAX(c.channels, TD_PANEL_WIDTH)
                                   : (TD_MIN(c.depth, TD_PATCH_DEPTH) + 16) * (c.columns + 16);
    int64_t least_span = TD_MAX(LEAST_TILE_WORK / pixel_work, depthwise ? 16 : PIXELS_AT_ONCE);
    c.parts =
        TD_MAX(1, TD_MIN(td_divide_up(ENOUGH_TILES, c.tiles_per_part), c.pixels / least_span));
    c.span = td_even_part(TD_MAX(1, td_divide_up(c.pixels, c.parts)),
                          TD_MAX(least_span, MOST_TILE_WORK / pixel_work), 1);
    return c;
}

static td_status prepare_correlation(td_call *call, void *memory) {
    correlation *state = memory;
    *state = correlation_of(call);
    return TD_OK;
}

static size_t correlation_workspace(td_call *call) {
    const correlation *state = call->state;
    return (size_t)(state->parts * state->depth * state->channels) * sizeof(float);
}

/* The pieces of an image with one channel are too short to be worth a call of memcpy. */
static void copy_piece(float *to, const float *from, int64_t length) {
    if (length < 2 || length > 4) {
        memcpy(to, from, (size_t)length * sizeof *to);
        return;
    }
    memcpy(to, from, 2 * sizeof *to);
    memcpy(to + length - 2, from + length - 2, 2 * sizeof *to);
}

/* Makes A the transposed block of patches of `gemm->depth` pixels. */
static void gather_patches(const correlation *c, const td_patch_block *block, int64_t group,
                           int64_t first, tile_scratch *local, td_gemm *gemm) {
    const float *x = c->x + (group * c->conv.inputs);
    if (td_window_is_pointwise(&c->conv.window)) {
        gemm->a = x + (first * c->patches.pixel_stride) + block->first_channel;
        gemm->a_depth_stride = c->patches.pixel_stride;
        return;
    }
    td_patches_locate(&c->patches, block, x, first, gemm->depth, local->pieces,
                      (float *)local->gemm);
    const int64_t length = block->length, count = gemm->depth * block->pieces;
    for (int64_t i = 0; i < count; i++)
        copy_piece(local->patches + (i * length), local->pieces[i], length);
    gemm->a = local->patches;
    gemm->a_depth_stride = gemm->rows;
}

static void multiply_span(const correlation *c, int64_t tile, td_interval span, float *sums,
                          tile_scratch *local) {
    int64_t column = tile % c->column_tiles * c->columns;
    int64_t group = tile / c->column_tiles / c->patches.blocks;
    int64_t channel = (group * c->conv.outputs) + column;
    td_patch_block block =
        td_patches_block(&c->patches, tile / c->column_tiles % c->patches.blocks);
    td_gemm gemm = {.rows = block.pieces * block.length,
                    .columns = TD_MIN(c->columns, c->conv.outputs - column),
                    .a_row_stride = 1,
                    .b_depth_stride = c->channels,
                    .b_column_stride = 1,
                    .c = sums + (block.first_column * c->channels) + channel,
                    .c_row_stride = c->channels,
                    .accumulate = true};
    for (int64_t row = 0; row < gemm.rows && c->first_pixel == 0; row++)
        memset(gemm.c + (row * c->channels), 0, (size_t)gemm.columns * sizeof *sums);
    for (int64_t first = span.first; first < span.end; first += gemm.depth) {
        gemm.depth = td_even_part(span.end - first, PIXELS_AT_ONCE, 1);
        gemm.b = c->y_gradient + (first * c->channels) + channel;
        gather_patches(c, &block, group, first, local, &gemm);
        td_gemm_run_serial(c->isa, &gemm, local->gemm);
    }
}

static void add_depthwise_span(const correlation *c, td_interval span, float *sums) {
    const td_window *window = &c->conv.window;
    if (c->first_pixel == 0)
        memset(sums, 0, (size_t)(c->depth * c->channels) * sizeof *sums);
    for (int64_t first = span.first; first < span.end;) {
        td_pixel pixel = td_pixel_at(window, first);
        int64_t count = td_pixels_in_row(window, &pixel, TD_MIN(span.end - first, PIXELS_AT_ONCE));
        td_depthwise(c->isa)->add_filter_gradient(
            &c->conv, c->x, c->y_gradient + (first * c->channels), pixel, count, sums);
        first += count;
    }
}

static void correlate_tile(void *context, int64_t tile, void *scratch) {
    const correlation *c = context;
    int64_t part = tile / c->tiles_per_part, first = c->first_pixel + (part * c->span);
    td_interval span = {first, TD_MIN(first + c->span, c->pixels)};
    float *sums = c->sums + (part * c->depth * c->channels);
    if (td_conv_is_depthwise(&c->conv))
        add_depthwise_span(c, span, sums);
    else
        multiply_span(c, tile % c->tiles_per_part, span, sums, scratch);
}

/* An item is one input channel of TD_PANEL_WIDTH output channels. */
static void add_parts(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const correlation *c = context;
    int64_t inputs = c->conv.inputs, taps = c->depth / inputs;
    for (int64_t item = first; item < end; item++) {
        int64_t input = item % inputs, channel = item / inputs * TD_PANEL_WIDTH;
        int64_t width = TD_MIN(TD_PANEL_WIDTH, c->channels - channel);
        for (int64_t tap = 0; tap < taps; tap++) {
            const float *sums = c->sums + (((tap * inputs) + input) * c->channels) + channel;
            float totals[TD_PANEL_WIDTH] = {0}, terms[TD_PANEL_WIDTH] = {0};
            for (int64_t part = 0; part < c->parts; part++) {
                memcpy(terms, sums + (part * c->depth * c->channels), (size_t)width * sizeof *sums);
                for (int j = 0; j < TD_PANEL_WIDTH; j++)
                    totals[j] += terms[j];
            }
            for (int64_t j = 0; j < width; j++)
                c->result[((channel + j) * c->depth) + (input * taps) + tap] = totals[j];
        }
    }
}

static td_status correlate(td_call *call) {
    correlation c = *(const correlation *)call->state;
    c.isa = td_job_isa(call->job);
    c.x = td_input(call, 0)->data;
    c.y_gradient = td_input(call, 1)->data;
    c.sums = call->workspace;
    c.result = td_output(call, 0)->data;
    do {
        TD_TRY(td_parallel(call->job, c.parts * c.tiles_per_part, correlate_tile, &c));
        TD_TRY(td_job_poll(call->job));
        c.first_pixel += c.parts * c.span;
    } while (c.first_pixel < c.pixels);
    int64_t item_work = c.depth / c.conv.inputs * (c.parts + TD_PANEL_WIDTH);
    return td_parallel_ranges(call->job, td_divide_up(c.channels, TD_PANEL_WIDTH) * c.conv.inputs,
                              1 + ((1 << 14) / item_work), add_parts, &c);
}

static const td_kernel kernels[] = {
    {"ConvolveFilterGradient", TD_HALVES | TD_ONLY(TD_FLOAT32), correlate,
     .computes_in = TD_FLOAT32, TD_PREPARE(prepare_correlation, correlation),
     .workspace = correlation_workspace},
};
TD_REGISTER_KERNELS(kernels);
