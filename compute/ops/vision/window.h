/* The geometry of a window that slides over images, which convolutions and pools share.
 *
 * The public ops take ONNX's [N, C, spatial...] tensors. They expand into internal ops on
 * channels-last tensors, [N, spatial..., C], between two transposes that passes then cancel. An
 * internal op's attributes spell out its whole window, so a gradient has those of its op.
 *
 * A tap is one position in the window: a 3 x 3 filter has nine. */
#pragma once

#include "compute/core/rounding.h"
#include "compute/graph/builder/builder.h"
#include "compute/ops/vision/window_geometry.h"

/* The attributes that public ops have in common, and all those of an internal op's window. */
// clang-format off
#define TD_PUBLIC_WINDOW_ATTRS                                                                     \
    {TD_STRING("auto_pad", "NOTSET"), .choices = "NOTSET|SAME_UPPER|SAME_LOWER|VALID"},            \
    {TD_OPTIONAL_ATTR("dilations", TD_ATTR_INTS), TD_POSITIVE},                                    \
    {TD_OPTIONAL_ATTR("pads", TD_ATTR_INTS), TD_NOT_NEGATIVE},                                     \
    {TD_OPTIONAL_ATTR("strides", TD_ATTR_INTS), TD_POSITIVE}
#define TD_WINDOW_ATTRS                                                                            \
    {TD_REQUIRED_ATTR("input", TD_ATTR_INTS)},                                                     \
    {TD_REQUIRED_ATTR("output", TD_ATTR_INTS)},                                                    \
    {TD_REQUIRED_ATTR("kernel", TD_ATTR_INTS)},                                                    \
    {TD_REQUIRED_ATTR("strides", TD_ATTR_INTS)},                                                   \
    {TD_REQUIRED_ATTR("dilations", TD_ATTR_INTS)},                                                 \
    {TD_REQUIRED_ATTR("pads_before", TD_ATTR_INTS)},                                               \
    {TD_REQUIRED_ATTR("pads_after", TD_ATTR_INTS)}
// clang-format on

/* Checks a public op's attributes against its channels-first input `x` and its kernel's sizes.
 * For a transposed op, which spreads each element of `x` over a window, `x` is the window's output
 * and the op's result is the window's input. */
TD_MUST_USE td_status td_window_parse(const td_attr *attrs, const td_shape *x, td_ints kernel,
                                      td_window *window, td_error *error);
TD_MUST_USE td_status td_window_parse_transposed(const td_attr *attrs, const td_shape *x,
                                                 td_ints kernel, td_window *window,
                                                 td_error *error);

/* The same for a pool, whose window may overhang its input, and whose pads may be negative. */
TD_MUST_USE td_status td_window_parse_pool(const td_attr *attrs, const td_shape *x,
                                           td_window *window, td_error *error);

/* An internal op's attributes: the window's, and then those of `others` that are not a window's. */
const td_attr *td_window_attrs(td_builder *builder, const td_window *window, const td_attr *others);
td_window td_window_of(const td_attr *attrs);

/* [batch, spatial..., channels] */
td_shape td_window_input_shape(const td_window *window, int64_t batch, int64_t channels);
td_shape td_window_output_shape(const td_window *window, int64_t batch, int64_t channels);

/* The number of pixels in one input image, and in one output image. */
int64_t td_window_inputs(const td_window *window);
int64_t td_window_outputs(const td_window *window);

/* The number of taps. Use it only for a convolution, since a pool's may overflow. */
int64_t td_window_taps(const td_window *window);

/* Whether each output reads the input in its own place, and no other. */
bool td_window_is_pointwise(const td_window *window);

/* True only if no window can lie wholly on the padding. */
bool td_window_is_never_empty(const td_window *window);

/* Transposes [N, C, spatial...] into [N, spatial..., C], and back. */
td_value *td_channels_last(td_builder *builder, td_value *x);
td_value *td_channels_first(td_builder *builder, td_value *x);

/* Whether a Transpose node is like the first, or the second, of those. */
bool td_makes_channels_last(const td_node *transpose);
bool td_restores_channels_first(const td_node *transpose);

static inline int64_t td_channel_count(const td_shape *channels_last) {
    return channels_last->sizes[channels_last->rank - 1];
}

/* From the first tap to the last. */
static inline int64_t td_window_span(const td_window_axis *axis) {
    return ((axis->kernel - 1) * axis->dilation) + 1;
}

/* What one output reads: on each axis, `count` taps from `first_tap` on. The first of them all is
 * at pixel `first_pixel` of the image, and an axis's next is `step` pixels on. */
typedef struct {
    int64_t first_pixel;
    int64_t first_tap[TD_WINDOW_AXES], count[TD_WINDOW_AXES], step[TD_WINDOW_AXES];
} td_footprint;

static inline td_footprint td_window_footprint(const td_window *window,
                                               const int64_t output[TD_WINDOW_AXES]) {
    td_footprint footprint = {0};
    int64_t pixels = 1;
    for (int i = TD_WINDOW_AXES - 1; i >= 0; i--) {
        const td_window_axis *axis = &window->axes[i];
        int64_t start = td_window_start(axis, output[i]);
        td_interval taps = td_steps_within(start, axis->dilation, axis->kernel, axis->input);
        footprint.first_tap[i] = taps.first;
        footprint.count[i] = taps.end - taps.first;
        if (footprint.count[i] > 0)
            footprint.first_pixel += (start + (taps.first * axis->dilation)) * pixels;
        if (footprint.count[i] > 1)
            footprint.step[i] = axis->dilation * pixels;
        pixels *= axis->input;
    }
    return footprint;
}

/* Visits the taps of a footprint, which are those that lie on the image and not on its padding. */
#define TD_FOR_EACH_TAP(tap, footprint)                                                            \
    for (td_tap tap = td_first_tap(footprint); (tap).valid; td_next_tap(footprint, &(tap)))

typedef struct {
    bool valid;
    int64_t pixel, at[TD_WINDOW_AXES];
} td_tap;

static inline td_tap td_first_tap(const td_footprint *footprint) {
    const int64_t *count = footprint->count;
    return (td_tap){count[0] > 0 && count[1] > 0 && count[2] > 0, footprint->first_pixel, {0}};
}

static inline bool td_next_tap_along(const td_footprint *footprint, td_tap *tap, int axis) {
    tap->pixel += footprint->step[axis];
    if (++tap->at[axis] < footprint->count[axis])
        return true;
    tap->pixel -= footprint->step[axis] * footprint->count[axis];
    tap->at[axis] = 0;
    return false;
}

static inline void td_next_tap(const td_footprint *footprint, td_tap *tap) {
    tap->valid = td_next_tap_along(footprint, tap, 2) || td_next_tap_along(footprint, tap, 1) ||
                 td_next_tap_along(footprint, tap, 0);
}

/* Its place among all the taps of a convolution's filter. */
static inline int64_t td_tap_index(const td_window *window, const td_footprint *footprint,
                                   const td_tap *tap) {
    int64_t plane = footprint->first_tap[0] + tap->at[0];
    int64_t row = (plane * window->axes[1].kernel) + footprint->first_tap[1] + tap->at[1];
    return (row * window->axes[2].kernel) + footprint->first_tap[2] + tap->at[2];
}

/* The place along each axis of the filter's tap with that index. */
static inline void td_tap_at(const td_window *window, int64_t index, int64_t at[TD_WINDOW_AXES]) {
    for (int i = TD_WINDOW_AXES - 1; i >= 0; i--) {
        at[i] = index % window->axes[i].kernel;
        index /= window->axes[i].kernel;
    }
}

/* An output pixel of a batch. */
typedef struct {
    int64_t image, at[TD_WINDOW_AXES];
} td_pixel;

static inline td_pixel td_pixel_at(const td_window *window, int64_t index) {
    td_pixel pixel;
    for (int i = TD_WINDOW_AXES - 1; i >= 0; i--) {
        pixel.at[i] = index % window->axes[i].output;
        index /= window->axes[i].output;
    }
    pixel.image = index;
    return pixel;
}

/* How many of the next `most` pixels are in the same row. */
static inline int64_t td_pixels_in_row(const td_window *window, const td_pixel *pixel,
                                       int64_t most) {
    return TD_MIN(most, window->axes[2].output - pixel->at[2]);
}

/* Moves on by `count` pixels, which must not pass the end of the row. */
static inline void td_pixel_advance(const td_window *window, td_pixel *pixel, int64_t count) {
    for (int i = TD_WINDOW_AXES - 1; i >= 0; i--, count = 1) {
        pixel->at[i] += count;
        if (pixel->at[i] < window->axes[i].output)
            return;
        pixel->at[i] = 0;
    }
    pixel->image++;
}

/* The line of the batch that a pixel's tap reads, or -1. */
static inline int64_t td_line_under(const td_window *window, const td_pixel *pixel,
                                    const int64_t *tap) {
    int64_t line = pixel->image;
    for (int i = 0; i < 2; i++) {
        const td_window_axis *axis = &window->axes[i];
        int64_t at = td_window_start(axis, pixel->at[i]) + (tap[i] * axis->dilation);
        if (at < 0 || at >= axis->input)
            return -1;
        line = (line * axis->input) + at;
    }
    return line;
}
