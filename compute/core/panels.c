#include "compute/core/panels.h"

#include "compute/core/rounding.h"

#include <string.h>

#define ROWS_PER_TILE 4096

td_panel_matrix td_panel_matrix_of(td_format format, const td_shape *shape) {
    if (format == TD_PANELS_LAST || format == TD_BYTE_PANELS_LAST ||
        format == TD_HALF_PANELS_LAST || format == TD_WORD_PANELS_LAST)
        return (td_panel_matrix){.columns = shape->sizes[1],
                                 .channels = shape->sizes[0],
                                 .taps = 1,
                                 .column_stride = 1,
                                 .channel_stride = shape->sizes[1]};
    const int first_tap_axis = format == TD_WORD_PANELS_ROWS ? shape->rank : 2;
    int64_t taps = td_shape_product(shape, first_tap_axis, shape->rank);
    int64_t channels = td_shape_product(shape, 1, first_tap_axis);
    return (td_panel_matrix){.columns = shape->sizes[0],
                             .channels = channels,
                             .taps = taps,
                             .column_stride = channels * taps,
                             .channel_stride = taps};
}

/* Rows of TD_PANEL_WIDTH elements, counted through all the panels. */
static int64_t panel_row_count(const td_panel_matrix *m) {
    return td_divide_up(m->columns, TD_PANEL_WIDTH) * m->channels * m->taps;
}

size_t td_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape) {
    td_panel_matrix m = td_panel_matrix_of(format, shape);
    return (size_t)panel_row_count(&m) * TD_PANEL_WIDTH * td_dtype_size(dtype);
}

/* Where a panel's row starts in the plain format, and how many of its elements are not padding. */
typedef struct {
    int64_t start, width;
} plain_row;

static plain_row find_plain_row(const td_panel_matrix *m, int64_t row) {
    int64_t depth = m->channels * m->taps;
    int64_t column = row / depth * TD_PANEL_WIDTH, k = row % depth;
    return (plain_row){.start = td_panel_matrix_offset(m, k, column),
                       .width = TD_MIN(TD_PANEL_WIDTH, m->columns - column)};
}

typedef struct {
    td_panel_matrix matrix;
    size_t size; /* of an element */
    const char *from;
    char *to;
} conversion;

/* Strides count elements. */
static void copy_elements(const conversion *work, int64_t to, int64_t to_stride, int64_t from,
                          int64_t from_stride, int64_t count) {
    for (int64_t i = 0; i < count; i++, to += to_stride, from += from_stride) {
        if (work->size == sizeof(float))
            ((float *)work->to)[to] = ((const float *)work->from)[from];
        else
            ((uint16_t *)work->to)[to] = ((const uint16_t *)work->from)[from];
    }
}

static void pack_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const conversion *work = context;
    int64_t stride = work->matrix.column_stride;
    for (int64_t row = first; row < end; row++) {
        plain_row plain = find_plain_row(&work->matrix, row);
        if (plain.width < TD_PANEL_WIDTH)
            memset(work->to + (row * TD_PANEL_WIDTH * work->size), 0, TD_PANEL_WIDTH * work->size);
        copy_elements(work, row * TD_PANEL_WIDTH, 1, plain.start, stride, plain.width);
    }
}

static void unpack_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const conversion *work = context;
    int64_t stride = work->matrix.column_stride;
    for (int64_t row = first; row < end; row++) {
        plain_row plain = find_plain_row(&work->matrix, row);
        copy_elements(work, plain.start, stride, row * TD_PANEL_WIDTH, 1, plain.width);
    }
}

td_status td_panels_pack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                         const void *plain, void *packed) {
    conversion work = {td_panel_matrix_of(format, shape), td_dtype_size(dtype), .from = plain,
                       .to = packed};
    return td_parallel_ranges(job, panel_row_count(&work.matrix), ROWS_PER_TILE, pack_rows, &work);
}

td_status td_panels_unpack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                           const void *packed, void *plain) {
    conversion work = {td_panel_matrix_of(format, shape), td_dtype_size(dtype), .from = packed,
                       .to = plain};
    return td_parallel_ranges(job, panel_row_count(&work.matrix), ROWS_PER_TILE, unpack_rows,
                              &work);
}
