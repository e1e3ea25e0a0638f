/* Normalisation by the statistics of each sample. The layer, RMS, group and instance forms expand
 * into LayerNorm and RmsNorm (normalization.h), or into reductions if a row is over TD_MAX_ROW. */
#include "compute/ops/nn/normalization.h"
#include "compute/core/rounding.h"

#include <inttypes.h>

/* Its address is the `details` of the ops that subtract the mean. */
static const bool is_centered = true;

td_norm td_norm_of(const td_call *call) {
    const td_shape *shape = &call->inputs[0]->shape;
    td_lines lines = td_lines_of(shape, (int)td_attr_int(call->attrs, "axis"), shape->rank);
    return (td_norm){lines.outer, lines.length, td_attr_float(call->attrs, "epsilon"),
                     call->op->details == &is_centered};
}

static td_status shape_of_gradient(td_call *call) {
    td_norm norm = td_norm_of(call);
    int64_t rows = td_norm_part_rows(norm.length);
    td_shape parts = TD_SHAPE(td_divide_up(norm.rows, rows), norm.length);
    td_set_output(call, 1, td_input(call, 0)->dtype, &parts);
    td_set_output(call, 2, td_input(call, 0)->dtype, &parts);
    return td_shape_like_input(call);
}

static void norm_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    td_value *results[3];
    td_emit_many(b, node->op->details ? "LayerNormGradient" : "RmsNormGradient", node->attrs,
                 TD_VALUES(dy[0], node->inputs[0], node->inputs[1]), results, TD_COUNT_OF(results));
    dx[0] = results[0];
    for (int i = 1; i < 3; i++)
        if (node->inputs[i])
            dx[i] = td_reshape(b, td_reduce(b, TD_REDUCE_SUM, results[i], 0, 1),
                               node->inputs[i]->shape);
}

static td_status shape_of_moments(td_call *call) {
    td_shape shape = td_input(call, 0)->shape;
    for (int axis = 1; axis + 1 < shape.rank; axis++)
        shape.sizes[axis] = 1;
    td_set_output(call, 0, td_input(call, 0)->dtype, &shape);
    td_set_output(call, 1, td_input(call, 0)->dtype, &shape);
    return TD_OK;
}

static void moments_gradient(td_builder *b, const td_node *node, td_value *const *dy,
                             td_value **dx) {
    td_value *x = node->inputs[0];
    double share = 1 / (double)td_lines_of(&x->shape, 1, x->shape.rank - 1).length;
    td_value *sum = dy[0] ? td_times(b, dy[0], share) : td_number(b, x, 0);
    if (dy[1])
        sum = TD_OP(
            b, "Add", sum,
            TD_OP(b, "Mul", TD_OP(b, "Sub", x, node->outputs[0]), td_times(b, dy[1], 2 * share)));
    dx[0] = td_broadcast_to(b, sum, x->shape);
}

td_value *td_normalize_channels(td_builder *builder, td_value *x, double epsilon) {
    td_value *moments[2];
    td_emit_many(builder, "ChannelMoments", NULL, &x, 1, moments, 2);
    td_value *deviation = TD_OP(builder, "Sqrt", td_plus(builder, moments[1], epsilon));
    return TD_OP(builder, "Mul", TD_OP(builder, "Sub", x, moments[0]),
                 TD_OP(builder, "Reciprocal", deviation));
}

static td_value *mean_from(td_builder *b, td_value *x, int axis) {
    return td_reduce(b, TD_REDUCE_MEAN, x, axis, x->shape.rank);
}

static td_value *inverse_root_mean_square(td_builder *b, td_value *x, int axis, double epsilon) {
    td_value *power = mean_from(b, TD_OP(b, "Mul", x, x), axis);
    return TD_OP(b, "Reciprocal", TD_OP(b, "Sqrt", td_plus(b, power, epsilon)));
}

static td_value *scale_and_shift(td_builder *b, td_value *x, td_value *scale, td_value *bias) {
    if (scale)
        x = TD_OP(b, "Mul", x, td_cast(b, scale, x->dtype));
    return bias ? TD_OP(b, "Add", x, td_cast(b, bias, x->dtype)) : x;
}

bool td_fits_row(const td_value *value, const td_value *x, int axis) {
    if (!value)
        return true;
    int64_t length = td_shape_product(&x->shape, axis, x->shape.rank);
    int own_axis = TD_MAX(0, value->shape.rank - (x->shape.rank - axis));
    return value->dtype == x->dtype && td_shape_count(&value->shape) == length &&
           td_shape_product(&value->shape, own_axis, value->shape.rank) == length;
}

/* Normalises `x` from `axis` on. `scale` and `bias` may be NULL, or broadcast to `x` in any way. */
static td_value *normalize(td_builder *builder, td_value *x, td_value *scale, td_value *bias,
                           int axis, double epsilon, bool centered) {
    const char *op = centered ? "LayerNorm" : "RmsNorm";
    const td_attr *attrs = TD_ATTRS(TD_INT("axis", axis), TD_FLOAT("epsilon", epsilon));
    bool is_short = td_shape_product(&x->shape, axis, x->shape.rank) <= TD_MAX_ROW;
    if (is_short && td_fits_row(scale, x, axis) && td_fits_row(bias, x, axis))
        return TD_OP_WITH(builder, op, attrs, x, scale, bias);
    td_value *y = td_widen_half(builder, x);
    if (is_short) {
        y = TD_OP_WITH(builder, op, attrs, y, NULL, NULL);
    } else {
        y = centered ? TD_OP(builder, "Sub", y, mean_from(builder, y, axis)) : y;
        y = TD_OP(builder, "Mul", y, inverse_root_mean_square(builder, y, axis, epsilon));
    }
    return td_cast(builder, scale_and_shift(builder, y, scale, bias), x->dtype);
}

static double epsilon_of(const td_node *node) {
    return td_attr_float(node->attrs, "epsilon");
}

static td_dtype stash_type_of(td_builder *b, const td_node *node) {
    td_dtype dtype;
    td_build_check(b, td_attr_dtype(node->attrs, "stash_type", TD_FLOATS, &dtype, b->error));
    return dtype;
}

/* The node's axis, once its other inputs are known to broadcast to its first. */
static int checked_axis(td_builder *b, const td_node *node) {
    const td_value *x = node->inputs[0];
    for (size_t i = 1; i < node->input_count; i++) {
        const td_value *other = node->inputs[i];
        td_shape both;
        if (other && (td_shape_broadcast(&x->shape, &other->shape, &both, b->error) != TD_OK ||
                      !td_shape_equal(&both, &x->shape)))
            TD_BUILD_REFUSE_SIZES(b, TD_SIZES(td_shape_sum(&other->shape), td_shape_sum(&x->shape)),
                                  "`%s` of shape %s does not broadcast to %s",
                                  node->op->inputs[i].name, td_shape_text(&other->shape).text,
                                  td_shape_text(&x->shape).text);
    }
    return td_build_axis(b, td_attr_int(node->attrs, "axis"), x->shape.rank);
}

static bool wants_output(const td_node *node, size_t position) {
    return position < node->output_count && node->outputs[position];
}

static void expand_layer(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    int axis = checked_axis(b, node);
    td_dtype stash = stash_type_of(b, node);
    outputs[0] = normalize(b, in[0], in[1], in[2], axis, epsilon_of(node), true);
    if (!wants_output(node, 1) && !wants_output(node, 2))
        return;
    td_value *x = td_widen_half(b, in[0]), *mean = mean_from(b, x, axis);
    td_value *inverse =
        inverse_root_mean_square(b, TD_OP(b, "Sub", x, mean), axis, epsilon_of(node));
    outputs[1] = td_cast(b, mean, stash);
    outputs[2] = td_cast(b, inverse, stash);
}

static void expand_rms(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0], *scale = node->inputs[1];
    int axis = checked_axis(b, node);
    (void)stash_type_of(b, node);
    if (x->dtype != scale->dtype && x->dtype != TD_FLOAT64)
        x = td_cast(b, x, scale->dtype == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32);
    td_value *y = normalize(b, x, scale, NULL, axis, epsilon_of(node), false);
    outputs[0] = td_cast(b, y, scale->dtype);
}

static td_status shape_by_channel(td_call *call) {
    const td_shape *shape = &td_input(call, 0)->shape;
    if (shape->rank < 2)
        return TD_REFUSE(call, "the input has rank %d, and needs axes for batch and channels",
                         shape->rank);
    int64_t channels = shape->sizes[1], groups = td_attr_int_or(call->attrs, "num_groups", 0);
    if (groups > 0 && channels % groups != 0)
        return TD_REFUSE_SIZES(call, TD_SIZES(channels, groups),
                               "%" PRId64 " channels do not split into %" PRId64 " groups",
                               channels, groups);
    for (size_t i = 1; i < 3; i++) {
        const td_shape *own = &td_input(call, i)->shape;
        if (!td_shape_equal(own, &TD_SHAPE(channels)))
            return TD_REFUSE_SIZES(call, TD_SIZES(td_shape_sum(own), channels),
                                   "`%s` has shape %s for %" PRId64 " channels",
                                   call->op->inputs[i].name, td_shape_text(own).text, channels);
    }
    return td_shape_like_input(call);
}

/* Without `num_groups`, each channel is a group. */
static void expand_groups(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    td_lines lines = td_lines_of(&x->shape, 1, 2);
    int64_t groups = td_attr_int_or(node->attrs, "num_groups", 0);
    if (groups > 0)
        (void)stash_type_of(b, node);
    if (groups == 0 || lines.length == 0)
        groups = lines.length;
    int64_t group_size = groups ? lines.length / groups * lines.inner : 0;
    bool keeps_axes = groups == lines.length && x->shape.rank > 2; /* so it can go channels-last */
    td_value *y = td_reshape(b, td_widen_half(b, x),
                             keeps_axes ? x->shape : TD_SHAPE(lines.outer, groups, group_size));
    y = td_reshape(b, normalize(b, y, NULL, NULL, 2, epsilon_of(node), true), x->shape);

    td_shape column = {.rank = x->shape.rank - 1, .sizes = {lines.length}};
    for (int axis = 1; axis < column.rank; axis++)
        column.sizes[axis] = 1;
    y = scale_and_shift(b, y, td_reshape(b, node->inputs[1], column),
                        td_reshape(b, node->inputs[2], column));
    outputs[0] = td_cast(b, y, x->dtype);
}

static void expand_lp(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = td_widen_half(b, node->inputs[0]);
    int64_t p = td_attr_int(node->attrs, "p");
    if (p != 1 && p != 2)
        TD_BUILD_REFUSE(b, "`p` must be 1 or 2, not %" PRId64, p);
    td_value *axes = TD_INT_LIST(b, td_attr_int(node->attrs, "axis"));
    td_value *norm = TD_OP(b, p == 1 ? "ReduceL1" : "ReduceL2", x, axes);
    td_value *is_zero = TD_OP(b, "Equal", norm, td_number(b, x, 0));
    td_value *y = TD_OP(b, "Div", x, TD_OP(b, "Where", is_zero, td_number(b, x, 1), norm));
    outputs[0] = td_cast(b, y, node->inputs[0]->dtype);
}

static void expand_mean_variance(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = td_widen_half(b, node->inputs[0]);
    td_set axes = td_build_axis_set(b, td_attr_ints(node->attrs, "axes"), x->shape.rank);
    axes = axes ? axes : TD_ONLY(x->shape.rank) - 1;
    x = TD_OP(b, "Sub", x, td_reduce_axes(b, TD_REDUCE_MEAN, x, axes));
    td_value *variance = td_reduce_axes(b, TD_REDUCE_MEAN, TD_OP(b, "Mul", x, x), axes);
    td_value *y = TD_OP(b, "Div", x, td_plus(b, TD_OP(b, "Sqrt", variance), epsilon_of(node)));
    outputs[0] = td_cast(b, y, node->inputs[0]->dtype);
}

// clang-format off
#define SAMPLES(name) {name, TD_FLOATS, TD_KEEPS_ROWS}
#define PARAMETER(name, flags) {name, TD_FLOATS, TD_SAME_DTYPE | (flags)}
#define EPSILON {TD_FLOAT("epsilon", 1e-5)}
#define STASH_TYPE {TD_INT("stash_type", 1)}
#define ROW_ATTRS .attrs = {{TD_INT("axis", 0)}, EPSILON}, .flags = TD_OP_INTERNAL
// clang-format on
#define FORWARD                                                                                    \
    .inputs = {SAMPLES("X"), PARAMETER("Scale", TD_OPTIONAL), PARAMETER("Bias", TD_OPTIONAL)},     \
    .outputs = {{"Y"}}, ROW_ATTRS, .shape = td_shape_like_input, .gradient = norm_gradient
#define BACKWARD                                                                                   \
    .inputs = {SAMPLES("dY"), PARAMETER("X", 0), PARAMETER("Scale", TD_OPTIONAL)},                 \
    .outputs = {{"dX"}, {"dScale", 0, TD_OPTIONAL}, {"dBias", 0, TD_OPTIONAL}}, ROW_ATTRS,         \
    .shape = shape_of_gradient

static const int64_t all_but_channels[] = {0, 2, 3};

static const td_op ops[] = {
    {"LayerNorm", FORWARD, .details = &is_centered},
    {"RmsNorm", FORWARD},
    {"LayerNormGradient", BACKWARD, .details = &is_centered},
    {"RmsNormGradient", BACKWARD},
    {"ChannelMoments", .inputs = {{"X", TD_FLOATS}}, .outputs = {{"Mean"}, {"Variance"}},
     .flags = TD_OP_INTERNAL, .shape = shape_of_moments, .gradient = moments_gradient},

    {"LayerNormalization",
     .inputs = {SAMPLES("X"), PARAMETER("Scale", 0), PARAMETER("B", TD_OPTIONAL)},
     .outputs = {{"Y"}, {"Mean", 0, TD_OPTIONAL}, {"InvStdDev", 0, TD_OPTIONAL}},
     .attrs = {{TD_INT("axis", -1)}, EPSILON, STASH_TYPE}, .expand = expand_layer},
    {"RMSNormalization", .inputs = {SAMPLES("X"), {"scale", TD_FLOATS}}, .outputs = {{"Y"}},
     .attrs = {{TD_INT("axis", -1)}, EPSILON, STASH_TYPE}, .expand = expand_rms},
    {"GroupNormalization", .inputs = {SAMPLES("X"), PARAMETER("scale", 0), PARAMETER("bias", 0)},
     .outputs = {{"Y"}},
     .attrs = {{TD_REQUIRED_ATTR("num_groups", TD_ATTR_INT), TD_POSITIVE}, EPSILON, STASH_TYPE},
     .shape = shape_by_channel, .expand = expand_groups},
    {"InstanceNormalization",
     .inputs = {SAMPLES("input"), PARAMETER("scale", 0), PARAMETER("B", 0)},
     .outputs = {{"output"}}, .attrs = {EPSILON}, .shape = shape_by_channel,
     .expand = expand_groups},
    {"LpNormalization", TD_UNARY("input", "output", TD_FLOATS),
     .attrs = {{TD_INT("axis", -1)}, {TD_INT("p", 2)}}, .expand = expand_lp},
    {"MeanVarianceNormalization", TD_UNARY("X", "Y", TD_FLOATS),
     .attrs = {{TD_INTS("axes", all_but_channels, 3)}, {TD_FLOAT("epsilon", 1e-9)}},
     .expand = expand_mean_variance},
};
TD_REGISTER_OPS(ops);
