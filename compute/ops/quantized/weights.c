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

td_encoding td_encoding_of(const td_attr *attrs) {
    return (td_encoding){{(int)td_attr_int(attrs, "axis"), td_attr_int(attrs, "block_size")},
                         (int)td_attr_int(attrs, "bits"),
                         td_attr_int(attrs, "depth"),
                         td_attr_int(attrs, "may_round")};
}

td_shape td_widened_shape(const td_encoding *encoding, const td_shape *codes) {
    return encoding->bits ? TD_SHAPE(codes->sizes[0], encoding->depth) : *codes;
}

static td_weight weight_of(const td_node *node) {
    td_value *const *inputs = node->inputs;
    return (td_weight){
        {inputs[TD_WEIGHT_CODES], inputs[TD_WEIGHT_SCALE], inputs[TD_WEIGHT_ZERO_POINT]},
        td_encoding_of(node->attrs)};
}

/* ---- The two ops, in terms of others ---- */

/* The first `count` codes in each row of some bytes, each in a byte of its own. */
static td_value *unpacked(td_builder *builder, td_value *bytes, int bits, int64_t count) {
    const int64_t length = td_shape_product(&bytes->shape, 1, bytes->shape.rank);
    bytes = td_reshape(builder, bytes, TD_SHAPE(bytes->shape.sizes[0], length));
    bytes = td_slice(builder, bytes, 1, 0, td_divide_up(count * bits, 8));
    return TD_OP_WITH(builder, "Unpack", TD_ATTRS(TD_INT("bits", bits)), bytes,
                      TD_INT_LIST(builder, count));
}

static td_value *spread(td_builder *builder, const td_node *node, td_value *parameter) {
    return td_spread_parameter(builder, parameter, &node->outputs[0]->shape,
                               td_encoding_of(node->attrs).granularity, TD_FLOAT32);
}

/* The codes less their zero points. */
static td_value *steps_of(td_builder *builder, const td_node *node) {
    const td_encoding encoding = td_encoding_of(node->attrs);
    td_value *codes = node->inputs[TD_WEIGHT_CODES],
             *zero_point = node->inputs[TD_WEIGHT_ZERO_POINT];
    if (encoding.bits) {
        codes = unpacked(builder, codes, encoding.bits, encoding.depth);
        if (!zero_point)
            zero_point = td_scalar(builder, TD_FLOAT32, 1 << (encoding.bits - 1));
        else if (zero_point->dtype == TD_UINT8)
            zero_point = unpacked(builder, zero_point, encoding.bits,
                                  node->inputs[TD_WEIGHT_SCALE]->shape.sizes[1]);
    }
    codes = td_cast(builder, codes, TD_FLOAT32);
    return zero_point ? TD_OP(builder, "Sub", codes, spread(builder, node, zero_point)) : codes;
}

/* This is for a target without the kernel. Differentiation also emits the node again on floats, if
 * it wants the gradient of the codes. */
static void expand_weights(td_builder *builder, const td_node *node, td_value **outputs) {
    if (!td_target_has_kernel(&builder->target, node->op->name,
                              node->inputs[TD_WEIGHT_CODES]->dtype))
        outputs[0] = TD_OP(builder, "Mul", steps_of(builder, node),
                           spread(builder, node, node->inputs[TD_WEIGHT_SCALE]));
}

static void weights_gradient(td_builder *builder, const td_node *node,
                             td_value *const *output_gradients, td_value **input_gradients) {
    td_value *scale = node->inputs[TD_WEIGHT_SCALE],
             *zero_point = node->inputs[TD_WEIGHT_ZERO_POINT];
    const td_granularity granularity = td_encoding_of(node->attrs).granularity;
    td_value *terms = TD_OP(builder, "Mul", output_gradients[0], steps_of(builder, node));
    input_gradients[TD_WEIGHT_SCALE] = sum_by_parameter(builder, terms, &scale->shape, granularity);
    if (!zero_point || !td_dtype_in(zero_point->dtype, TD_FLOATS))
        return;
    td_value *sums = sum_by_parameter(builder, output_gradients[0], &scale->shape, granularity);
    input_gradients[TD_WEIGHT_ZERO_POINT] =
        TD_OP(builder, "Neg", TD_OP(builder, "Mul", sums, td_cast(builder, scale, TD_FLOAT32)));
}

static td_status weights_shape(td_call *call) {
    td_encoding encoding = td_encoding_of(call->attrs);
    td_shape shape = td_widened_shape(&encoding, &td_input(call, TD_WEIGHT_CODES)->shape);
    td_set_output(call, 0, TD_FLOAT32, &shape);
    return TD_OK;
}

/* ---- Emitting them, and finding them ---- */

td_value *td_dequantize(td_builder *builder, const td_weight *weight) {
    return td_emit(builder, weight->encoding.bits ? "DequantizeBlocks" : "DequantizeWeights",
                   TD_ATTRS(TD_ENCODED_AS(weight->encoding)), weight->inputs, TD_WEIGHT_INPUTS);
}

td_value *td_try_dequantize_weights(td_builder *builder, const td_node *node, td_dtype dtype) {
    td_value *const *inputs = node->inputs, *codes = inputs[TD_WEIGHT_CODES];
    if (!td_is_fixed(codes) || codes->levels || codes->shape.rank < 2 || dtype == TD_FLOAT64 ||
        !td_target_has_kernel(&builder->target, "DequantizeWeights", codes->dtype))
        return NULL;
    td_weight weight = {{codes, inputs[TD_WEIGHT_SCALE], inputs[TD_WEIGHT_ZERO_POINT]},
                        {td_checked_granularity(builder, node)}};
    td_value *wide = td_dequantize(builder, &weight), *result = td_cast(builder, wide, dtype);
    if (dtype == TD_FLOAT16) { /* Ops that compute then read it unrounded; see float16.c. */
        result->unrounded = wide;
        result->is_cast = true;
    }
    return result;
}

bool td_keeps_weights_narrow(const td_builder *builder) {
    return td_target_has_kernel(&builder->target, "NarrowProduct", TD_FLOAT32);
}

bool td_is_half_weight(const td_value *value) {
    return td_is_fixed(value) && td_dtype_in(value->dtype, TD_HALVES) && value->shape.rank > 1 &&
           !value->levels;
}

bool td_node_widens(const td_node *node, td_weight *weight) {
    if (!node || !td_node_is_static(node))
        return false;
    if (td_node_is(node, "DequantizeWeights") || td_node_is(node, "DequantizeBlocks")) {
        *weight = weight_of(node);
        return true;
    }
    if (!td_node_is(node, "Cast") || node->outputs[0]->dtype != TD_FLOAT32 ||
        !td_is_half_weight(node->inputs[0]))
        return false;
    *weight = (td_weight){{node->inputs[0]}};
    return true;
}

bool td_is_narrow_weight(const td_value *value) {
    enum { MOST_MOVES = 4 };
    for (int moves = 0; moves < MOST_MOVES; moves++)
        if (td_produced_by(value, "Transpose") || td_produced_by(value, "View"))
            value = value->producer->inputs[0];
    td_weight weight;
    return td_is_half_weight(value) || td_node_widens(value->producer, &weight);
}

#define WIDENING                                                                                   \
    .outputs = {{"y"}}, .attrs = {TD_ENCODING_ATTRS}, .flags = TD_OP_INTERNAL,                     \
    .shape = weights_shape, .expand = expand_weights, .gradient = weights_gradient

static const td_op ops[] = {
    {"DequantizeWeights",
     .inputs = {{"x", TD_STORED_DTYPES},
                {"scale", TD_FLOATS},
                {"zero_point", TD_STORED_DTYPES, TD_OPTIONAL}},
     WIDENING},
    {"DequantizeBlocks",
     .inputs = {{"x", TD_ONLY(TD_UINT8), TD_NO_GRADIENT},
                {"scale", TD_FLOATS},
                {"zero_point", 0, TD_OPTIONAL}},
     WIDENING},
};
TD_REGISTER_OPS(ops);
