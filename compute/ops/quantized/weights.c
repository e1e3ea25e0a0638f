#include "compute/ops/quantized/weights.h"

#include "compute/core/call.h"
#include "compute/core/rounding.h"
#include "compute/ops/common/expansion.h"

td_granularity td_checked_granularity(td_builder *builder, const td_node *node) {
    if (td_shape_count(&node->inputs[TD_WEIGHT_SCALE]->shape) == 1) {
        td_scalar_input(builder, node, TD_WEIGHT_ZERO_POINT);
        return (td_granularity){0};
    }
    td_shape shape = node->inputs[TD_WEIGHT_CODES]->shape;
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), shape.rank);
    int64_t block_size = TD_MIN(td_attr_int(node->attrs, "block_size"), TD_MAX_ELEMENTS);
    if (block_size == 0)
        shape = TD_SHAPE(shape.sizes[axis]);
    else
        shape.sizes[axis] = td_divide_up(shape.sizes[axis], block_size);
    td_require_shape(builder, node, TD_WEIGHT_SCALE, shape);
    td_require_shape(builder, node, TD_WEIGHT_ZERO_POINT, shape);
    return (td_granularity){axis, block_size};
}

static td_granularity granularity_of(const td_node *node) {
    return (td_granularity){(int)td_attr_int(node->attrs, "axis"),
                            td_attr_int(node->attrs, "block_size")};
}

/* The block of each place along the axis. */
static td_value *block_numbers(td_builder *builder, const td_shape *x, td_granularity granularity) {
    return td_with_number(builder, "Div", td_arange(builder, x->sizes[granularity.axis]),
                          (double)granularity.block_size);
}

td_value *td_spread_parameter(td_builder *builder, td_value *parameter, const td_shape *x,
                              td_granularity granularity, td_dtype dtype) {
    if (!parameter)
        return NULL;
    parameter = td_cast(builder, parameter, dtype);
    if (td_shape_count(&parameter->shape) == 1)
        return td_reshape(builder, parameter, (td_shape){0});
    if (granularity.block_size == 0)
        return td_along(builder, parameter, granularity.axis, x->rank);
    return TD_OP_WITH(builder, "Gather", TD_ATTRS(TD_INT("axis", granularity.axis)), parameter,
                      block_numbers(builder, x, granularity));
}

/* The reverse: for each of the parameter's elements, the sum of those of `x` that share it. */
static td_value *sum_by_parameter(td_builder *builder, td_value *x, const td_shape *parameter,
                                  td_granularity granularity) {
    if (td_shape_count(parameter) == 1)
        return td_reshape(builder, td_sum_to(builder, x, (td_shape){0}), *parameter);
    x = td_move_axis(builder, x, granularity.axis, 0);
    if (granularity.block_size == 0) {
        td_shape column = x->shape;
        for (int axis = 1; axis < column.rank; axis++)
            column.sizes[axis] = 1;
        return td_reshape(builder, td_sum_to(builder, x, column), *parameter);
    }
    td_value *blocks =
        block_numbers(builder, &x->shape, (td_granularity){0, granularity.block_size});
    td_value *sums = td_from_rows(builder, blocks, x, parameter->sizes[granularity.axis]);
    return td_move_axis(builder, sums, 0, granularity.axis);
}

static td_value *spread_input(td_builder *builder, const td_node *node, int position) {
    return td_spread_parameter(builder, node->inputs[position],
                               &node->inputs[TD_WEIGHT_CODES]->shape, granularity_of(node),
                               TD_FLOAT32);
}

/* The codes less their zero points. */
static td_value *steps_of(td_builder *builder, const td_node *node) {
    td_value *codes = td_cast(builder, node->inputs[TD_WEIGHT_CODES], TD_FLOAT32);
    td_value *zero_point = spread_input(builder, node, TD_WEIGHT_ZERO_POINT);
    return zero_point ? TD_OP(builder, "Sub", codes, zero_point) : codes;
}

static bool has_kernel_for(const td_builder *builder, const td_value *codes) {
    return td_target_has_kernel(&builder->target, "DequantizeWeights", codes->dtype);
}

/* Differentiation emits the node again on floats, if it wants the gradient of the codes. */
static void expand_weights(td_builder *builder, const td_node *node, td_value **outputs) {
    if (!has_kernel_for(builder, node->inputs[TD_WEIGHT_CODES]))
        outputs[0] = TD_OP(builder, "Mul", steps_of(builder, node),
                           spread_input(builder, node, TD_WEIGHT_SCALE));
}

static void weights_gradient(td_builder *builder, const td_node *node,
                             td_value *const *output_gradients, td_value **input_gradients) {
    td_value *terms = TD_OP(builder, "Mul", output_gradients[0], steps_of(builder, node));
    input_gradients[TD_WEIGHT_SCALE] = sum_by_parameter(
        builder, terms, &node->inputs[TD_WEIGHT_SCALE]->shape, granularity_of(node));
}

static td_status weights_shape(td_call *call) {
    td_set_output(call, 0, TD_FLOAT32, &td_input(call, TD_WEIGHT_CODES)->shape);
    return TD_OK;
}

td_value *td_try_dequantize_weights(td_builder *builder, const td_node *node, td_dtype dtype) {
    td_value *const *inputs = node->inputs, *codes = inputs[TD_WEIGHT_CODES];
    if (!td_is_fixed(codes) || codes->levels || codes->shape.rank < 2 || dtype == TD_FLOAT64 ||
        !has_kernel_for(builder, codes))
        return NULL;
    td_granularity granularity = td_checked_granularity(builder, node);
    const td_attr *attrs =
        TD_ATTRS(TD_INT("axis", granularity.axis), TD_INT("block_size", granularity.block_size));
    td_value *wide = td_emit(builder, "DequantizeWeights", attrs, inputs, node->input_count);
    return td_cast(builder, wide, dtype);
}

static const td_op ops[] = {
    {"DequantizeWeights", .inputs = {{"x"}, {"scale", TD_FLOATS}, {"zero_point", 0, TD_OPTIONAL}},
     .outputs = {{"y"}}, .attrs = {{TD_INT("axis", 0)}, {TD_INT("block_size", 0)}},
     .flags = TD_OP_INTERNAL, .shape = weights_shape, .expand = expand_weights,
     .gradient = weights_gradient},
};
TD_REGISTER_OPS(ops);
