/* Depthwise convolution of channels-last float32 images, along the channels. Each routine handles
 * `count` output pixels of one row, from `pixel` on. */
#pragma once

#include "compute/cpu/gemm.h"
#include "compute/ops/vision/conv.h"

/* Groups of 4 or 8 are too narrow for a product, so `convolve` takes them too. */
static inline bool td_runs_along_channels(const td_conv *conv) {
    return td_conv_is_depthwise(conv) ||
           (conv->inputs == conv->outputs && (conv->inputs == 4 || conv->inputs == 8) &&
            conv->groups * conv->inputs % TD_PANEL_WIDTH == 0);
}

typedef struct {
    /* The filter is in panels. `y` and the epilogue are those of the first pixel. */
    void (*convolve)(const td_conv *conv, const float *x, const float *filter, td_pixel pixel,
                     int64_t count, float *y, int64_t y_stride, const td_epilogue *epilogue);

    /* Adds to `sums`, which is [taps, channels]. `y_gradient` is that of the first pixel. */
    void (*add_filter_gradient)(const td_conv *conv, const float *x, const float *y_gradient,
                                td_pixel pixel, int64_t count, float *sums);
} td_depthwise_routines;
TD_DECLARE_ROUTINES(td_depthwise_routines, td_depthwise);
