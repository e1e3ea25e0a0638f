/* Depthwise convolution of channels-last float32 images, along the channels. Each routine handles
 * `count` output pixels of one row, from `pixel` on. */
#pragma once

#include "compute/cpu/gemm.h"
#include "compute/ops/conv.h"

typedef struct {
    /* The filter is in panels. `y` and the epilogue are those of the first pixel. */
    void (*convolve)(const td_conv *conv, const float *x, const float *filter, td_pixel pixel,
                     int64_t count, float *y, int64_t y_stride, const td_epilogue *epilogue);

    /* Adds to `sums`, which is [taps, channels]. `y_gradient` is that of the first pixel. */
    void (*add_filter_gradient)(const td_conv *conv, const float *x, const float *y_gradient,
                                td_pixel pixel, int64_t count, float *sums);
} td_depthwise_routines;
TD_DECLARE_ROUTINES(td_depthwise_routines, td_depthwise);
