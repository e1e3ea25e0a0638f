/* Fourier transforms, and the windows and filter banks that go with them. A complex tensor has its
 * real and imaginary parts along a last axis of size 2. */
#include "compute/core/call.h"
#include "compute/ops/common/expansion.h"

#include <math.h>

#define TWO_PI (2 * M_PI)

/* Transforms [rows, length, 2] along its length. The inverse is not divided by the length. */
static td_value *fourier(td_builder *builder, td_value *x, bool inverse) {
    return TD_OP_WITH(builder, "Fourier", TD_ATTRS(TD_INT("inverse", inverse)), x);
}

static void fourier_gradient(td_builder *builder, const td_node *node, td_value *const *gradients,
                             td_value **input_gradients) {
    input_gradients[0] = fourier(builder, gradients[0], !td_attr_int(node->attrs, "inverse"));
}

/* Cuts or pads [rows, length, 1 or 2] to [rows, `length`, 2]. */
static td_value *cut_or_pad(td_builder *builder, td_value *x, int64_t length) {
    x = td_slice(builder, x, 1, 0, TD_MIN(length, x->shape.sizes[1]));
    return TD_OP(
        builder, "Pad", x,
        TD_INT_LIST(builder, 0, 0, 0, 0, length - x->shape.sizes[1], 2 - x->shape.sizes[2]));
}

/* The inverse transform of a one-sided spectrum. Each frequency counts twice, for its mirror image,
 * except 0 and length / 2, which have none. Those are where 2 * frequency mod length is 0. */
static td_value *inverse_of_half(td_builder *builder, td_value *x, int64_t length) {
    x = td_slice(builder, x, 1, 0, TD_MIN((length / 2) + 1, x->shape.sizes[1]));
    td_value *doubled = td_affine(builder, td_arange(builder, x->shape.sizes[1]), 2, 0);
    td_value *mirrored =
        td_clip(builder, td_with_number(builder, "Mod", doubled, (double)length), 0, 1);
    td_value *weights = td_affine(builder, td_cast(builder, mirrored, x->dtype), 1, 1);
    x = TD_OP(builder, "Mul", x, td_along(builder, weights, 1, 3));
    return td_slice(builder, fourier(builder, cut_or_pad(builder, x, length), true), 2, 0, 1);
}

/* Along the axis before the last. */
static td_value *transform(td_builder *builder, td_value *x, int64_t length, bool inverse,
                           bool onesided) {
    td_shape shape = x->shape;
    int64_t *last = &shape.sizes[shape.rank - 2];
    TD_REQUIRE_SIZES(builder, length > 0 && length <= TD_MAX_ELEMENTS, TD_SIZES(length),
                     "a transform cannot have the length %" PRId64, length);
    x = td_reshape(builder, x,
                   TD_SHAPE(td_shape_product(&shape, 0, shape.rank - 2), last[0], last[1]));
    td_value *y = inverse && onesided ? inverse_of_half(builder, x, length)
                                      : fourier(builder, cut_or_pad(builder, x, length), inverse);
    if (inverse)
        y = td_with_number(builder, "Div", y, (double)length);
    else if (onesided)
        y = td_slice(builder, y, 1, 0, (length / 2) + 1);
    last[0] = y->shape.sizes[1];
    last[1] = y->shape.sizes[2];
    return td_reshape(builder, y, shape);
}

static td_value *checked_signal(td_builder *builder, td_value *x) {
    TD_REQUIRE(builder, x->shape.rank >= 2, "the signal has rank %d and needs at least rank 2",
               x->shape.rank);
    int64_t parts = x->shape.sizes[x->shape.rank - 1];
    TD_REQUIRE_SIZES(
        builder, parts == 1 || parts == 2, TD_SIZES(parts),
        "the last axis has size %" PRId64 ", and needs 1 for real numbers or 2 for complex", parts);
    return td_cast(builder, x, td_working_dtype(x->dtype));
}

static void expand_dft(td_builder *builder, const td_node *node, td_value **outputs) {
    bool inverse = td_attr_int(node->attrs, "inverse");
    bool onesided = td_attr_int(node->attrs, "onesided");
    td_value *x = checked_signal(builder, node->inputs[0]);
    int rank = x->shape.rank,
        axis = td_build_axis(builder, td_sizing_int_or(builder, node, 2, -2), rank);
    TD_REQUIRE(builder, axis < rank - 1, "the last axis holds complex parts, and has no transform");
    int64_t size = x->shape.sizes[axis];
    int64_t length =
        td_sizing_int_or(builder, node, 1, inverse && onesided ? 2 * (size - 1) : size);
    td_value *y =
        transform(builder, td_move_axis(builder, x, axis, rank - 2), length, inverse, onesided);
    outputs[0] = td_cast(builder, td_move_axis(builder, y, rank - 2, axis), node->inputs[0]->dtype);
}

static void expand_stft(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { SIGNAL, FRAME_STEP, WINDOW, FRAME_LENGTH };
    bool onesided = td_attr_int(node->attrs, "onesided");
    td_value *x = node->inputs[SIGNAL], *window = node->inputs[WINDOW];
    if (x->shape.rank == 2) /* PyTorch's older exporter leaves a real signal's last axis out. */
        x = td_reshape(builder, x, TD_SHAPE(x->shape.sizes[0], x->shape.sizes[1], 1));
    else
        td_require_rank(builder, node, SIGNAL, 3);
    td_require_rank(builder, node, WINDOW, 1);
    x = checked_signal(builder, x);
    int64_t size = x->shape.sizes[1], step = td_sizing_int_or(builder, node, FRAME_STEP, 0);
    int64_t length =
        td_sizing_int_or(builder, node, FRAME_LENGTH, window ? window->shape.sizes[0] : size);
    TD_REQUIRE_SIZES(builder, step > 0, TD_SIZES(step),
                     "frame_step is %" PRId64 " and must be positive", step);
    TD_REQUIRE_SIZES(builder, length > 0 && length <= size, TD_SIZES(length, size),
                     "frames of %" PRId64 " cannot be cut from a signal of %" PRId64, length, size);
    td_require_shape(builder, node, WINDOW, TD_SHAPE(length));

    td_value *starts = td_affine(builder, td_arange(builder, ((size - length) / step) + 1),
                                 (double)TD_MIN(step, size), 0);
    td_value *places =
        TD_OP(builder, "Add", td_along(builder, starts, 0, 2), td_arange(builder, length));
    td_value *frames = TD_OP_WITH(builder, "Gather", TD_ATTRS(TD_INT("axis", 1)), x, places);
    if (window)
        frames = TD_OP(builder, "Mul", frames,
                       td_along(builder, td_cast(builder, window, x->dtype), 0, 2));
    outputs[0] = td_cast(builder, transform(builder, frames, length, false, onesided),
                         node->inputs[SIGNAL]->dtype);
}

static int64_t size_input(td_builder *builder, const td_node *node, int position) {
    int64_t size = td_sizing_int_or(builder, node, position, 0);
    TD_REQUIRE_SIZES(builder, size >= 0 && size <= TD_MAX_ELEMENTS, TD_SIZES(size),
                     "%s cannot be %" PRId64, node->op->inputs[position].name, size);
    return size;
}

static td_value *count_up_in_floats(td_builder *builder, int64_t count) {
    return td_cast(builder, td_arange(builder, count), TD_FLOAT64);
}

/* A window is a sum of cosines. `details` has their three weights, unless attributes give them. */
static void expand_window(td_builder *builder, const td_node *node, td_value **outputs) {
    const double *weights = node->op->details;
    double given[3] = {0};
    if (!weights) {
        given[0] = td_attr_float(node->attrs, "alpha");
        given[1] = -td_attr_float(node->attrs, "beta");
        weights = given;
    }
    int64_t size = size_input(builder, node, 0);
    int64_t period = TD_MAX(1, td_attr_int(node->attrs, "periodic") ? size : size - 1);
    td_value *angles =
        td_affine(builder, count_up_in_floats(builder, size), TWO_PI / (double)period, 0);
    td_value *once = TD_OP(builder, "Cos", angles);
    td_value *twice = TD_OP(builder, "Cos", td_affine(builder, angles, 2, 0));
    td_value *window = TD_OP(builder, "Add", td_affine(builder, once, weights[1], weights[0]),
                             td_affine(builder, twice, weights[2], 0));
    outputs[0] =
        td_cast(builder, window, td_build_dtype(builder, node, "output_datatype", TD_NUMBERS));
}

/* The logarithm of 1 + hertz / 700, which the mel scale is a multiple of. */
static td_value *pitch_of(td_builder *builder, const td_node *node, int position) {
    td_value *hertz = td_cast(builder, td_scalar_input(builder, node, position), TD_FLOAT64);
    return TD_OP(builder, "Log", td_affine(builder, hertz, 1.0 / 700, 1));
}

/* 0 at `foot` and 1 at `peak`, which are at least a bin apart. */
static td_value *ramp(td_builder *builder, td_value *from_foot, td_value *foot_to_peak) {
    return TD_OP(builder, "Div", from_foot, td_with_number(builder, "Max", foot_to_peak, 1));
}

static void expand_mel_weight_matrix(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { BANDS, DFT_LENGTH, SAMPLE_RATE, LOWER_EDGE, UPPER_EDGE };
    int64_t bands = size_input(builder, node, BANDS),
            length = size_input(builder, node, DFT_LENGTH);
    int64_t rate = td_sizing_int_or(builder, node, SAMPLE_RATE, 0);
    TD_REQUIRE_SIZES(builder, rate > 0, TD_SIZES(rate),
                     "sample_rate is %" PRId64 " and must be positive", rate);

    td_value *lower = pitch_of(builder, node, LOWER_EDGE);
    td_value *step = td_with_number(
        builder, "Div", TD_OP(builder, "Sub", pitch_of(builder, node, UPPER_EDGE), lower),
        (double)bands + 2);
    td_value *pitches = TD_OP(builder, "Add", lower,
                              TD_OP(builder, "Mul", count_up_in_floats(builder, bands + 2), step));
    td_value *hertz = td_affine(builder, TD_OP(builder, "Exp", pitches), 700, -700);
    td_value *corners =
        TD_OP(builder, "Floor", td_affine(builder, hertz, (double)(length + 1) / (double)rate, 0));

    td_value *left = td_slice(builder, corners, 0, 0, bands);
    td_value *peak = td_slice(builder, corners, 0, 1, bands + 1);
    td_value *right = td_slice(builder, corners, 0, 2, bands + 2);
    td_value *bins = td_along(builder, count_up_in_floats(builder, (length / 2) + 1), 0, 2);
    td_value *rising =
        ramp(builder, TD_OP(builder, "Sub", bins, left), TD_OP(builder, "Sub", peak, left));
    td_value *falling =
        ramp(builder, TD_OP(builder, "Sub", right, bins), TD_OP(builder, "Sub", right, peak));
    td_value *at_peak = td_cast(builder, TD_OP(builder, "Equal", bins, peak), TD_FLOAT64);
    td_value *weights = TD_OP(builder, "Max", TD_OP(builder, "Min", rising, falling), at_peak);
    outputs[0] =
        td_cast(builder, weights, td_build_dtype(builder, node, "output_datatype", TD_NUMBERS));
}

static const double HANN[] = {0.5, -0.5, 0}, BLACKMAN[] = {0.42, -0.5, 0.08};

#define WINDOW_OP(name, weights, ...)                                                              \
    {                                                                                              \
        name, .inputs = {{"size", TD_INDICES, TD_SIZING}}, .outputs = {{"output"}},                \
              .attrs = {{TD_INT("output_datatype", 1)},                                            \
                        {TD_INT("periodic", 1), .range = TD_FLAG},                                 \
                        __VA_ARGS__},                                                              \
              .expand = expand_window, .details = (weights)                                        \
    }

static const td_op ops[] = {
    {"Fourier", .inputs = {{"x", TD_FLOATS}}, .outputs = {{"y"}}, .attrs = {{TD_INT("inverse", 0)}},
     .flags = TD_OP_INTERNAL, .shape = td_shape_like_input, .gradient = fourier_gradient},
    {"DFT",
     .inputs = {{"input", TD_FLOATS},
                {"dft_length", TD_INDICES, TD_OPTIONAL | TD_SIZING},
                {"axis", TD_INDICES, TD_OPTIONAL | TD_SIZING}},
     .outputs = {{"output"}},
     .attrs = {{TD_INT("inverse", 0), .range = TD_FLAG}, {TD_INT("onesided", 0), .range = TD_FLAG}},
     .expand = expand_dft},
    {"STFT",
     .inputs = {{"signal", TD_FLOATS},
                {"frame_step", TD_INDICES, TD_SIZING},
                {"window", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE},
                {"frame_length", TD_INDICES, TD_OPTIONAL | TD_SIZING}},
     .outputs = {{"output"}}, .attrs = {{TD_INT("onesided", 1), .range = TD_FLAG}},
     .expand = expand_stft},
    WINDOW_OP("HannWindow", HANN, ),
    WINDOW_OP("BlackmanWindow", BLACKMAN, ),
    WINDOW_OP("HammingWindow", NULL, {TD_FLOAT("alpha", 0.54)}, {TD_FLOAT("beta", 0.46)}),
    {"MelWeightMatrix",
     .inputs = {{"num_mel_bins", TD_INDICES, TD_SIZING},
                {"dft_length", TD_INDICES, TD_SIZING},
                {"sample_rate", TD_INDICES, TD_SIZING},
                {"lower_edge_hertz", TD_FLOATS, TD_NO_GRADIENT},
                {"upper_edge_hertz", TD_FLOATS, TD_NO_GRADIENT}},
     .outputs = {{"output"}}, .attrs = {{TD_INT("output_datatype", 1)}},
     .expand = expand_mel_weight_matrix},
};
TD_REGISTER_OPS(ops);
