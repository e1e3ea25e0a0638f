/* Ops that make a tensor from a few numbers, or mask one by position. */
#include "compute/core/call.h"
#include "compute/ops/common/operands.h"

#include <inttypes.h>
#include <math.h>

static double integer_range_length(int64_t start, int64_t limit, int64_t delta) {
    if (delta > 0 ? limit <= start : limit >= start)
        return 0;
    /* Unsigned, because the distance may not fit into int64_t. */
    uint64_t distance = (uint64_t)limit - (uint64_t)start, step = (uint64_t)delta;
    uint64_t steps = delta > 0 ? (distance - 1) / step : (-distance - 1) / -step;
    return (double)steps + 1;
}

static td_status range_shape(td_call *call) {
    for (size_t i = 0; i < 3; i++)
        if (td_tensor_count(td_input(call, i)) != 1)
            return TD_REFUSE_SIZES(call, TD_SIZES(td_shape_sum(&td_input(call, i)->shape)),
                                   "%s has shape %s, but must have one element",
                                   call->op->inputs[i].name,
                                   td_shape_text(&td_input(call, i)->shape).text);
    const td_tensor *start = td_input(call, 0), *limit = td_input(call, 1);
    const td_tensor *delta = td_input(call, 2);
    if (td_tensor_double(delta, 0) == 0)
        return TD_REFUSE(call, "delta is 0");
    double length = td_dtype_in(start->dtype, TD_FLOATS)
                        ? ceil((td_tensor_double(limit, 0) - td_tensor_double(start, 0)) /
                               td_tensor_double(delta, 0))
                        : integer_range_length(td_tensor_int(start, 0), td_tensor_int(limit, 0),
                                               td_tensor_int(delta, 0));
    if (isnan(length) || length > (double)TD_MAX_ELEMENTS)
        return TD_REFUSE(call, "the range would have %g elements", length);
    td_set_output(call, 0, start->dtype, &TD_SHAPE((int64_t)TD_MAX(length, 0)));
    return TD_OK;
}

static void expand_constant_of_shape(td_builder *builder, const td_node *node, td_value **outputs) {
    td_tensor *value = td_attr_tensor(node->attrs, "value");
    if (value && (value->kind != TD_DENSE || td_tensor_count(value) != 1))
        TD_BUILD_REFUSE(builder, "value must be dense, with one element");
    td_value *fill = value ? td_constant_data(builder, value->dtype, (td_shape){0}, value->data)
                           : td_scalar(builder, TD_FLOAT32, 0);
    td_value *all = td_broadcast_to(builder, td_cast(builder, fill, td_unpacked(fill->dtype)),
                                    td_shape_from(builder, td_sizing_ints(builder, node, 0)));
    outputs[0] = td_cast(builder, all, fill->dtype);
}

/* Which diagonal each element of the last two axes is on: its column less its row. */
static td_value *diagonals(td_builder *builder, const td_shape *shape) {
    int64_t rows = shape->sizes[shape->rank - 2], columns = shape->sizes[shape->rank - 1];
    if (td_shape_count(shape) == 0)
        return td_filled(builder, TD_INT64, *shape, 0);
    return TD_OP(builder, "Sub", td_arange(builder, columns),
                 td_reshape(builder, td_arange(builder, rows), TD_SHAPE(rows, 1)));
}

static void expand_eye_like(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_value *x = node->inputs[0];
    if (x->shape.rank != 2)
        TD_BUILD_REFUSE(builder, "the input has rank %d, but must be a matrix", x->shape.rank);
    td_dtype dtype = x->dtype;
    td_build_check(builder, td_attr_dtype_if_given(node->attrs, &dtype, builder->error));
    td_value *diagonal = TD_INT_LIST(builder, td_attr_int(node->attrs, "k"));
    outputs[0] =
        td_cast(builder, TD_OP(builder, "Equal", diagonals(builder, &x->shape), diagonal), dtype);
}

static void expand_trilu(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0], *edge = td_scalar_input(builder, node, 1);
    if (x->shape.rank < 2)
        TD_BUILD_REFUSE(builder, "the input has rank %d, but needs 2 or more", x->shape.rank);
    edge = edge ? td_cast(builder, edge, TD_INT64) : td_scalar(builder, TD_INT64, 0);
    const char *keeps = td_attr_int(node->attrs, "upper") ? "GreaterOrEqual" : "LessOrEqual";
    outputs[0] = TD_OP(builder, "Where", TD_OP(builder, keeps, diagonals(builder, &x->shape), edge),
                       x, td_scalar(builder, x->dtype, 0));
}

static void expand_one_hot(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *indices = td_cast(builder, node->inputs[0], TD_INT64), *values = node->inputs[2];
    td_ints depths = td_sizing_ints(builder, node, 1);
    if (depths.count != 1 || depths.items[0] < 0)
        TD_BUILD_REFUSE(builder, "depth must be one number, and not negative");
    if (!td_shape_equal(&values->shape, &TD_SHAPE(2)))
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(td_shape_sum(&values->shape)),
                              "values has shape %s, but must be [off, on]",
                              td_shape_text(&values->shape).text);

    td_shape spread = indices->shape;
    td_build_check(builder, td_shape_append(&spread, 1, builder->error));
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), spread.rank);
    td_shape along = spread;
    for (int other = 0; other < spread.rank; other++) {
        int in_indices = other > axis ? other - 1 : other;
        spread.sizes[other] = other == axis ? 1 : indices->shape.sizes[in_indices];
        along.sizes[other] = other == axis ? depths.items[0] : 1;
    }
    along = td_checked_shape(builder, along);

    td_value *negative = TD_OP(builder, "Less", indices, td_scalar(builder, TD_INT64, 0));
    td_value *depth = td_constant_data(builder, TD_INT64, (td_shape){0}, depths.items);
    indices = TD_OP(builder, "Where", negative, TD_OP(builder, "Add", indices, depth), indices);
    td_value *hot = TD_OP(builder, "Equal", td_reshape(builder, indices, spread),
                          td_reshape(builder, td_arange(builder, depths.items[0]), along));
    outputs[0] = TD_OP(builder, "Where", hot, td_slice(builder, values, 0, 1, 2),
                       td_slice(builder, values, 0, 0, 1));
}

#define BOUND (TD_SIZING | TD_SAME_DTYPE | TD_NO_GRADIENT)

static const td_op ops[] = {
    /* Floats are computed in double, which is as exact as any `stash_type` asks for. */
    {"Range",
     .inputs = {{"start", TD_SIGNED | TD_FLOATS, BOUND}, {"limit", 0, BOUND}, {"delta", 0, BOUND}},
     .outputs = {{"output"}}, .attrs = {{TD_INT("stash_type", 1)}}, .shape = range_shape},
    {"ConstantOfShape", .inputs = {{"input", TD_INDICES, TD_SIZING}}, .outputs = {{"output"}},
     .attrs = {{TD_OPTIONAL_ATTR("value", TD_ATTR_TENSOR)}}, .expand = expand_constant_of_shape},
    {"EyeLike", .inputs = {{"input", 0, TD_SHAPE_ONLY}}, .outputs = {{"output"}},
     .attrs = {{TD_OPTIONAL_ATTR("dtype", TD_ATTR_INT)}, {TD_INT("k", 0)}},
     .expand = expand_eye_like},
    {"Trilu", .inputs = {{"input"}, {"k", TD_INDICES, TD_OPTIONAL}}, .outputs = {{"output"}},
     .attrs = {{TD_INT("upper", 1), .range = TD_FLAG}}, .expand = expand_trilu},
    {"OneHot",
     .inputs = {{"indices", TD_NUMBERS, TD_NO_GRADIENT},
                {"depth", TD_NUMBERS, TD_SIZING | TD_NO_GRADIENT},
                {"values"}},
     .outputs = {{"output"}}, .attrs = {{TD_INT("axis", -1)}}, .expand = expand_one_hot},
};
TD_REGISTER_OPS(ops);
