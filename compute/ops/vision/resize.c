/* Resize, which resamples one axis at a time. The expansion maps each output position to a
 * coordinate in the input, and builds constant tables from those: indices for a Gather in the mode
 * "nearest", and otherwise indices and weights for a Blend (blend.c). */
#include "compute/ops/common/expansion.h"
#include "compute/ops/vision/window.h"

#include <math.h>

enum { X, ROI, SCALES, SIZES };

/* From this many channels on, images are resampled channels-last: each blend is then a run of
 * vectors, and the transposes cancel those of the convolutions on either side. */
#define MANY_CHANNELS 16

#define FLOAT32_WHOLE_NUMBERS (1 << 24) /* it holds them all up to here */

/* The scale is `scaled / unscaled`, kept as a ratio so that exact coordinates come out exact. */
typedef struct {
    int64_t input, output;
    double scaled, unscaled;
    double start, end; /* of the region to crop, as fractions of the input */
} resize_axis;

typedef enum { NEAREST, LINEAR, CUBIC } method;

static const td_tensor *constant_input(const td_node *node, int position) {
    const td_value *value = node->inputs[position];
    return value && td_shape_count(&value->shape) > 0 ? value->constant : NULL;
}

static bool has_coordinate_mode(const td_node *node, const char *mode) {
    return td_attr_is(node->attrs, "coordinate_transformation_mode", mode);
}

static void set_output(td_builder *builder, resize_axis *axis, double size) {
    TD_REQUIRE_SIZES(builder,
                     size >= 0 && size <= (double)TD_MAX_ELEMENTS && (axis->input > 0 || size < 1),
                     TD_SIZES(axis->input), "an axis of size %" PRId64 " cannot be resized to %g",
                     axis->input, size);
    axis->output = (int64_t)size;
}

/* Gives the listed axes the least or the greatest of their scales. */
static void keep_aspect_ratio(td_builder *builder, bool greatest, const int *listed, int count,
                              resize_axis *axes) {
    resize_axis chosen = axes[listed[0]];
    for (int i = 1; i < count; i++) {
        const resize_axis *axis = &axes[listed[i]];
        if ((axis->scaled * chosen.unscaled > chosen.scaled * axis->unscaled) == greatest)
            chosen = *axis;
    }
    for (int i = 0; i < count; i++) {
        resize_axis *axis = &axes[listed[i]];
        axis->scaled = chosen.scaled;
        axis->unscaled = chosen.unscaled;
        set_output(builder, axis, ((double)axis->input * axis->scaled / axis->unscaled) + 0.5);
    }
}

static void read_geometry(td_builder *builder, const td_node *node, resize_axis *axes) {
    const td_shape *shape = &node->inputs[X]->shape;
    for (int i = 0; i < shape->rank; i++)
        axes[i] = (resize_axis){shape->sizes[i], shape->sizes[i], 1, 1, 0, 1};
    td_ints named = td_attr_ints(node->attrs, "axes");
    td_axis_list listed =
        named.count > 0 ? td_build_axes(builder, named, shape->rank) : td_first_axes(shape->rank);
    int count = listed.count;
    const td_tensor *scales = constant_input(node, SCALES), *sizes = constant_input(node, SIZES);
    const td_tensor *roi =
        has_coordinate_mode(node, "tf_crop_and_resize") ? constant_input(node, ROI) : NULL;
    TD_REQUIRE(builder, !scales != !sizes, "exactly one of scales and sizes must be given");
    size_t length = td_list_length(builder, node, scales ? SCALES : SIZES);
    TD_REQUIRE(builder, length == (size_t)count, "%s has size %zu and needs %d",
               scales ? "scales" : "sizes", length, count);
    if (roi)
        td_require_shape(builder, node, ROI, TD_SHAPE(2 * (int64_t)count));

    for (int i = 0; i < count; i++) {
        resize_axis *axis = &axes[listed.items[i]];
        axis->scaled = td_tensor_double(scales ? scales : sizes, i);
        TD_REQUIRE(builder, sizes || axis->scaled > 0, "the scale %g is not positive",
                   axis->scaled);
        axis->unscaled = scales ? 1 : (double)TD_MAX(1, axis->input);
        /* Rounded to the scale's own precision, 10 times 0.7 is 7 and not just under. */
        double size = scales ? axis->scaled * (double)axis->input : axis->scaled;
        set_output(builder, axis, scales && size < FLOAT32_WHOLE_NUMBERS ? (float)size : size);
        if (roi) {
            axis->start = td_tensor_double(roi, i);
            axis->end = td_tensor_double(roi, count + i);
        }
    }
    if (sizes && count > 0 && !td_attr_is(node->attrs, "keep_aspect_ratio_policy", "stretch"))
        keep_aspect_ratio(builder,
                          td_attr_is(node->attrs, "keep_aspect_ratio_policy", "not_smaller"),
                          listed.items, count, axes);
}

/* Output i lies at `(i * step + offset) / divisor` in the input. */
typedef struct {
    double step, offset, divisor;
} mapping;

static mapping mapping_of(const td_node *node, const resize_axis *axis) {
    double in = (double)axis->input, out = in * axis->scaled / axis->unscaled;
    double gaps = (double)axis->output - 1;
    mapping centres = {axis->unscaled, (axis->unscaled - axis->scaled) / 2, axis->scaled};
    if (has_coordinate_mode(node, "asymmetric"))
        return (mapping){axis->unscaled, 0, axis->scaled};
    if (has_coordinate_mode(node, "tf_half_pixel_for_nn"))
        return (mapping){axis->unscaled, axis->unscaled / 2, axis->scaled};
    if (has_coordinate_mode(node, "align_corners"))
        return gaps > 0 ? (mapping){in - 1, 0, gaps} : (mapping){0, 0, 1};
    if (has_coordinate_mode(node, "pytorch_half_pixel") && axis->output == 1)
        return (mapping){0, 0, 1};
    if (has_coordinate_mode(node, "half_pixel_symmetric"))
        centres.offset += centres.divisor * (in / 2) * (1 - ((double)axis->output / out));
    if (!has_coordinate_mode(node, "tf_crop_and_resize"))
        return centres;
    double first = axis->start * (in - 1), last = axis->end * (in - 1);
    return gaps > 0 ? (mapping){last - first, first * gaps, gaps} : (mapping){0, first + last, 2};
}

static double coordinate_of(mapping map, int64_t output) {
    return (((double)output * map.step) + map.offset) / map.divisor;
}

/* NaN gives 0. */
static int64_t clamp_index(double place, int64_t size) {
    return place > 0 ? (int64_t)fmin(place, (double)size - 1) : 0;
}

static void poll_now_and_then(td_builder *builder, int64_t done) {
    if (done % 65536 == 65535)
        td_build_check(builder, td_job_poll(builder->job));
}

/* A scale such as 0.8 is a little off in float32, which must not move a place that is meant to be
 * whole to the pixel before it. So the quotient is rounded to the scale's own precision. */
static double coordinate_in_float32(mapping map, int64_t output, double shift) {
    double quotient = coordinate_of(map, output) + shift;
    return (fabs(quotient) < FLOAT32_WHOLE_NUMBERS ? (float)quotient : quotient) - shift;
}

static td_value *pick_nearest(td_builder *builder, const td_node *node, const resize_axis *axis,
                              td_value *x, int along) {
    bool up = td_attr_is(node->attrs, "nearest_mode", "ceil");
    bool down = td_attr_is(node->attrs, "nearest_mode", "floor");
    bool ties_up = td_attr_is(node->attrs, "nearest_mode", "round_prefer_ceil");
    bool by_scales = constant_input(node, SCALES) != NULL;
    double shift =
        has_coordinate_mode(node, "half_pixel") || has_coordinate_mode(node, "pytorch_half_pixel")
            ? 0.5
            : 0;
    mapping map = mapping_of(node, axis);
    int64_t *indices = td_build_alloc(builder, (size_t)axis->output, sizeof *indices);
    for (int64_t i = 0; i < axis->output; i++) {
        double at = by_scales ? coordinate_in_float32(map, i, shift) : coordinate_of(map, i);
        if (up)
            at = ceil(at);
        else if (down)
            at = floor(at);
        else
            at = ties_up ? floor(at + 0.5) : ceil(at - 0.5);
        indices[i] = clamp_index(at, axis->input);
        poll_now_and_then(builder, i);
    }
    return TD_OP_WITH(builder, "Gather", TD_ATTRS(TD_INT("axis", along)), x,
                      td_int_list(builder, indices, (size_t)axis->output));
}

/* A triangle, or Keys' cubic with the parameter `a`. */
static double filter(method how, double a, double distance) {
    double d = fabs(distance);
    if (how == LINEAR)
        return fmax(0, 1 - d);
    if (d <= 1)
        return ((((a + 2) * d) - (a + 3)) * d * d) + 1;
    return d < 2 ? a * (((((d - 5) * d) + 8) * d) - 4) : 0;
}

static td_value *interpolate(td_builder *builder, const td_node *node, method how,
                             const resize_axis *axis, td_value *x, int along) {
    /* Against aliasing, the filter is stretched by as much as the axis shrinks. */
    bool stretched = td_attr_int(node->attrs, "antialias") && axis->scaled < axis->unscaled;
    double stretch = stretched ? axis->unscaled / axis->scaled : 1;
    bool exclude_outside = td_attr_int(node->attrs, "exclude_outside");
    double a = td_attr_float(node->attrs, "cubic_coeff_a");
    int64_t reach = (int64_t)ceil((how == LINEAR ? 1 : 2) * stretch), taps = 2 * reach;
    td_shape shape = td_checked_shape(builder, TD_SHAPE(axis->output, taps));
    int64_t *indices = td_build_alloc(builder, (size_t)(axis->output * taps), sizeof *indices);
    double *weights = td_build_alloc(builder, (size_t)(axis->output * taps), sizeof *weights);

    mapping map = mapping_of(node, axis);
    for (int64_t i = 0; i < axis->output; i++) {
        double at = coordinate_of(map, i), sum = 0;
        for (int64_t tap = 0, entry = i * taps; tap < taps; tap++, entry++) {
            double place = floor(at) + (double)(tap + 1 - reach);
            indices[entry] = clamp_index(place, axis->input);
            if (!exclude_outside || (double)indices[entry] == place) {
                weights[entry] = filter(how, a, (place - at) / stretch);
                sum += weights[entry];
            }
            poll_now_and_then(builder, entry);
        }
        for (int64_t tap = 0; sum != 0 && tap < taps; tap++)
            weights[(i * taps) + tap] /= sum;
    }
    return TD_OP_WITH(
        builder, "Blend", TD_ATTRS(TD_INT("axis", along)), x,
        td_constant_data(builder, TD_INT64, shape, indices),
        td_cast(builder, td_constant_data(builder, TD_FLOAT64, shape, weights), x->dtype));
}

/* Replaces what a crop takes from outside the input. */
static td_value *extrapolate(td_builder *builder, const td_node *node, const resize_axis *axis,
                             td_value *y, int along) {
    uint8_t *inside = td_build_alloc(builder, (size_t)axis->output, 1);
    mapping map = mapping_of(node, axis);
    for (int64_t i = 0; i < axis->output; i++) {
        inside[i] = coordinate_of(map, i) >= 0 && coordinate_of(map, i) <= (double)axis->input - 1;
        poll_now_and_then(builder, i);
    }
    td_value *mask = td_constant_data(builder, TD_BOOL, TD_SHAPE(axis->output), inside);
    return TD_OP(builder, "Where", td_along(builder, mask, along, y->shape.rank), y,
                 td_scalar(builder, y->dtype, td_attr_float(node->attrs, "extrapolation_value")));
}

static bool changes(const resize_axis *axis) {
    return axis->scaled != axis->unscaled || axis->start != 0 || axis->end != 1;
}

static td_value *resample_axis(td_builder *builder, const td_node *node, method how,
                               const resize_axis *axis, td_value *x, int along) {
    if (!changes(axis))
        return x;
    return how == NEAREST ? pick_nearest(builder, node, axis, x, along)
                          : interpolate(builder, node, how, axis, x, along);
}

/* Outer axes move whole rows, which is cheap, so they are done while the tensor is largest: before
 * the inner ones when it shrinks, and after them when it grows. */
static td_value *resample(td_builder *builder, const td_node *node, method how,
                          const resize_axis *axes, td_value *x) {
    int rank = x->shape.rank;
    for (int i = 0; i < rank; i++)
        if (axes[i].output < axes[i].input)
            x = resample_axis(builder, node, how, &axes[i], x, i);
    for (int i = rank - 1; i >= 0; i--)
        if (axes[i].output >= axes[i].input)
            x = resample_axis(builder, node, how, &axes[i], x, i);
    for (int i = 0; i < rank; i++)
        if (axes[i].start != 0 || axes[i].end != 1)
            x = extrapolate(builder, node, &axes[i], x, i);
    return x;
}

static void expand_resize(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X];
    td_dtype dtype = x->dtype;
    resize_axis axes[TD_MAX_RANK + 1] = {0};
    read_geometry(builder, node, axes);
    td_shape shape = {x->shape.rank};
    for (int i = 0; i < shape.rank; i++)
        shape.sizes[i] = axes[i].output;
    shape = td_checked_shape(builder, shape);
    if (td_shape_count(&shape) == 0) {
        outputs[0] = td_filled(builder, dtype, shape, 0);
        return;
    }

    /* ONNX Runtime and PyTorch both take a scale that changes no size to change nothing. */
    if (td_shape_equal(&shape, &x->shape) && !has_coordinate_mode(node, "tf_crop_and_resize")) {
        outputs[0] = x;
        return;
    }

    method how = CUBIC;
    if (td_attr_is(node->attrs, "mode", "nearest"))
        how = NEAREST;
    else if (td_attr_is(node->attrs, "mode", "linear"))
        how = LINEAR;
    if (how != NEAREST)
        x = td_cast(builder, x, td_working_dtype(dtype));
    if (shape.rank >= 4 && !changes(&axes[1]) && axes[1].input >= MANY_CHANNELS) {
        /* From `axes + 1` on, they are then in channels-last order. */
        axes[shape.rank] = axes[1];
        axes[1] = axes[0];
        x = resample(builder, node, how, axes + 1, td_channels_last(builder, x));
        x = td_channels_first(builder, x);
    } else {
        x = resample(builder, node, how, axes, x);
    }
    outputs[0] = x->dtype == dtype ? x : td_round_to(builder, x, dtype);
}

static const td_op ops[] = {
    {"Resize",
     .inputs = {{"X"},
                {"roi", TD_FLOATS, TD_OPTIONAL | TD_SIZING | TD_NO_GRADIENT},
                {"scales", TD_FLOATS, TD_OPTIONAL | TD_SIZING | TD_NO_GRADIENT},
                {"sizes", TD_INDICES, TD_OPTIONAL | TD_SIZING}},
     .outputs = {{"Y"}},
     .attrs = {{TD_INT("antialias", 0), .range = TD_FLAG},
               {TD_OPTIONAL_ATTR("axes", TD_ATTR_INTS)},
               {TD_STRING("coordinate_transformation_mode", "half_pixel"),
                .choices = "half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|"
                           "asymmetric|tf_crop_and_resize|tf_half_pixel_for_nn"},
               {TD_FLOAT("cubic_coeff_a", -0.75)},
               {TD_INT("exclude_outside", 0), .range = TD_FLAG},
               {TD_FLOAT("extrapolation_value", 0)},
               {TD_STRING("keep_aspect_ratio_policy", "stretch"),
                .choices = "stretch|not_larger|not_smaller"},
               {TD_STRING("mode", "nearest"), .choices = "nearest|linear|cubic"},
               {TD_STRING("nearest_mode", "round_prefer_floor"),
                .choices = "round_prefer_floor|round_prefer_ceil|floor|ceil"}},
     .expand = expand_resize},
};
TD_REGISTER_OPS(ops);
