/* Kernels whose outputs are weighted sums of rows: Blend and its gradient Spread, which resize
 * along one axis, and RegionPool and RegionSpread, which are RoiAlign and its gradient. Their
 * float32 and reference kernels differ only in how they mix two rows. */
#include "compute/core/kernel.h"
#include "compute/core/rounding.h"
#include "compute/cpu/vector/vision/blend.h"
#include "compute/ops/vision/detection.h"

#include <inttypes.h>
#include <string.h>

#define PRODUCTS_PER_TILE 65536
#define COLUMNS_PER_TILE 256 /* where a tile must own whole columns, because it adds into them */

/* The input and output as rows of `length` elements, of which a tile works on some columns. */
typedef struct {
    td_mix_function *mix;
    const char *from;
    char *to;
    int64_t element, length, first, count;
} rows;

static void mix_doubles(void *to, const void *a, double a_weight, const void *b, double b_weight,
                        int64_t count) {
    for (int64_t i = 0; i < count; i++)
        ((double *)to)[i] =
            (((const double *)a)[i] * a_weight) + (((const double *)b)[i] * b_weight);
}

static rows rows_of(td_call *call, int64_t length) {
    const td_tensor *x = td_input(call, 0);
    return (rows){.mix =
                      x->dtype == TD_FLOAT32 ? td_blend(td_job_isa(call->job))->mix : mix_doubles,
                  .from = x->data,
                  .to = td_output(call, 0)->data,
                  .element = (int64_t)td_dtype_size(x->dtype),
                  .length = length,
                  .count = length};
}

static rows some_columns(rows all, int64_t block, int64_t width) {
    all.first = block * width;
    all.count = TD_MIN(width, all.length - all.first);
    return all;
}

static const void *input_row(const rows *r, int64_t row) {
    return r->from + (((row * r->length) + r->first) * r->element);
}

static void *output_row(const rows *r, int64_t row) {
    return r->to + (((row * r->length) + r->first) * r->element);
}

static void clear_row(const rows *r, int64_t row) {
    memset(output_row(r, row), 0, (size_t)(r->count * r->element));
}

static void add_row(const rows *r, int64_t to, int64_t from, double weight) {
    r->mix(output_row(r, to), output_row(r, to), 1, input_row(r, from), weight, r->count);
}

/* ---- Blend and Spread ---- */

typedef struct {
    bool spreads;
    int64_t outer, length;         /* the elements of the axes before the axis, and after it */
    int64_t inputs, outputs, taps; /* along the axis */
    int64_t width, blocks;         /* into which rows are cut */

    /* Set by each run, in its own copy. */
    rows rows;
    const int64_t *indices;
    const void *weights;
} blend;

static double weight_of(const blend *b, int64_t entry) {
    return b->rows.element == sizeof(float) ? ((const float *)b->weights)[entry]
                                            : ((const double *)b->weights)[entry];
}

/* An item is a block of an output row. */
static void blend_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const blend *b = context;
    for (int64_t item = first; item < end; item++) {
        int64_t row = item / b->blocks;
        int64_t base = row / b->outputs * b->inputs, entry = row % b->outputs * b->taps;
        rows r = some_columns(b->rows, item % b->blocks, b->width);
        if (b->taps == 1)
            clear_row(&r, row);
        else
            r.mix(output_row(&r, row), input_row(&r, base + b->indices[entry]), weight_of(b, entry),
                  input_row(&r, base + b->indices[entry + 1]), weight_of(b, entry + 1), r.count);
        for (int64_t tap = b->taps == 1 ? 0 : 2; tap < b->taps; tap++)
            add_row(&r, row, base + b->indices[entry + tap], weight_of(b, entry + tap));
    }
}

/* The same for rows of one float, and taps that come in pairs. */
static void blend_floats(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const blend *b = context;
    const float *x = input_row(&b->rows, first / b->outputs * b->inputs), *weights = b->weights;
    float *y = output_row(&b->rows, 0);
    const int64_t *indices = b->indices, taps = b->taps, entries = b->outputs * taps;
    for (int64_t row = first, entry = first % b->outputs * taps; row < end; row++) {
        float sum = 0;
        for (int64_t last = entry + taps; entry < last; entry += 2)
            sum +=
                (x[indices[entry]] * weights[entry]) + (x[indices[entry + 1]] * weights[entry + 1]);
        y[row] = sum;
        if (entry == entries) {
            entry = 0;
            x += b->inputs;
        }
    }
}

/* An item is a block of columns, along the whole axis. */
static void spread_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const blend *b = context;
    for (int64_t item = first; item < end; item++) {
        int64_t from = item / b->blocks * b->inputs, to = item / b->blocks * b->outputs;
        rows r = some_columns(b->rows, item % b->blocks, b->width);
        for (int64_t row = 0; row < b->outputs; row++)
            clear_row(&r, to + row);
        for (int64_t row = 0, entry = 0; row < b->inputs; row++)
            for (int64_t tap = 0; tap < b->taps; tap++, entry++)
                add_row(&r, to + b->indices[entry], from + row, weight_of(b, entry));
    }
}

static td_status prepare_blend(td_call *call, void *memory) {
    blend *state = memory;
    const td_shape *x = &td_input(call, 0)->shape;
    int axis = (int)td_attr_int(call->attrs, "axis");
    state->spreads = td_attr_find(call->attrs, "size") != NULL;
    state->outer = td_shape_product(x, 0, axis);
    state->length = td_shape_product(x, axis + 1, x->rank);
    state->inputs = x->sizes[axis];
    state->outputs = td_output(call, 0)->shape.sizes[axis];
    state->taps = td_input(call, 1)->shape.sizes[1];
    state->width = TD_MIN(state->length, state->spreads ? COLUMNS_PER_TILE : PRODUCTS_PER_TILE / 4);
    state->blocks = td_divide_up(state->length, state->width);
    return TD_OK;
}

static td_status run_blend(td_call *call) {
    blend b = *(const blend *)call->state;
    b.rows = rows_of(call, b.length);
    b.indices = td_input(call, 1)->data;
    b.weights = td_input(call, 2)->data;
    int64_t grain = PRODUCTS_PER_TILE / b.width / b.taps;
    if (b.spreads)
        return td_parallel_ranges(call->job, b.outer * b.blocks,
                                  TD_MAX(1, grain / (b.inputs + b.outputs)), spread_rows, &b);
    bool scalar = b.length == 1 && b.rows.element == sizeof(float) && b.taps % 2 == 0;
    return td_parallel_ranges(call->job, b.outer * b.outputs * b.blocks, TD_MAX(1, grain),
                              scalar ? blend_floats : blend_rows, &b);
}

/* ---- RegionPool and RegionSpread ---- */

typedef struct {
    int64_t bins[2], sampling_ratio;
    double scale;
    bool half_pixel;
    enum { AVERAGE, MAXIMUM, SPREAD } action;

    /* Set by each run, in its own copy. */
    rows rows; /* of pixels, and of bins */
    const td_tensor *rois, *images;
    int64_t count, size[2];
    int64_t region; /* that is being spread */
} regions;

static td_bin_axis bin_along(const regions *g, int64_t region, int axis, int64_t bin) {
    double shift = g->half_pixel ? 0.5 : 0;
    double low = (td_tensor_double(g->rois, (4 * region) + 1 - axis) * g->scale) - shift;
    double high = (td_tensor_double(g->rois, (4 * region) + 3 - axis) * g->scale) - shift;
    return td_bin_along(low, g->half_pixel ? high : fmax(high, low + 1), bin, g->bins[axis],
                        g->sampling_ratio, g->size[axis]);
}

/* ONNX's maximum is of the weighted pixels, rather than of the samples that they sum to. */
static void raise_row(const rows *r, int64_t to, int64_t from, double weight, bool is_first) {
    for (int64_t i = 0; i < r->count; i++) {
        if (r->element == sizeof(float)) {
            float *y = (float *)output_row(r, to) + i;
            float term = ((const float *)input_row(r, from))[i] * (float)weight;
            *y = is_first ? term : TD_MAX(*y, term);
        } else {
            double *y = (double *)output_row(r, to) + i;
            double term = ((const double *)input_row(r, from))[i] * weight;
            *y = is_first ? term : TD_MAX(*y, term);
        }
    }
}

static void visit_bin(const regions *g, const rows *r, int64_t bin) {
    int64_t region = bin / g->bins[1] / g->bins[0];
    int64_t top = td_tensor_int(g->images, region) * g->size[0];
    td_bin_axis down = bin_along(g, region, 0, bin / g->bins[1] % g->bins[0]);
    td_bin_axis across = bin_along(g, region, 1, bin % g->bins[1]);
    double count = down.count * across.count, seen = 0;
    td_sample_axis y, x;
    for (int64_t i = down.first; i < down.end; i++) {
        for (int64_t j = across.first; j < across.end; j++) {
            if (!td_sample_along(&down, i, &y) || !td_sample_along(&across, j, &x))
                continue;
            for (int corner = 0; corner < 4; corner++) {
                int64_t pixel = ((top + y.pixels[corner / 2]) * g->size[1]) + x.pixels[corner % 2];
                double weight = y.weights[corner / 2] * x.weights[corner % 2];
                if (g->action == MAXIMUM)
                    raise_row(r, bin, pixel, weight, seen == 0 && corner == 0);
                else if (g->action == AVERAGE)
                    add_row(r, bin, pixel, weight / count);
                else
                    add_row(r, pixel, bin, weight / count);
            }
            seen++;
        }
    }
    if (g->action == MAXIMUM && seen > 0 && seen < count)
        raise_row(r, bin, top * g->size[1], 0, false);
}

static void pool_bins(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const regions *g = context;
    for (int64_t bin = first; bin < end; bin++) {
        clear_row(&g->rows, bin);
        visit_bin(g, &g->rows, bin);
    }
}

static void spread_region(void *context, int64_t block, void *scratch) {
    (void)scratch;
    const regions *g = context;
    rows r = some_columns(g->rows, block, COLUMNS_PER_TILE / 2);
    int64_t bins = g->bins[0] * g->bins[1];
    for (int64_t bin = 0; bin < bins; bin++)
        visit_bin(g, &r, (g->region * bins) + bin);
}

static td_status prepare_regions(td_call *call, void *memory) {
    regions *state = memory;
    const td_attr *attrs = call->attrs;
    state->bins[0] = td_attr_int(attrs, "output_height");
    state->bins[1] = td_attr_int(attrs, "output_width");
    state->sampling_ratio = td_attr_int(attrs, "sampling_ratio");
    state->scale = td_attr_float(attrs, "spatial_scale");
    state->half_pixel = td_attr_is(attrs, "coordinate_transformation_mode", "half_pixel");
    state->action = td_attr_is(attrs, "mode", "avg") ? AVERAGE : MAXIMUM;
    return TD_OK;
}

static td_status read_regions(td_call *call, const td_shape *image, regions *g) {
    *g = *(const regions *)call->state;
    g->rows = rows_of(call, image->sizes[3]);
    g->rois = td_input(call, 1);
    g->images = td_input(call, 2);
    g->count = g->images->shape.sizes[0];
    g->size[0] = image->sizes[1];
    g->size[1] = image->sizes[2];
    for (int64_t i = 0; i < g->count; i++) {
        int64_t index = td_tensor_int(g->images, i);
        if (index < 0 || index >= image->sizes[0])
            return TD_REFUSE(call, "batch index %" PRId64 " is out of range for %" PRId64 " images",
                             index, image->sizes[0]);
    }
    return TD_OK;
}

static td_status run_region_pool(td_call *call) {
    regions g;
    TD_TRY(read_regions(call, &td_input(call, 0)->shape, &g));
    int64_t samples = g.sampling_ratio > 0
                          ? g.sampling_ratio * g.sampling_ratio
                          : td_divide_up(g.size[0], g.bins[0]) * td_divide_up(g.size[1], g.bins[1]);
    return td_parallel_ranges(call->job, td_shape_product(&td_output(call, 0)->shape, 0, 3),
                              PRODUCTS_PER_TILE / samples / TD_MAX(g.rows.length, TD_MAX_LANES),
                              pool_bins, &g);
}

static td_status run_region_spread(td_call *call) {
    td_tensor *y = td_output(call, 0);
    regions g;
    TD_TRY(read_regions(call, &y->shape, &g));
    g.action = SPREAD;
    memset(y->data, 0, td_tensor_bytes(y));
    for (; g.region < g.count; g.region++)
        TD_TRY(td_parallel(call->job, td_divide_up(g.rows.length, COLUMNS_PER_TILE / 2),
                           spread_region, &g));
    return TD_OK;
}

// clang-format off
#define KERNELS(op, run, ...)                                                                  \
    {op, TD_ONLY(TD_FLOAT32), run, __VA_ARGS__},                                                       \
    {op, TD_FLOATS, run, TD_REFERENCE, .computes_in = TD_FLOAT64, __VA_ARGS__}
// clang-format on

static const td_kernel kernels[] = {
    KERNELS("Blend", run_blend, TD_PREPARE(prepare_blend, blend)),
    KERNELS("Spread", run_blend, TD_PREPARE(prepare_blend, blend)),
    KERNELS("RegionPool", run_region_pool, TD_PREPARE(prepare_regions, regions)),
    KERNELS("RegionSpread", run_region_spread, TD_PREPARE(prepare_regions, regions)),
};
TD_REGISTER_KERNELS(kernels);
