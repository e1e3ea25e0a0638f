#include "compute/core/panels.h"

#define ROWS_PER_TILE 4096

/* Row k = tap * channels + channel of the K x N matrix has its column n, in the plain layout, at
 * tap + channel * channel_stride + n * column_stride. */
typedef struct {
    int64_t columns, channels, taps;
    int64_t column_stride, channel_stride;
    float *plain, *panels;
    bool packing;
} matrix;

static matrix as_matrix(const td_shape *shape, td_layout layout) {
    if (layout == TD_PANELS_LAST)
        return (matrix){shape->sizes[1], shape->sizes[0], 1, 1, shape->sizes[1]};
    int64_t taps = td_shape_product(shape, 2, shape->rank);
    return (matrix){shape->sizes[0], shape->sizes[1], taps, shape->sizes[1] * taps, taps};
}

int64_t td_panels_count(const td_shape *shape, td_layout layout) {
    matrix m = as_matrix(shape, layout);
    return (m.columns + TD_PANEL_WIDTH - 1) / TD_PANEL_WIDTH * TD_PANEL_WIDTH * m.channels * m.taps;
}

/* Rows are counted through all the panels. */
static void convert_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const matrix *m = context;
    int64_t depth = m->channels * m->taps;
    for (int64_t row = first; row < end; row++) {
        int64_t column = row / depth * TD_PANEL_WIDTH, k = row % depth;
        int64_t width = TD_MIN(TD_PANEL_WIDTH, m->columns - column);
        float *packed = m->panels + (row * TD_PANEL_WIDTH);
        float *plain = m->plain + (k / m->channels) + (k % m->channels * m->channel_stride) +
                       (column * m->column_stride);
        if (m->packing)
            for (int64_t i = 0; i < TD_PANEL_WIDTH; i++)
                packed[i] = i < width ? plain[i * m->column_stride] : 0;
        else
            for (int64_t i = 0; i < width; i++)
                plain[i * m->column_stride] = packed[i];
    }
}

td_status td_panels_convert(td_job *job, const td_tensor *from, td_tensor *to) {
    bool packing = from->layout == TD_PLAIN;
    td_layout layout = packing ? to->layout : from->layout;
    matrix m = as_matrix(&from->shape, layout);
    m.packing = packing;
    m.plain = packing ? from->data : to->data;
    m.panels = packing ? to->data : from->data;
    return td_parallel_ranges(job, td_panels_count(&from->shape, layout) / TD_PANEL_WIDTH,
                              ROWS_PER_TILE, convert_rows, &m);
}
