/* The 3 x 3 depthwise convolution of channels-last float32 images, which is by far the commonest.
 * It is faster than depthwise.h, since a vector of channels keeps its whole filter in registers. */
#pragma once

#include "compute/cpu/gemm.h"
#include "compute/ops/vision/conv.h"

/* Windows are 3 wide and dense, and have their centres on the image. */
static inline bool td_is_three_wide(const td_window_axis *axis) {
    return axis->kernel == 3 && axis->dilation == 1 && axis->stride <= 2 && axis->before >= 0 &&
           axis->before <= 1 && td_window_start(axis, axis->output - 1) + 1 < axis->input &&
           axis->input >= 2;
}

static inline bool td_suits_depthwise3x3(const td_conv *conv, const td_epilogue *epilogue) {
    return td_conv_is_depthwise(conv) && conv->window.rank == 2 && !epilogue->residual &&
           td_is_three_wide(&conv->window.axes[1]) && td_is_three_wide(&conv->window.axes[2]);
}

typedef struct {
    /* Computes some whole lines of the output from `x`, which is one image. The filter is in
     * panels, `y` is the first of those lines, and its pixels are `y_stride` apart. */
    void (*convolve)(const td_conv *conv, const float *x, const float *filter, td_interval lines,
                     float *y, int64_t y_stride, const td_epilogue *epilogue);
} td_depthwise3x3_routines;
TD_DECLARE_ROUTINES(td_depthwise3x3_routines, td_depthwise3x3);
