/* Pools, and the ops that are built on them. A pool expands into WindowMax or WindowMean between a
 * transpose to channels-last and one back (window.h), and a global pool into a reduction. */
#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/vision/window.h"

#include <inttypes.h>

static td_window public_window(td_builder *builder, const td_node *node) {
    td_window window;
    td_build_check(builder, td_window_parse_pool(node->attrs, &node->inputs[0]->shape, &window,
                                                 builder->error));
    return window;
}

static td_value *window_mean(td_builder *builder, td_value *x, const td_window *window,
                             td_divisor divisor) {
    return TD_OP_WITH(builder, "WindowMean",
                      td_window_attrs(builder, window, TD_ATTRS(TD_INT("divisor", divisor))), x);
}

static void expand_max_pool(td_builder *builder, const td_node *node, td_value **outputs) {
    td_window window = public_window(builder, node);
    td_value *x = td_channels_last(builder, node->inputs[0]);
    td_dtype dtype = x->dtype;
    bool wants_indices = node->output_count > 1 && node->outputs[1];
    if (!td_dtype_in(dtype, TD_FLOATS) &&
        (wants_indices || !td_target_has_kernel(&builder->target, "WindowMax", dtype)))
        x = td_cast(builder, x, TD_FLOAT32);
    td_value *y = TD_OP_WITH(builder, "WindowMax", td_window_attrs(builder, &window, NULL), x);
    outputs[0] = td_channels_first(builder, td_cast_through(builder, y, dtype));
    if (!wants_indices)
        return;
    const td_attr *attrs = td_window_attrs(
        builder, &window,
        TD_ATTRS(TD_INT("storage_order", td_attr_int(node->attrs, "storage_order"))));
    outputs[1] = td_channels_first(builder, TD_OP_WITH(builder, "WindowMaxIndices", attrs, x));
}

static void expand_average_pool(td_builder *builder, const td_node *node, td_value **outputs) {
    td_window window = public_window(builder, node);
    td_divisor divisor = td_attr_int(node->attrs, "count_include_pad")
                             ? TD_DIVIDE_BY_INPUTS_AND_PADS
                             : TD_DIVIDE_BY_INPUTS;
    td_value *x = td_channels_last(builder, node->inputs[0]);
    outputs[0] = td_channels_first(builder, window_mean(builder, x, &window, divisor));
}

static td_value *to_the_power(td_builder *builder, td_value *x, double power) {
    return TD_OP(builder, "Pow", x, td_scalar(builder, x->dtype, power));
}

static td_value *lp_terms(td_builder *builder, const td_node *node) {
    td_value *x = TD_OP(builder, "Abs", td_widen_half(builder, node->inputs[0]));
    return to_the_power(builder, x, (double)td_attr_int(node->attrs, "p"));
}

static td_value *lp_root(td_builder *builder, const td_node *node, td_value *sums) {
    td_value *root = to_the_power(builder, sums, 1 / (double)td_attr_int(node->attrs, "p"));
    return td_cast(builder, root, node->inputs[0]->dtype);
}

static void expand_lp_pool(td_builder *builder, const td_node *node, td_value **outputs) {
    td_window window = public_window(builder, node);
    td_value *terms = td_channels_last(builder, lp_terms(builder, node));
    td_value *sums = window_mean(builder, terms, &window, TD_DIVIDE_BY_ONE);
    outputs[0] = td_channels_first(builder, lp_root(builder, node, sums));
}

static void require_channels(td_builder *builder, const td_value *x) {
    if (x->shape.rank < 2)
        TD_BUILD_REFUSE(builder, "the input needs a batch and a channel axis, and has rank %d",
                        x->shape.rank);
}

static td_value *reduce_images(td_builder *builder, const char *reduction, td_value *x) {
    require_channels(builder, x);
    int64_t axes[TD_MAX_RANK];
    size_t count = 0;
    for (int axis = 2; axis < x->shape.rank; axis++)
        axes[count++] = axis;
    return count == 0 ? x : TD_OP(builder, reduction, x, td_int_list(builder, axes, count));
}

static void expand_global_pool(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = reduce_images(builder, node->op->details, node->inputs[0]);
}

static void expand_global_lp_pool(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *sums = reduce_images(builder, "ReduceSum", lp_terms(builder, node));
    outputs[0] = lp_root(builder, node, sums);
}

static td_value *flattened(td_builder *builder, td_value *x) {
    return td_reshape(builder, x, TD_SHAPE(td_shape_count(&x->shape)));
}

/* The shape that `output_shape` gives, or else the one that the attributes imply. */
static td_shape unpooled_image_shape(td_builder *builder, const td_node *node) {
    td_shape shape = node->inputs[0]->shape;
    if (node->inputs[2]) {
        td_ints sizes = td_sizing_ints(builder, node, 2);
        if (sizes.count != (size_t)shape.rank)
            TD_BUILD_REFUSE(builder, "output_shape must list %d sizes", shape.rank);
        return td_shape_from(builder, sizes);
    }
    td_window window;
    td_build_check(builder, td_window_parse_transposed(node->attrs, &shape,
                                                       td_attr_ints(node->attrs, "kernel_shape"),
                                                       &window, builder->error));
    for (int axis = 2; axis < shape.rank; axis++)
        shape.sizes[axis] = window.axes[TD_WINDOW_AXES - shape.rank + axis].input;
    return td_checked_shape(builder, shape);
}

/* The indices count the elements of the whole output. */
static void expand_max_unpool(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0], *indices = node->inputs[1];
    if (!td_shape_equal(&x->shape, &indices->shape))
        TD_BUILD_REFUSE_SIZES(builder,
                              TD_SIZES(td_shape_sum(&x->shape), td_shape_sum(&indices->shape)),
                              "X is %s, but I is %s", td_shape_text(&x->shape).text,
                              td_shape_text(&indices->shape).text);
    td_shape shape = unpooled_image_shape(builder, node);
    td_value *zeros = td_filled(builder, x->dtype, TD_SHAPE(td_shape_count(&shape)), 0);
    td_value *y = TD_OP(builder, "ScatterElements", zeros, flattened(builder, indices),
                        flattened(builder, x));
    outputs[0] = td_reshape(builder, y, shape);
}

/* Seen as [N, C, pixels], the input is a channels-last signal whose one spatial axis is C. */
static void expand_lrn(td_builder *builder, const td_node *node, td_value **outputs) {
    require_channels(builder, node->inputs[0]);
    td_value *x = td_widen_half(builder, node->inputs[0]);
    td_shape rows = TD_SHAPE(x->shape.sizes[0], x->shape.sizes[1],
                             td_shape_product(&x->shape, 2, x->shape.rank));
    int64_t size = td_attr_int(node->attrs, "size");
    td_window window;
    td_build_check(builder, td_window_parse(TD_ATTRS(TD_STRING("auto_pad", "SAME_UPPER")),
                                            &TD_SHAPE(1, 1, rows.sizes[1]), (td_ints){&size, 1},
                                            &window, builder->error));
    td_value *squares = td_reshape(builder, TD_OP(builder, "Mul", x, x), rows);
    td_value *sums = window_mean(builder, squares, &window, TD_DIVIDE_BY_ONE);
    td_value *scaled = td_times(builder, td_reshape(builder, sums, x->shape),
                                td_attr_float(node->attrs, "alpha") / (double)size);
    td_value *base = td_plus(builder, scaled, td_attr_float(node->attrs, "bias"));
    td_value *factor = to_the_power(builder, base, -td_attr_float(node->attrs, "beta"));
    outputs[0] = td_cast(builder, TD_OP(builder, "Mul", x, factor), node->inputs[0]->dtype);
}

static void set_pooled_output(td_call *call, td_dtype dtype) {
    const td_shape *x = &td_input(call, 0)->shape;
    td_window window = td_window_of(call->attrs);
    td_shape y = td_window_output_shape(&window, x->sizes[0], td_channel_count(x));
    td_set_output(call, 0, dtype, &y);
}

static td_status pooled_shape(td_call *call) {
    set_pooled_output(call, td_input(call, 0)->dtype);
    return TD_OK;
}

static td_status indices_shape(td_call *call) {
    set_pooled_output(call, TD_INT64);
    return TD_OK;
}

static td_status winners_shape(td_call *call) {
    set_pooled_output(call, TD_FLOAT32);
    td_set_output(call, 1, TD_INT32, &td_output(call, 0)->shape);
    return TD_OK;
}

static td_status unpooled_shape(td_call *call) {
    const td_tensor *y = td_input(call, 0);
    td_window window = td_window_of(call->attrs);
    td_shape x = td_window_input_shape(&window, y->shape.sizes[0], td_channel_count(&y->shape));
    td_set_output(call, 0, y->dtype, &x);
    return TD_OK;
}

static void max_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                         td_value **gradients) {
    gradients[0] = TD_OP_WITH(builder, "WindowMaxGradient", node->attrs, dy[0], node->inputs[0]);
}

static void max_second_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                                td_value **gradients) {
    td_value *indices = TD_OP_WITH(builder, "WindowMaxIndices", node->attrs, node->inputs[1]);
    td_value *all = flattened(builder, td_channels_first(builder, dy[0]));
    gradients[0] = TD_OP(builder, "Gather", all, indices);
}

/* WindowMean and its gradient are linear, and each is the other's transpose. */
static void mean_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                          td_value **gradients) {
    gradients[0] = TD_OP_WITH(builder, node->op->details, node->attrs, dy[0]);
}

#define KERNEL_SHAPE                                                                               \
    { TD_REQUIRED_ATTR("kernel_shape", TD_ATTR_INTS), TD_POSITIVE }
#define POOL_ATTRS                                                                                 \
    TD_PUBLIC_WINDOW_ATTRS, KERNEL_SHAPE, {                                                        \
        TD_INT("ceil_mode", 0), .range = TD_FLAG                                                   \
    }
#define ONE_TO_ONE .inputs = {{"X", TD_FLOATS}}, .outputs = {{"Y"}}

static const td_op ops[] = {
    {"MaxPool", .inputs = {{"X", TD_FLOATS | TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8)}},
     .outputs = {{"Y"}, {"Indices", .flags = TD_OPTIONAL}},
     .attrs = {POOL_ATTRS, {TD_INT("storage_order", 0), .range = TD_FLAG}},
     .expand = expand_max_pool},
    {"AveragePool", ONE_TO_ONE,
     .attrs = {POOL_ATTRS, {TD_INT("count_include_pad", 0), .range = TD_FLAG}},
     .expand = expand_average_pool},
    {"LpPool", ONE_TO_ONE, .attrs = {POOL_ATTRS, {TD_INT("p", 2), .range = TD_POSITIVE}},
     .expand = expand_lp_pool},
    {"GlobalMaxPool", ONE_TO_ONE, .expand = expand_global_pool, .details = "ReduceMax"},
    {"GlobalAveragePool", ONE_TO_ONE, .expand = expand_global_pool, .details = "ReduceMean"},
    {"GlobalLpPool", ONE_TO_ONE, .attrs = {{TD_INT("p", 2), .range = TD_POSITIVE}},
     .expand = expand_global_lp_pool},
    {"MaxUnpool",
     .inputs = {{"X", TD_FLOATS},
                {"I", TD_ONLY(TD_INT64)},
                {"output_shape", TD_ONLY(TD_INT64), TD_OPTIONAL | TD_SIZING}},
     .outputs = {{"output"}},
     .attrs = {KERNEL_SHAPE,
               {TD_OPTIONAL_ATTR("pads", TD_ATTR_INTS), TD_NOT_NEGATIVE},
               {TD_OPTIONAL_ATTR("strides", TD_ATTR_INTS), TD_POSITIVE}},
     .expand = expand_max_unpool},
    {"LRN", ONE_TO_ONE,
     .attrs = {{TD_FLOAT("alpha", 1e-4)},
               {TD_FLOAT("beta", 0.75)},
               {TD_FLOAT("bias", 1)},
               {TD_REQUIRED_ATTR("size", TD_ATTR_INT), TD_POSITIVE}},
     .expand = expand_lrn},

    /* The first NaN of a window wins, or else the first of its largest elements. */
    {"WindowMax", .inputs = {{"X", TD_FLOATS | TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8)}},
     .outputs = {{"Y"}}, .attrs = {TD_WINDOW_ATTRS}, .flags = TD_OP_INTERNAL, .shape = pooled_shape,
     .gradient = max_gradient},
    /* Where the winners are in the flattened channels-first input; -1 for an empty window. */
    {"WindowMaxIndices", ONE_TO_ONE, .attrs = {TD_WINDOW_ATTRS, {TD_INT("storage_order", 0)}},
     .flags = TD_OP_INTERNAL, .shape = indices_shape},
    {"WindowMaxGradient",
     .inputs = {{"dY", TD_FLOATS}, {"X", TD_FLOATS, TD_SAME_DTYPE | TD_NO_GRADIENT}},
     .outputs = {{"dX"}}, .attrs = {TD_WINDOW_ATTRS}, .flags = TD_OP_INTERNAL,
     .shape = unpooled_shape, .gradient = max_second_gradient},
    /* A fused WindowMax and its gradient, which need not keep the input between them. A winner is
     * a window's argmax, as the number of a pixel in its image. */
    {"WindowWinners", .inputs = {{"X", TD_ONLY(TD_FLOAT32)}}, .outputs = {{"Y"}, {"winners"}},
     .attrs = {TD_WINDOW_ATTRS}, .flags = TD_OP_INTERNAL, .shape = winners_shape},
    {"WindowWinnersGradient",
     .inputs = {{"dY", TD_ONLY(TD_FLOAT32)}, {"winners", TD_ONLY(TD_INT32)}}, .outputs = {{"dX"}},
     .attrs = {TD_WINDOW_ATTRS}, .flags = TD_OP_INTERNAL, .shape = unpooled_shape},
    {"WindowMean", ONE_TO_ONE,
     .attrs = {TD_WINDOW_ATTRS, {TD_REQUIRED_ATTR("divisor", TD_ATTR_INT)}},
     .flags = TD_OP_INTERNAL, .shape = pooled_shape, .gradient = mean_gradient,
     .details = "WindowMeanGradient"},
    {"WindowMeanGradient", .inputs = {{"dY", TD_FLOATS}}, .outputs = {{"dX"}},
     .attrs = {TD_WINDOW_ATTRS, {TD_REQUIRED_ATTR("divisor", TD_ATTR_INT)}},
     .flags = TD_OP_INTERNAL, .shape = unpooled_shape, .gradient = mean_gradient,
     .details = "WindowMean"},
};
TD_REGISTER_OPS(ops);
