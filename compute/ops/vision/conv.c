/* Convolutions. Conv and ConvTranspose expand into an internal op (conv.h) between a transpose to
 * channels-last and one back. */
#include "compute/ops/vision/conv.h"

#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"

#include <inttypes.h>
#include <string.h>

td_conv td_conv_of(const td_attr *attrs, const td_shape *images, const td_shape *filter) {
    int64_t groups = td_attr_int(attrs, "group");
    return (td_conv){td_window_of(attrs), images->sizes[0], groups, filter->sizes[1],
                     filter->sizes[0] / groups};
}

static td_status check_filter(const td_attr *attrs, const td_shape *x, const td_shape *filter,
                              bool transposed, td_error *error) {
    int64_t groups = td_attr_int(attrs, "group"), channels = x->sizes[1];
    if (filter->sizes[0] % groups != 0)
        return TD_FAIL_SIZES(error, TD_SIZES(filter->sizes[0], groups),
                             "the filter's first size, %" PRId64
                             ", is not a multiple of group %" PRId64,
                             filter->sizes[0], groups);
    if (filter->sizes[1] > TD_MAX_ELEMENTS / groups)
        return TD_FAIL_SIZES(error, TD_SIZES(groups, filter->sizes[1]),
                             "%" PRId64 " groups of %" PRId64 " channels are too many", groups,
                             filter->sizes[1]);
    int64_t wanted = transposed ? filter->sizes[0] : filter->sizes[1] * groups;
    if (channels != wanted)
        return TD_FAIL_SIZES(error, TD_SIZES(channels, wanted),
                             "the input has %" PRId64 " channels, but the filter takes %" PRId64,
                             channels, wanted);
    td_ints declared = td_attr_ints(attrs, "kernel_shape");
    if (declared.count > 0 &&
        (declared.count != (size_t)filter->rank - 2 ||
         memcmp(declared.items, filter->sizes + 2, declared.count * sizeof(int64_t)) != 0))
        return TD_FAIL_SIZES(error, TD_SIZES(td_shape_sum(filter)),
                             "kernel_shape does not match the filter's %s",
                             td_shape_text(filter).text);
    return TD_OK;
}

td_window td_checked_conv_window(td_builder *builder, const td_node *node, bool transposed) {
    const td_shape *x = &node->inputs[0]->shape, *filter = &node->inputs[1]->shape;
    if (x->rank != filter->rank)
        TD_BUILD_REFUSE(builder, "the input has rank %d, but the filter %d", x->rank, filter->rank);
    td_ints kernel = {filter->sizes + 2, (size_t)TD_MAX(filter->rank - 2, 0)};
    td_window window;
    td_status status =
        transposed ? td_window_parse_transposed(node->attrs, x, kernel, &window, builder->error)
                   : td_window_parse(node->attrs, x, kernel, &window, builder->error);
    td_build_check(builder, status);
    td_build_check(builder, check_filter(node->attrs, x, filter, transposed, builder->error));
    return window;
}

/* The channels-first result of a public convolution. */
static td_value *convolve(td_builder *builder, const td_node *node, bool transposed, td_value *x,
                          td_value *filter, td_value *bias) {
    td_window window = td_checked_conv_window(builder, node, transposed);
    int64_t groups = td_attr_int(node->attrs, "group");
    int64_t channels = transposed ? filter->shape.sizes[1] * groups : filter->shape.sizes[0];
    if (bias && !td_shape_equal(&bias->shape, &TD_SHAPE(channels)))
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(td_shape_sum(&bias->shape), channels),
                              "the bias is %s, but there are %" PRId64 " output channels",
                              td_shape_text(&bias->shape).text, channels);
    const td_attr *attrs = td_window_attrs(builder, &window, TD_ATTRS(TD_INT("group", groups)));
    td_value *y = TD_OP_WITH(builder, transposed ? "ConvolveTransposed" : "Convolve", attrs,
                             td_channels_last(builder, x), filter, bias);
    return td_channels_first(builder, y);
}

static void expand_conv(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = convolve(builder, node, false, node->inputs[0], node->inputs[1], node->inputs[2]);
}

static void expand_conv_transpose(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = convolve(builder, node, true, node->inputs[0], node->inputs[1], node->inputs[2]);
}

static td_status convolved_shape(td_call *call) {
    const td_tensor *x = td_input(call, TD_CONV_X), *filter = td_input(call, TD_CONV_FILTER);
    td_conv conv = td_conv_of(call->attrs, &x->shape, &filter->shape);
    td_shape y = strcmp(call->op->name, "ConvolveTransposed") == 0
                     ? td_window_input_shape(&conv.window, conv.batch, conv.groups * conv.inputs)
                     : td_window_output_shape(&conv.window, conv.batch, conv.groups * conv.outputs);
    td_set_output(call, 0, x->dtype, &y);
    return TD_OK;
}

static td_status filter_shape(td_call *call) {
    const td_tensor *x = td_input(call, 0), *y = td_input(call, 1);
    td_shape filter = TD_SHAPE(td_channel_count(&y->shape),
                               td_channel_count(&x->shape) / td_attr_int(call->attrs, "group"));
    td_ints kernel = td_attr_ints(call->attrs, "kernel");
    for (size_t axis = 0; axis < kernel.count; axis++)
        filter.sizes[filter.rank++] = kernel.items[axis];
    td_set_output(call, 0, x->dtype, &filter);
    return TD_OK;
}

td_shape td_winograd_filter_shape(const td_shape *filter, int64_t tile, bool transposed) {
    int64_t outputs = filter->sizes[transposed ? 1 : 0], inputs = filter->sizes[transposed ? 0 : 1];
    return TD_SHAPE(td_winograd_points(tile), td_divide_up(outputs, TD_PANEL_WIDTH), inputs,
                    TD_PANEL_WIDTH);
}

static td_status winograd_filter_shape(td_call *call) {
    td_shape shape =
        td_winograd_filter_shape(&td_input(call, 0)->shape, td_attr_int(call->attrs, "tile"),
                                 td_attr_int(call->attrs, "transposed"));
    td_set_output(call, 0, TD_FLOAT32, &shape);
    return TD_OK;
}

static td_status winograd_shape(td_call *call) {
    td_window window = td_window_of(call->attrs);
    td_shape y = td_window_output_shape(&window, td_input(call, TD_CONV_X)->shape.sizes[0],
                                        td_attr_int(call->attrs, "channels"));
    td_set_output(call, 0, TD_FLOAT32, &y);
    return TD_OK;
}

/* The gradients of a convolution of quantized values are no integers, and may be rounded. */
static const td_attr *without_exactness(td_builder *builder, const td_attr *attrs) {
    if (!td_attr_find(attrs, "exact"))
        return attrs;
    td_attr *others = td_build_alloc(builder, TD_MAX_ATTRS + 1, sizeof *others);
    for (size_t count = 0; attrs->name; attrs++)
        if (strcmp(attrs->name, "exact") != 0)
            others[count++] = *attrs;
    return others;
}

static void convolve_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                              td_value **gradients) {
    td_value *x = node->inputs[TD_CONV_X], *filter = node->inputs[TD_CONV_FILTER];
    bool transposed = td_node_is(node, "ConvolveTransposed");
    const td_attr *attrs = without_exactness(builder, node->attrs);
    gradients[TD_CONV_X] =
        TD_OP_WITH(builder, transposed ? "Convolve" : "ConvolveTransposed", attrs, dy[0], filter);
    gradients[TD_CONV_FILTER] = TD_OP_WITH(builder, "ConvolveFilterGradient", attrs,
                                           transposed ? dy[0] : x, transposed ? x : dy[0]);
    if (node->inputs[TD_CONV_SHIFT])
        gradients[TD_CONV_SHIFT] = dy[0];
}

static void filter_second_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                                   td_value **gradients) {
    gradients[0] = TD_OP_WITH(builder, "ConvolveTransposed", node->attrs, node->inputs[1], dy[0]);
    gradients[1] = TD_OP_WITH(builder, "Convolve", node->attrs, node->inputs[0], dy[0]);
}

// clang-format off
#define OPERANDS                                                                                   \
    {"X", TD_FLOATS}, {"W", TD_FLOATS, TD_SAME_DTYPE}, {"B", TD_FLOATS, TD_SAME_DTYPE | TD_OPTIONAL}
#define FUSED_OPERANDS                                                                             \
    OPERANDS, {"scale", TD_FLOATS, TD_SAME_DTYPE | TD_OPTIONAL},                                   \
    {"residual", TD_FLOATS, TD_SAME_DTYPE | TD_OPTIONAL}
// clang-format on

static const td_op ops[] = {
    {"Conv", .inputs = {OPERANDS}, .outputs = {{"Y"}}, .attrs = {TD_CONV_ATTRS},
     .expand = expand_conv},
    {"ConvTranspose", .inputs = {OPERANDS}, .outputs = {{"Y"}},
     .attrs = {TD_CONV_ATTRS,
               {TD_OPTIONAL_ATTR("output_padding", TD_ATTR_INTS), TD_NOT_NEGATIVE},
               {TD_OPTIONAL_ATTR("output_shape", TD_ATTR_INTS), TD_NOT_NEGATIVE}},
     .expand = expand_conv_transpose},

    /* If `exact`, it must add up plain products, which rules out Winograd's method. With
     * `taps_first` (see TD_PREFERS_TAPS_FIRST), the matrices of td_conv_filter_stack come
     * transposed. */
    {"Convolve", .inputs = {FUSED_OPERANDS}, .outputs = {{"Y"}},
     .attrs = {TD_WINDOW_ATTRS,
               TD_GROUP_ATTR,
               TD_ACTIVATION_ATTRS,
               {TD_OPTIONAL_ATTR("exact", TD_ATTR_INT)},
               {TD_OPTIONAL_ATTR("taps_first", TD_ATTR_INT)}},
     .flags = TD_OP_INTERNAL, .shape = convolved_shape, .gradient = convolve_gradient},
    {"ConvolveTransposed", .inputs = {FUSED_OPERANDS}, .outputs = {{"Y"}},
     .attrs = {TD_WINDOW_ATTRS, TD_GROUP_ATTR, TD_ACTIVATION_ATTRS}, .flags = TD_OP_INTERNAL,
     .shape = convolved_shape, .gradient = convolve_gradient},
    {"ConvolveFilterGradient", .inputs = {{"X", TD_FLOATS}, {"dY", TD_FLOATS, TD_SAME_DTYPE}},
     .outputs = {{"dW"}}, .attrs = {TD_WINDOW_ATTRS, TD_GROUP_ATTR}, .flags = TD_OP_INTERNAL,
     .shape = filter_shape, .gradient = filter_second_gradient},

    {"PointwiseDepthwise",
     .inputs = {FUSED_OPERANDS,
                {"first_W", TD_FLOATS, TD_SAME_DTYPE},
                {"first_B", TD_FLOATS, TD_SAME_DTYPE | TD_OPTIONAL},
                {"first_scale", TD_FLOATS, TD_SAME_DTYPE | TD_OPTIONAL}},
     .outputs = {{"Y"}}, .attrs = {TD_WINDOW_ATTRS, TD_GROUP_ATTR, TD_ACTIVATION_ATTRS},
     .flags = TD_OP_INTERNAL, .shape = convolved_shape},

    /* If `transposed`, it makes the filter of the Convolve that equals a ConvolveTransposed. */
    {"WinogradFilter", .inputs = {{"W", TD_ONLY(TD_FLOAT32)}}, .outputs = {{"U"}},
     .attrs = {{TD_REQUIRED_ATTR("tile", TD_ATTR_INT)}, {TD_INT("transposed", 0)}},
     .flags = TD_OP_INTERNAL, .shape = winograd_filter_shape},
    /* `original` and `transposed` are what WinogradFilter was given. */
    {"WinogradConvolve", .inputs = {FUSED_OPERANDS, {"original", TD_ONLY(TD_FLOAT32)}},
     .outputs = {{"Y"}},
     .attrs = {TD_WINDOW_ATTRS,
               {TD_REQUIRED_ATTR("tile", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("channels", TD_ATTR_INT)},
               {TD_INT("transposed", 0)},
               TD_ACTIVATION_ATTRS},
     .flags = TD_OP_INTERNAL, .shape = winograd_shape},
    {"WinogradFilterGradient", .inputs = {{"X", TD_ONLY(TD_FLOAT32)}, {"dY", TD_ONLY(TD_FLOAT32)}},
     .outputs = {{"dW"}},
     .attrs = {TD_WINDOW_ATTRS, TD_GROUP_ATTR, {TD_REQUIRED_ATTR("tile", TD_ATTR_INT)}},
     .flags = TD_OP_INTERNAL, .shape = filter_shape},
};
TD_REGISTER_OPS(ops);
