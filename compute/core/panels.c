#include "compute/core/panels.h"

#include "compute/core/rounding.h"

#define ROWS_PER_TILE 4096

/* A tensor seen as a K x N matrix. In the plain format, row k = tap * channels + channel has its
 * column n at tap + channel * channel_stride + n * column_stride. */
typedef struct {
    int64_t columns, channels, taps;
    int64_t column_stride, channel_stride;
} matrix;

static matrix as_matrix(td_format format, const td_shape *shape) {
    if (format == TD_PANELS_LAST)
        return (matrix){.columns = shape->sizes[1],
                        .channels = shape->sizes[0],
                        .taps = 1,
                        .column_stride = 1,
                        .channel_stride = shape->sizes[1]};
    int64_t taps = td_shape_product(shape, 2, shape->rank);
    return (matrix){.columns = shape->sizes[0],
                    .channels = shape->sizes[1],
                    .taps = taps,
                    .column_stride = shape->sizes[1] * taps,
                    .channel_stride = taps};
}

/* Rows of TD_PANEL_WIDTH elements, counted through all the panels. */
static int64_t panel_row_count(const matrix *m) {
    return td_divide_up(m->columns, TD_PANEL_WIDTH) * m->channels * m->taps;
}

size_t td_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape) {
    matrix m = as_matrix(format, shape);
    return (size_t)panel_row_count(&m) * TD_PANEL_WIDTH * td_dtype_size(dtype);
}

/* Where a panel's row starts in the plain format, and how many of its elements are not padding. */
typedef struct {
    int64_t start, width;
} plain_row;

static plain_row find_plain_row(const matrix *m, int64_t row) {
    int64_t depth = m->channels * m->taps;
    int64_t column = row / depth * TD_PANEL_WIDTH, k = row % depth;
    int64_t tap = k / m->channels, channel = k % m->channels;
    return (plain_row){.start = tap + (channel * m->channel_stride) + (column * m->column_stride),
                       .width = TD_MIN(TD_PANEL_WIDTH, m->columns - column)};
}

typedef struct {
    matrix matrix;
    const float *from;
    float *to;
} conversion;

static void pack_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const conversion *work = context;
    int64_t stride = work->matrix.column_stride;
    for (int64_t row = first; row < end; row++) {
        plain_row plain = find_plain_row(&work->matrix, row);
        float *packed = work->to + (row * TD_PANEL_WIDTH);
        for (int64_t i = 0; i < TD_PANEL_WIDTH; i++)
            packed[i] = i < plain.width ? work->from[plain.start + (i * stride)] : 0;
    }
}

static void unpack_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const conversion *work = context;
    int64_t stride = work->matrix.column_stride;
    for (int64_t row = first; row < end; row++) {
        plain_row plain = find_plain_row(&work->matrix, row);
        const float *packed = work->from + (row * TD_PANEL_WIDTH);
        for (int64_t i = 0; i < plain.width; i++)
            work->to[plain.start + (i * stride)] = packed[i];
    }
}

td_status td_panels_pack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                         const void *plain, void *packed) {
    (void)dtype;
    conversion work = {as_matrix(format, shape), .from = plain, .to = packed};
    return td_parallel_ranges(job, panel_row_count(&work.matrix), ROWS_PER_TILE, pack_rows, &work);
}

td_status td_panels_unpack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                           const void *packed, void *plain) {
    (void)dtype;
    conversion work = {as_matrix(format, shape), .from = packed, .to = plain};
    return td_parallel_ranges(job, panel_row_count(&work.matrix), ROWS_PER_TILE, unpack_rows,
                              &work);
}
