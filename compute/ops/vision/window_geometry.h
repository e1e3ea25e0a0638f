/* The part of window.h that CUDA also compiles. */
#pragma once

#include "compute/ops/common/formulas.h"
#include "protocol/base/status.h"

#define TD_WINDOW_AXES 3

/* Bounds a kernel's size, a stride, a dilation and a pad, so that no product of two overflows. */
#define TD_WINDOW_LIMIT INT32_MAX

/* Tap t of output o reads input `o * stride + t * dilation - before`, if there is one. */
typedef struct {
    int64_t input, output, kernel, stride, dilation;
    int64_t before, after; /* the padding */
} td_window_axis;

typedef struct {
    int rank; /* the images' spatial axes, which are the last of `axes`; the others have size 1 */
    td_window_axis axes[TD_WINDOW_AXES];
} td_window;

typedef struct {
    int64_t first, end;
} td_interval;

/* The i in [0, count) for which `start + i * step` is in [0, size). */
TD_PORTABLE td_interval td_steps_within(int64_t start, int64_t step, int64_t count, int64_t size) {
    td_interval steps = {0, count};
    if (start < 0)
        steps.first = TD_MIN(count, (step - 1 - start) / step);
    if (start + ((count - 1) * step) >= size)
        steps.end = TD_MAX(steps.first, (size - start + step - 1) / step);
    return steps;
}

TD_PORTABLE int64_t td_window_start(const td_window_axis *axis, int64_t output) {
    return (output * axis->stride) - axis->before;
}

/* What WindowMean divides a window's sum by. */
typedef enum {
    TD_DIVIDE_BY_ONE,
    TD_DIVIDE_BY_INPUTS,
    TD_DIVIDE_BY_INPUTS_AND_PADS,
} td_divisor;

TD_PORTABLE double td_window_divisor(const td_window *window, const int64_t output[TD_WINDOW_AXES],
                                     td_divisor divisor) {
    double count = 1;
    for (int i = 0; i < TD_WINDOW_AXES && divisor != TD_DIVIDE_BY_ONE; i++) {
        const td_window_axis *axis = &window->axes[i];
        int64_t start = td_window_start(axis, output[i]), size = axis->input;
        if (divisor == TD_DIVIDE_BY_INPUTS_AND_PADS) {
            start += axis->before;
            size += axis->before + axis->after;
        }
        td_interval taps = td_steps_within(start, axis->dilation, axis->kernel, size);
        count *= (double)(taps.end - taps.first);
    }
    return TD_MAX(count, 1);
}
