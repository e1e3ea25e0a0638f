/* The float32 kernel of ConvolveFilterGradient: the transposed patches times the output's gradient.
 *
 * The result is small and its sums are long, so spans of pixels are dealt to a few parts in turn.
 * Each part has sums of its own, [taps * inputs, channels], and these are added at the end. A
 * pointwise convolution needs no patches, so its gradient is an ordinary product. */
#include "compute/core/kernel.h"
#include "compute/cpu/gemm.h"
#include "compute/cpu/kernels/vision/patches.h"
#include "compute/cpu/vector/transpose.h"
#include "compute/cpu/vector/vision/depthwise.h"

#include <string.h>

enum {
    PIXELS_AT_ONCE = 192,
    MOST_COLUMNS = 256,
    ENOUGH_TILES = 16,
    SQUARE = 64, /* the side of what is transposed at a time */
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

static bool is_one_product(const correlation *c) {
    return td_window_is_pointwise(&c->conv.window) && c->conv.groups == 1;
}

/* The transposed gradient times the input, which has the filter's layout as it is. */
static td_gemm as_product(const correlation *c) {
    return (td_gemm){.rows = c->channels,
                     .columns = c->depth,
                     .depth = c->pixels,
                     .a = c->y_gradient,
                     .a_row_stride = 1,
                     .a_depth_stride = c->channels,
                     .b = c->x,
                     .b_depth_stride = c->depth,
                     .b_column_stride = 1,
                     .c = c->result,
                     .c_row_stride = c->depth};
}

static size_t correlation_workspace(td_call *call) {
    const correlation *state = call->state;
    if (is_one_product(state)) {
        const td_gemm product = as_product(state);
        return td_gemm_split_bytes(&product);
    }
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

/* An item is a square of the result, which is [channels, inputs * taps]: the sums' transpose. */
static void add_parts(void *context, int64_t first, int64_t end, void *scratch) {
    const correlation *c = context;
    const int64_t inputs = c->conv.inputs, taps = c->depth / inputs;
    const int64_t across = td_divide_up(c->depth, SQUARE);
    float *totals = scratch;
    for (int64_t item = first; item < end; item++) {
        const int64_t column = item % across * SQUARE, channel = item / across * SQUARE;
        const int64_t columns = TD_MIN(SQUARE, c->depth - column);
        const int64_t channels = TD_MIN(SQUARE, c->channels - channel);
        for (int64_t i = 0; i < columns; i++) {
            const int64_t input = (column + i) / taps, tap = (column + i) % taps;
            const float *sums = c->sums + (((tap * inputs) + input) * c->channels) + channel;
            float *restrict total =
                memcpy(totals + (i * SQUARE), sums, (size_t)channels * sizeof *sums);
            for (int64_t part = 1; part < c->parts; part++)
                for (int64_t j = 0; j < channels; j++)
                    total[j] += sums[(part * c->depth * c->channels) + j];
        }
        td_transposition(c->isa)->block(c->result + (channel * c->depth) + column, c->depth, totals,
                                        SQUARE, channels, columns);
    }
}

static td_status correlate(td_call *call) {
    correlation c = *(const correlation *)call->state;
    c.isa = td_job_isa(call->job);
    c.x = td_input(call, 0)->data;
    c.y_gradient = td_input(call, 1)->data;
    c.sums = call->workspace;
    c.result = td_output(call, 0)->data;
    if (is_one_product(&c)) {
        const td_gemm product = as_product(&c);
        return td_gemm_run_split(call->job, &product, call->workspace);
    }
    do {
        TD_TRY(td_parallel(call->job, c.parts * c.tiles_per_part, correlate_tile, &c));
        TD_TRY(td_job_poll(call->job));
        c.first_pixel += c.parts * c.span;
    } while (c.first_pixel < c.pixels);
    int64_t squares = td_divide_up(c.channels, SQUARE) * td_divide_up(c.depth, SQUARE);
    return td_parallel_ranges(call->job, squares, td_divide_up(ENOUGH_TILES, c.parts), add_parts,
                              &c);
}

static const td_kernel kernels[] = {
    {"ConvolveFilterGradient", TD_HALVES | TD_ONLY(TD_FLOAT32), correlate,
     .computes_in = TD_FLOAT32, TD_PREPARE(prepare_correlation, correlation),
     .workspace = correlation_workspace},
};
TD_REGISTER_KERNELS(kernels);
