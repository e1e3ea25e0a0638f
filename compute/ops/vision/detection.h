/* The geometry of RoiAlign, which all back ends share. It expands into the first of two internal
 * ops, whose gradient is the second. They have its attributes, and work on channels-last tensors:
 *
 *   RegionPool(image [N, H, W, C], rois, batch_indices)                -> [R, height, width, C]
 *   RegionSpread(pooled [R, height, width, C], rois, batch_indices, like) -> the shape of `like` */
#pragma once

#include "protocol/attr.h"

#include <math.h>

/* Bounds `sampling_ratio`, and so the work for one output. */
#define TD_MAX_SAMPLING_RATIO 64

/* One bin's samples along one axis: sample i lies at `start + i * step`. Only those in
 * [first, end) may be near enough to the image to count. */
typedef struct {
    double start, step, count;
    int64_t first, end, size;
} td_bin_axis;

/* For a bin of a region that spans [low, high] in pixels, and is cut into `bins`. */
static inline td_bin_axis td_bin_along(double low, double high, int64_t bin, int64_t bins,
                                       int64_t sampling_ratio, int64_t size) {
    double width = (high - low) / (double)bins;
    td_bin_axis axis = {.count = sampling_ratio > 0 ? (double)sampling_ratio : ceil(width),
                        .end = sampling_ratio,
                        .size = size};
    axis.step = width / axis.count;
    axis.start = low + ((double)bin * width) + (axis.step / 2);
    if (sampling_ratio > 0 || !(axis.count >= 1 && axis.count < 0x1p52))
        return axis;
    /* Several samples are at least half a pixel apart, so only so many can fall on the image. */
    axis.first = (int64_t)fmin(fmax(floor((-1 - axis.start) / axis.step), 0), axis.count - 1);
    axis.end = (int64_t)fmin((double)(axis.first + (2 * size) + 6), axis.count);
    return axis;
}

/* The two pixels that a sample lies between. */
typedef struct {
    int64_t pixels[2];
    double weights[2];
} td_sample_axis;

/* False if the sample is more than a pixel outside the image, and so counts as 0. */
static inline bool td_sample_along(const td_bin_axis *axis, int64_t index, td_sample_axis *sample) {
    double at = axis->start + ((double)index * axis->step);
    if (!(at >= -1 && at <= (double)axis->size))
        return false;
    at = fmin(fmax(at, 0), (double)axis->size - 1);
    int64_t below = (int64_t)at;
    *sample = (td_sample_axis){{below, TD_MIN(below + 1, axis->size - 1)},
                               {1 - (at - (double)below), at - (double)below}};
    return true;
}
