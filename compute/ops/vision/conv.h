/* The internal convolutions, on channels-last images and with the filter in ONNX's order,
 * [groups * outputs, inputs, kernel...]. Each of the first three has its gradients in the others.
 *
 *   Convolve(X, W)                   reads the window's input, and writes its output
 *   ConvolveTransposed(Y, W)         reads the window's output, and writes its input
 *   ConvolveFilterGradient(X, dY)    reads both, and writes a filter
 *   WinogradConvolve(X, U, ..., W)   a 3 x 3 Convolve, with U = WinogradFilter(W)
 *   WinogradFilterGradient(X, dY)    a 3 x 3 ConvolveFilterGradient
 *   PointwiseDepthwise(X, W, ...)    a depthwise Convolve of a 1 x 1 one with the same activation
 *
 * Those that write images have the epilogue of compute/ops/common/epilogue.h. Until the graph is
 * fused, only its shift is used. */
#pragma once

#include "compute/ops/common/epilogue.h"
#include "compute/ops/vision/window.h"

enum { TD_CONV_X, TD_CONV_FILTER, TD_CONV_SHIFT, TD_CONV_SCALE, TD_CONV_RESIDUAL };
enum { TD_POINTWISE_FILTER = TD_CONV_RESIDUAL + 1, TD_POINTWISE_SHIFT, TD_POINTWISE_SCALE };
enum { TD_WINOGRAD_ORIGINAL = TD_CONV_RESIDUAL + 1 };

/* Bounds the pixels in the lines of input that one line of a PointwiseDepthwise's output reads. */
#define TD_MOST_BAND_PIXELS 2048

typedef struct {
    td_window window;
    int64_t batch, groups;
    int64_t inputs, outputs; /* the channels of one group, in the window's input and output */
} td_conv;

// clang-format off
#define TD_GROUP_ATTR {TD_INT("group", 1), .range = TD_POSITIVE}
/* The attributes of Conv, and of the other public convolutions. */
#define TD_CONV_ATTRS                                                                              \
    TD_PUBLIC_WINDOW_ATTRS, TD_GROUP_ATTR,                                                         \
    {TD_OPTIONAL_ATTR("kernel_shape", TD_ATTR_INTS), TD_POSITIVE}
// clang-format on

/* Checks such an op's first two inputs, its images and its filter, against its attributes. */
td_window td_checked_conv_window(td_builder *builder, const td_node *node, bool transposed);

/* Of any of the first three, from the shapes of one of its images and of its filter. */
td_conv td_conv_of(const td_attr *attrs, const td_shape *images, const td_shape *filter);

static inline bool td_conv_is_depthwise(const td_conv *conv) {
    return conv->groups > 1 && conv->inputs == 1 && conv->outputs == 1;
}

/* The filter as a stack of [channels, taps] matrices, which a GPU reads transposed. */
static inline td_shape td_conv_filter_stack(const td_conv *conv) {
    int64_t taps = td_window_taps(&conv->window);
    return td_conv_is_depthwise(conv) ? TD_SHAPE(1, conv->groups, taps)
                                      : TD_SHAPE(conv->groups * conv->outputs, conv->inputs, taps);
}

static inline td_conv td_conv_with_channels_swapped(td_conv conv) {
    int64_t inputs = conv.inputs;
    conv.inputs = conv.outputs;
    conv.outputs = inputs;
    return conv;
}

/* Winograd's method makes a square of `tile` x `tile` outputs from this many products. */
static inline int64_t td_winograd_points(int64_t tile) {
    return (tile + 2) * (tile + 2);
}

/* Of WinogradFilter's result: for each point, the [inputs, outputs] matrix in panels. */
td_shape td_winograd_filter_shape(const td_shape *filter, int64_t tile, bool transposed);

/* How many such squares cover one output image. */
static inline int64_t td_winograd_squares(const td_window *window, int64_t tile) {
    return td_divide_up(window->axes[1].output, tile) * td_divide_up(window->axes[2].output, tile);
}

/* With more channels, a worker could not hold enough squares. */
#define TD_WINOGRAD_CHANNELS 2048

/* The most squares that fit into a worker's scratch, with padding and some of their products. */
static inline int64_t td_winograd_block(int64_t points, int64_t inputs) {
    return (int64_t)(TD_SCRATCH_BYTES / sizeof(float)) / (points * (inputs + 144));
}
