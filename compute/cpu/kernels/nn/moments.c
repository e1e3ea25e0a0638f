/* ChannelMoments, which reads its images from memory once. A tile takes a part of some channels,
 * small enough to stay in the cache, and finds its mean and then the squared deviations from that.
 * The parts are joined in order, in float64. */
#include "compute/core/kernel.h"
#include "compute/core/rounding.h"
#include "compute/cpu/vector/row_reductions.h"

enum { TILE = 16384, LEAST_PART = 32, MOST_PART = 256 };

typedef struct {
    td_lines lines; /* images, pixels and channels */
    int64_t part_length, parts, strips;
} geometry;

typedef struct {
    geometry shape;
    const td_row_routines *routines;
    const float *x;
    float *part_means, *part_squares; /* [images, parts, channels] */
    float *means, *variances;
} moments;

static td_status prepare_moments(td_call *call, void *memory) {
    geometry *shape = memory;
    const td_shape *x = &td_input(call, 0)->shape;
    shape->lines = td_lines_of(x, 1, x->rank - 1);
    shape->part_length = TD_MIN(MOST_PART, TD_MAX(LEAST_PART, TILE / shape->lines.inner));
    shape->parts = td_divide_up(shape->lines.length, shape->part_length);
    shape->strips = td_divide_up(shape->lines.inner, TD_REDUCE_COLUMNS);
    return TD_OK;
}

static int64_t part_count(const geometry *shape) {
    return shape->lines.outer * shape->parts;
}

static size_t moments_workspace(td_call *call) {
    const geometry *shape = call->state;
    return 2 * (size_t)(part_count(shape) * shape->lines.inner) * sizeof(float);
}

static int64_t pixels_in(const geometry *shape, int64_t part) {
    return TD_MIN(shape->part_length, shape->lines.length - (part * shape->part_length));
}

/* An item is one strip of one part. */
static void measure_parts(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const moments *work = context;
    const geometry *shape = &work->shape;
    const int64_t channels = shape->lines.inner;
    for (int64_t item = first; item < end; item++) {
        const int64_t channel = item % shape->strips * TD_REDUCE_COLUMNS;
        const int64_t counted = item / shape->strips, part = counted % shape->parts;
        const int64_t pixel =
            (counted / shape->parts * shape->lines.length) + (part * shape->part_length);
        const int64_t at = (counted * channels) + channel;
        work->routines->column_moments(
            work->part_means + at, work->part_squares + at, work->x + (pixel * channels) + channel,
            pixels_in(shape, part), TD_MIN(TD_REDUCE_COLUMNS, channels - channel), channels);
    }
}

/* An item is one channel of one image. */
static void join_parts(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const moments *work = context;
    const geometry *shape = &work->shape;
    const int64_t channels = shape->lines.inner;
    for (int64_t item = first; item < end; item++) {
        const int64_t start = (item / channels * shape->parts * channels) + (item % channels);
        const float *means = work->part_means + start, *squares = work->part_squares + start;
        double sum = 0, spread = 0;
        for (int64_t part = 0; part < shape->parts; part++)
            sum += (double)pixels_in(shape, part) * means[part * channels];
        const double mean = sum / (double)shape->lines.length;
        for (int64_t part = 0; part < shape->parts; part++) {
            const double off = means[part * channels] - mean;
            spread += squares[part * channels] + ((double)pixels_in(shape, part) * off * off);
        }
        work->means[item] = (float)mean;
        work->variances[item] = (float)(spread / (double)shape->lines.length);
    }
}

static td_status run_moments(td_call *call) {
    const geometry *shape = call->state;
    const int64_t channels = shape->lines.inner;
    moments work = {.shape = *shape,
                    .routines = td_vector_rows(td_job_isa(call->job)),
                    .x = td_input(call, 0)->data,
                    .part_means = call->workspace,
                    .part_squares = (float *)call->workspace + (part_count(shape) * channels),
                    .means = td_output(call, 0)->data,
                    .variances = td_output(call, 1)->data};
    const int64_t item_size = pixels_in(shape, 0) * TD_MIN(channels, TD_REDUCE_COLUMNS);
    TD_TRY(td_parallel_ranges(call->job, part_count(shape) * shape->strips,
                              TILE / (item_size + TD_MAX_LANES), measure_parts, &work));
    return td_parallel_ranges(call->job, shape->lines.outer * channels,
                              TD_MAX(TD_MAX_LANES, TILE / 4 / (shape->parts + 1)), join_parts,
                              &work);
}

/* Its reference is LayerNorm, which it stands in for. */
static const td_kernel kernels[] = {
    {"ChannelMoments", TD_ONLY(TD_FLOAT32), run_moments, TD_PREPARE(prepare_moments, geometry),
     .workspace = moments_workspace},
};
TD_REGISTER_KERNELS(kernels);
