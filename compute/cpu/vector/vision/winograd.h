/* The transforms of Winograd's method for 3 x 3 filters, on channels-last float32 images.
 *
 * The output is cut into squares of 2 x 2 or 4 x 4 pixels. A square's input and the filter are
 * each evaluated at td_winograd_points points, their channels are multiplied as matrices at each
 * point, and the square is interpolated from those products. */
#pragma once

#include "compute/cpu/gemm.h"
#include "compute/ops/vision/conv.h"

/* A matrix for each point. */
typedef struct {
    float *data;
    int64_t row_stride, point_stride;
} td_points;

/* Some squares of a batch, which are the matrices' rows, and some of their channels. */
typedef struct {
    const td_window *window;
    int64_t first, count;
    int64_t channels; /* of the images */
    int64_t first_channel, columns;
} td_squares;

typedef struct {
    void (*from_input)(const td_squares *squares, const float *x, td_points to);
    void (*to_output)(const td_squares *squares, td_points from, const td_epilogue *epilogue,
                      float *y);

    /* Each tap and each point is a run of `count` floats, a multiple of TD_PANEL_WIDTH. */
    void (*from_filter)(const float *taps, int64_t tap_stride, int64_t count, td_points to);

    /* The transposes of the last two, for the filter's gradient. */
    void (*from_output)(const td_squares *squares, const float *y, td_points to);
    void (*to_filter)(td_points from, int64_t count, float *taps, int64_t tap_stride);
} td_winograd_transforms;

typedef struct {
    td_winograd_transforms of_2, of_4;
} td_winograd_routines;
TD_DECLARE_ROUTINES(td_winograd_routines, td_winograd);
