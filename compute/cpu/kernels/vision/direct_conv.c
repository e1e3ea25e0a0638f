/* A convolution is the product of a matrix of patches, with a row for each output pixel, and the
 * filter, with a column for each output channel. The filter is packed into the GEMM's panels, once
 * if it is a constant. The patches are never copied: the GEMM gets pointers to their pieces in the
 * images (patches.h).
 *
 * A tile takes some pixels and some channels of one group. It goes through the depth a block at a
 * time, and the GEMM applies the epilogue with the last block.
 *
 * There are three special cases. A 1 x 1 convolution needs no patches, and is a plain product.
 * Groups too narrow to fill a panel, as in a depthwise convolution, run in vectors along the
 * channels instead (compute/cpu/vector/vision/depthwise.h). And the outputs of one phase of a
 * transposed convolution are not adjacent, so they are summed in scratch and then scattered. */
#include "compute/cpu/kernels/vision/direct_conv.h"

#include "compute/cpu/kernels/vision/patches.h"
#include "compute/cpu/vector/vision/depthwise.h"
#include "compute/cpu/vector/vision/depthwise3x3.h"

#include <string.h>

enum {
    MOST_ROWS = 192,
    MOST_COLUMNS = 512,
    ROW_UNIT = 6, /* the microkernel's */
    /* In multiply-adds. */
    LEAST_TILE_WORK = 1 << 19,
    MOST_TILE_WORK = 1 << 25,
    PACKED_PER_TILE = 1 << 15,
};

td_status td_prepare_conv(td_call *call, void *state) {
    td_conv_state *prepared = state;
    prepared->conv = td_conv_of(call->attrs, &td_input(call, TD_CONV_X)->shape,
                                &td_input(call, TD_CONV_FILTER)->shape);
    prepared->activation = td_activation_read(call->attrs);
    return TD_OK;
}

td_epilogue td_conv_epilogue(td_call *call, td_activation activation) {
    return (td_epilogue){.scale = td_input_data(call, TD_CONV_SCALE),
                         .shift = td_input_data(call, TD_CONV_SHIFT),
                         .residual = td_input_data(call, TD_CONV_RESIDUAL),
                         .residual_stride = td_channel_count(&td_output(call, 0)->shape),
                         .activation = activation};
}

td_filter td_filter_of(const td_conv *conv, const float *elements) {
    const td_window_axis *axes = conv->window.axes;
    int64_t taps = td_window_taps(&conv->window);
    return (td_filter){.first = elements,
                       .group_stride = conv->outputs * conv->inputs * taps,
                       .input_stride = taps,
                       .output_stride = conv->inputs * taps,
                       .tap_strides = {axes[1].kernel * axes[2].kernel, axes[2].kernel, 1}};
}

static td_conv as_packed(td_conv conv) {
    if (td_runs_along_channels(&conv)) {
        conv.outputs *= conv.groups;
        conv.groups = 1;
    }
    return conv;
}

static int64_t panel_count(const td_conv *conv) {
    return td_divide_up(conv->outputs, TD_PANEL_WIDTH);
}

static int64_t panel_size(const td_conv *conv) {
    return td_window_taps(&conv->window) * conv->inputs * TD_PANEL_WIDTH;
}

int64_t td_filter_packed_count(const td_conv *conv) {
    td_conv packed = as_packed(*conv);
    return packed.groups * panel_count(&packed) * panel_size(&packed);
}

typedef struct {
    td_isa isa;
    td_conv conv;
    td_filter filter;
    float *packed;
    bool narrow;
} packing;

static void pack_narrow_groups(const packing *work, const float *tap, int64_t output,
                               float *panel) {
    const td_filter *filter = &work->filter;
    int64_t group = work->conv.inputs;
    for (int64_t j = 0; j < TD_PANEL_WIDTH; j++, output++) {
        int64_t offset =
            (output / group * filter->group_stride) + (output % group * filter->output_stride);
        for (int64_t input = 0; input < group; input++)
            panel[(input * TD_PANEL_WIDTH) + j] =
                output < work->conv.outputs ? tap[offset + (input * filter->input_stride)] : 0;
    }
}

/* An item is one tap of one panel. */
static void pack_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const packing *work = context;
    const td_conv *conv = &work->conv;
    const td_filter *filter = &work->filter;
    int64_t taps = td_window_taps(&conv->window), panels = panel_count(conv);
    for (int64_t item = first; item < end; item++) {
        int64_t output = item / taps % panels * TD_PANEL_WIDTH, tap[TD_WINDOW_AXES];
        int64_t offset = item / taps / panels * filter->group_stride;
        td_tap_at(&conv->window, item % taps, tap);
        for (int i = 0; i < TD_WINDOW_AXES; i++)
            offset += tap[i] * filter->tap_strides[i];
        float *panel = work->packed + (item * conv->inputs * TD_PANEL_WIDTH);
        if (work->narrow) {
            pack_narrow_groups(work, filter->first + offset, output, panel);
            continue;
        }
        td_gemm_pack(work->isa, panel, filter->first + offset + (output * filter->output_stride),
                     filter->input_stride, filter->output_stride, conv->inputs,
                     TD_MIN(TD_PANEL_WIDTH, conv->outputs - output));
    }
}

td_status td_filter_pack(td_job *job, const td_conv *conv, const td_filter *filter, float *packed) {
    packing work = {.isa = td_job_isa(job),
                    .conv = as_packed(*conv),
                    .filter = *filter,
                    .packed = packed,
                    .narrow = td_runs_along_channels(conv)};
    int64_t item = conv->inputs * TD_PANEL_WIDTH, taps = td_window_taps(&conv->window);
    if (item == 0)
        return TD_OK;
    /* A panel's taps read the same cache lines of the filter, so they go into one tile. */
    int64_t grain = TD_MAX(PACKED_PER_TILE / (item + 64), TD_MIN(taps, 64));
    return td_parallel_ranges(job, td_filter_packed_count(conv) / item, grain, pack_range, &work);
}

bool td_groups_suit_panels(const td_conv *conv) {
    return conv->groups == 1 || conv->outputs % TD_PANEL_WIDTH == 0 || td_runs_along_channels(conv);
}

size_t td_filter_workspace(const td_conv *conv, const td_tensor *filter) {
    return filter->format == TD_PLAIN ? (size_t)td_filter_packed_count(conv) * sizeof(float) : 0;
}

td_status td_filter_in_panels(td_job *job, const td_conv *conv, const td_tensor *filter,
                              void *workspace, const float **panels) {
    *panels = filter->format == TD_PLAIN ? workspace : filter->data;
    if (filter->format != TD_PLAIN)
        return TD_OK;
    td_filter plain = td_filter_of(conv, filter->data);
    return td_filter_pack(job, conv, &plain, workspace);
}

typedef struct {
    const td_convolution *whole;
    td_isa isa;
    td_patches patches;
    int64_t pixels, channels; /* of the output */
    int64_t rows, columns;    /* of a tile */
    int64_t row_tiles, column_tiles;
} tiling;

typedef struct {
    float sums[MOST_ROWS * MOST_COLUMNS]; /* of scattered outputs */
    float spare[MOST_ROWS * TD_PATCH_DEPTH];
    float widened[TD_PATCH_DEPTH * TD_WIDENED_COLUMNS]; /* of a narrow filter */
    const float *pieces[MOST_ROWS * TD_PATCH_PIECES];
} tile_scratch;
_Static_assert(sizeof(tile_scratch) <= TD_SCRATCH_BYTES, "a tile's scratch is too small");

/* Some outputs that are adjacent in a row, and their epilogue. */
typedef struct {
    float *y;
    int64_t stride;
    td_epilogue epilogue;
} destination;

static destination destination_of(const tiling *t, const td_pixel *pixel, int64_t channel) {
    const td_convolution *whole = t->whole;
    int64_t index = pixel->image * whole->image_step;
    for (int i = 0; i < TD_WINDOW_AXES; i++)
        index += pixel->at[i] * whole->steps[i];
    destination to = {whole->y + (index * t->channels) + channel, whole->steps[2] * t->channels,
                      td_epilogue_at(whole->epilogue, index, channel)};
    to.epilogue.residual_stride = to.stride;
    return to;
}

/* Copies a tile's sums, or zeros if `sums` is NULL, to their outputs, and applies the epilogue. */
static void scatter(const tiling *t, const float *sums, int64_t first, int64_t rows,
                    int64_t channel, int64_t columns) {
    const td_window *window = &t->whole->conv.window;
    td_pixel pixel = td_pixel_at(window, first);
    for (int64_t done = 0; done < rows;) {
        int64_t count = td_pixels_in_row(window, &pixel, rows - done);
        destination to = destination_of(t, &pixel, channel);
        for (int64_t i = 0; i < count; i++) {
            if (sums)
                memcpy(to.y + (i * to.stride), sums + ((done + i) * columns),
                       (size_t)columns * sizeof *sums);
            else
                memset(to.y + (i * to.stride), 0, (size_t)columns * sizeof *sums);
        }
        td_epilogue_apply(t->isa, &to.epilogue, to.y, to.stride, count, columns);
        td_pixel_advance(window, &pixel, count);
        done += count;
    }
}

static void multiply_tile(void *context, int64_t tile, void *scratch) {
    const tiling *t = context;
    const td_convolution *whole = t->whole;
    const td_conv *conv = &whole->conv;
    tile_scratch *local = scratch;
    int64_t column = tile % t->column_tiles * t->columns;
    int64_t group = tile / t->column_tiles % conv->groups;
    int64_t first = tile / t->column_tiles / conv->groups * t->rows;
    int64_t channel = (group * conv->outputs) + column;
    int64_t panel = (group * panel_count(conv)) + (column / TD_PANEL_WIDTH);
    td_gemm_block product = {.rows = TD_MIN(t->rows, t->pixels - first),
                             .columns = TD_MIN(t->columns, conv->outputs - column),
                             .a_rows = local->pieces,
                             .b_panel_stride = panel_size(conv),
                             .b_is_cold = true};
    product.c = whole->scattered ? local->sums : whole->y + (first * t->channels) + channel;
    product.c_row_stride = whole->scattered ? product.columns : t->channels;
    for (int64_t i = 0; i < t->patches.blocks; i++) {
        td_patch_block block = td_patches_block(&t->patches, i);
        td_patches_locate(&t->patches, &block, whole->x + (group * conv->inputs), first,
                          product.rows, local->pieces, local->spare);
        bool last = i == t->patches.blocks - 1;
        product.segments = block.pieces;
        product.depth = block.length;
        product.accumulate = i > 0;
        if (last && !whole->scattered)
            product.epilogue = td_epilogue_at(whole->epilogue, first, channel);
        if (!whole->packed_filter) {
            td_narrow_part filter = {whole->narrow_filter, block.first_column, channel};
            td_gemm_run_narrow_block(t->isa, product, filter, local->widened);
            continue;
        }
        product.b = whole->packed_filter + (panel * panel_size(conv)) +
                    (block.first_column * TD_PANEL_WIDTH);
        product.b_next = last ? NULL : product.b + (block.pieces * block.length * TD_PANEL_WIDTH);
        td_gemm_run_block(t->isa, &product);
    }
    if (whole->scattered || t->patches.blocks == 0)
        scatter(t, t->patches.blocks ? local->sums : NULL, first, product.rows, channel,
                product.columns);
}

static int64_t tile_count(const tiling *t) {
    return t->row_tiles * t->column_tiles * t->whole->conv.groups;
}

static void cut(tiling *t, int64_t row_tiles, int64_t column_tiles) {
    int64_t outputs = t->whole->conv.outputs;
    t->rows = td_round_up(td_divide_up(t->pixels, row_tiles), ROW_UNIT);
    t->columns = td_round_up(td_divide_up(outputs, column_tiles), TD_PANEL_WIDTH);
    t->row_tiles = td_divide_up(t->pixels, t->rows);
    t->column_tiles = td_divide_up(outputs, t->columns);
}

/* Halves tiles until they are short, and enough to keep the threads evenly busy. Fewer rows read
 * the filter more often, and fewer columns the input, so the longer side goes first. */
static void choose_tiles(tiling *t, int threads) {
    const td_conv *conv = &t->whole->conv;
    double depth = ((double)panel_size(conv) / TD_PANEL_WIDTH) + 16;
    int64_t row_tiles = td_divide_up(t->pixels, MOST_ROWS);
    int64_t column_tiles = td_divide_up(conv->outputs, MOST_COLUMNS);
    for (;;) {
        cut(t, row_tiles, column_tiles);
        double work = (double)(t->rows * t->columns) * depth;
        bool too_few = threads > 1 && tile_count(t) < (int64_t)8 * threads;
        if (work <= MOST_TILE_WORK && !(too_few && work >= 2 * LEAST_TILE_WORK))
            return;
        if (t->columns > TD_PANEL_WIDTH && (t->columns > t->rows / 2 || t->rows <= ROW_UNIT))
            column_tiles *= 2;
        else if (t->rows > ROW_UNIT)
            row_tiles *= 2;
        else
            return;
    }
}

static void depthwise_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const tiling *t = context;
    const td_convolution *whole = t->whole;
    const td_window *window = &whole->conv.window;
    td_pixel pixel = td_pixel_at(window, first);
    while (first < end) {
        int64_t count = td_pixels_in_row(window, &pixel, end - first);
        destination to = destination_of(t, &pixel, 0);
        td_depthwise(t->isa)->convolve(&whole->conv, whole->x, whole->packed_filter, pixel, count,
                                       to.y, to.stride, &to.epilogue);
        td_pixel_advance(window, &pixel, count);
        first += count;
    }
}

/* An item is a line of the output. */
static void depthwise3x3_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const tiling *t = context;
    const td_convolution *whole = t->whole;
    const td_window *window = &whole->conv.window;
    const int64_t height = window->axes[1].output, width = window->axes[2].output;
    while (first < end) {
        const float *image = whole->x + (first / height * td_window_inputs(window) * t->channels);
        td_interval lines = {first % height, TD_MIN(height, (first % height) + end - first)};
        td_depthwise3x3(t->isa)->convolve(&whole->conv, image, whole->packed_filter, lines,
                                          whole->y + (first * width * t->channels), t->channels,
                                          &whole->epilogue);
        first += lines.end - lines.first;
    }
}

static td_status convolve_along_channels(td_job *job, tiling *t) {
    const td_convolution *whole = t->whole;
    const td_conv *conv = &whole->conv;
    int64_t work =
        ((td_window_taps(&conv->window) * conv->inputs) + 1) * TD_MAX(t->channels, TD_PANEL_WIDTH);
    int64_t pixels = 1 + (LEAST_TILE_WORK / 2 / work), row = conv->window.axes[2].output;
    if (!whole->scattered && td_suits_depthwise3x3(conv, &whole->epilogue) &&
        row * work <= MOST_TILE_WORK)
        return td_parallel_ranges(job, t->pixels / row, td_divide_up(pixels, row),
                                  depthwise3x3_range, t);
    return td_parallel_ranges(job, t->pixels, 2 * pixels >= row ? td_round_up(pixels, row) : pixels,
                              depthwise_range, t);
}

/* A 1 x 1 convolution is a plain product, whose tiles prefetch their weights for each other. */
static td_status convolve_as_product(td_job *job, const tiling *t) {
    const td_convolution *whole = t->whole;
    td_gemm gemm = {.rows = t->pixels,
                    .columns = t->channels,
                    .depth = whole->conv.inputs,
                    .a = whole->x,
                    .a_row_stride = whole->conv.inputs,
                    .a_depth_stride = 1,
                    .b = whole->packed_filter,
                    .c = whole->y,
                    .c_row_stride = t->channels,
                    .epilogue = whole->epilogue};
    if (whole->packed_filter)
        gemm.b_panel_stride = panel_size(&whole->conv);
    else
        gemm.narrow.b = whole->narrow_filter;
    return td_gemm_run(job, &gemm);
}

td_status td_convolve(td_job *job, const td_convolution *convolution) {
    td_convolution whole = *convolution;
    const td_conv *conv = &whole.conv;
    if (!whole.scattered) {
        whole.image_step = 1;
        for (int i = TD_WINDOW_AXES - 1; i >= 0; i--) {
            whole.steps[i] = whole.image_step;
            whole.image_step *= conv->window.axes[i].output;
        }
    }
    tiling t = {.whole = &whole,
                .isa = td_job_isa(job),
                .patches = td_patches_of(&conv->window, conv->inputs, conv->groups * conv->inputs),
                .pixels = conv->batch * td_window_outputs(&conv->window),
                .channels = conv->groups * conv->outputs};
    if (td_runs_along_channels(conv))
        return convolve_along_channels(job, &t);
    if (conv->groups == 1 && conv->inputs > 0 && !whole.scattered &&
        td_window_is_pointwise(&conv->window))
        return convolve_as_product(job, &t);
    choose_tiles(&t, td_pool_threads(job->pool));
    return td_parallel(job, tile_count(&t), multiply_tile, &t);
}
