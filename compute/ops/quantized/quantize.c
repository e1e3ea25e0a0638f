/* Linear quantization, and the products of quantized tensors.
 *
 * Gradients pass straight through, as in PyTorch's fake quantization: rounding has a slope of 1,
 * and what saturates gets nothing. The integers that CastThrough makes carry float32 gradients. */
#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/quantized/weights.h"
#include "compute/ops/vision/window.h"

#define BYTES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))
#define QUANTIZED (TD_NIBBLES | BYTES | TD_ONLY(TD_INT16) | TD_ONLY(TD_UINT16))

enum { X, SCALE, ZERO_POINT };

/* The scale or zero point, in a shape that broadcasts against X: there is one for the whole
 * tensor, for each place along `axis`, or for each block of places along it. */
static td_value *broadcast_parameter(td_builder *builder, const td_node *node, int position,
                                     td_dtype dtype) {
    if (!node->inputs[position])
        return NULL;
    return td_spread_parameter(builder, node->inputs[position], &node->inputs[X]->shape,
                               td_checked_granularity(builder, node), dtype);
}

/* `steps` is a float, in units of the scale. */
static td_value *quantize(td_builder *builder, td_value *steps, td_value *zero_point,
                          td_dtype dtype) {
    if (zero_point)
        steps = TD_OP(builder, "Add", TD_OP(builder, "RoundThrough", steps),
                      td_cast(builder, zero_point, steps->dtype));
    return td_round_to(builder, steps, dtype);
}

TD_UNARY_GRADIENT(pass_through, dy)

static td_dtype dtype_attr_or(td_builder *builder, const td_node *node, const char *name,
                              td_set allowed, td_dtype otherwise) {
    return td_attr_int(node->attrs, name) ? td_build_dtype(builder, node, name, allowed)
                                          : otherwise;
}

static void expand_quantize(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_value *zero_point = node->inputs[ZERO_POINT];
    td_dtype dtype = dtype_attr_or(builder, node, "output_dtype", QUANTIZED,
                                   zero_point ? zero_point->dtype : TD_UINT8);
    if (zero_point && zero_point->dtype != dtype)
        td_build_fail(builder, TD_INVALID_TYPE, "output_dtype is %s, but y_zero_point is %s",
                      td_dtype_name(dtype), td_dtype_name(zero_point->dtype));
    td_dtype precision = node->inputs[SCALE]->dtype;
    precision = dtype_attr_or(builder, node, "precision", TD_FLOATS,
                              precision == TD_INT32 ? TD_FLOAT64 : precision);
    td_value *steps = TD_OP(builder, "Div", td_cast(builder, node->inputs[X], precision),
                            broadcast_parameter(builder, node, SCALE, precision));
    td_dtype working = td_working_dtype(precision);
    outputs[0] = quantize(builder, td_cast(builder, steps, working),
                          broadcast_parameter(builder, node, ZERO_POINT, working), dtype);
}

static void expand_dequantize(td_builder *builder, const td_node *node, td_value **outputs) {
    td_dtype dtype =
        dtype_attr_or(builder, node, "output_dtype", TD_FLOATS, node->inputs[SCALE]->dtype);
    outputs[0] = td_try_dequantize_weights(builder, node, dtype);
    if (outputs[0])
        return;
    td_dtype working = td_working_dtype(dtype);
    td_value *steps = td_cast(builder, node->inputs[X], working);
    if (node->inputs[ZERO_POINT])
        steps =
            TD_OP(builder, "Sub", steps, broadcast_parameter(builder, node, ZERO_POINT, working));
    td_value *y = TD_OP(builder, "Mul", steps, broadcast_parameter(builder, node, SCALE, working));
    outputs[0] = td_cast(builder, y, dtype);
}

/* The range always takes in zero, so that zero is exact. */
static void expand_dynamic_quantize(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X];
    td_value *observed = TD_OP(builder, "StopGradient", x);
    const td_attr *to_scalar = TD_ATTRS(TD_INT("keepdims", 0));
    td_value *low =
        td_with_number(builder, "Min", TD_OP_WITH(builder, "ReduceMin", to_scalar, observed), 0);
    td_value *high =
        td_with_number(builder, "Max", TD_OP_WITH(builder, "ReduceMax", to_scalar, observed), 0);
    td_value *step = td_with_number(builder, "Div", TD_OP(builder, "Sub", high, low), UINT8_MAX);
    td_value *scale = TD_OP(builder, "Where", TD_OP(builder, "Equal", high, low),
                            td_scalar(builder, x->dtype, 1), step);
    td_value *zero_point =
        td_round_to(builder, TD_OP(builder, "Div", TD_OP(builder, "Neg", low), scale), TD_UINT8);
    outputs[0] = quantize(builder, TD_OP(builder, "Div", x, scale), zero_point, TD_UINT8);
    outputs[1] = scale;
    outputs[2] = zero_point;
}

enum { A, A_SCALE, A_ZERO_POINT, B, B_SCALE, B_ZERO_POINT, Y_SCALE, Y_ZERO_POINT, BIAS };

/* Turns int32 sums into the node's output. The scales broadcast against the sums. */
static td_value *requantize(td_builder *builder, const td_node *node, td_value *sums,
                            td_value *a_scale, td_value *b_scale) {
    td_value *y_scale = td_scalar_input(builder, node, Y_SCALE);
    td_value *both = TD_OP(builder, "Mul", td_cast(builder, a_scale, TD_FLOAT32),
                           td_cast(builder, b_scale, TD_FLOAT32));
    td_value *factor = TD_OP(builder, "Div", both, td_cast(builder, y_scale, TD_FLOAT32));
    td_value *steps = TD_OP(builder, "Mul", td_cast(builder, sums, TD_FLOAT32), factor);
    TD_REQUIRE_SIZES(builder, td_shape_equal(&steps->shape, &sums->shape),
                     TD_SIZES(td_shape_sum(&factor->shape), td_shape_sum(&sums->shape)),
                     "scales of the shape %s do not fit a product of the shape %s",
                     td_shape_text(&factor->shape).text, td_shape_text(&sums->shape).text);
    td_value *zero_point = td_scalar_input(builder, node, Y_ZERO_POINT);
    return quantize(builder, steps, zero_point, zero_point->dtype);
}

/* One scale, or else a vector of them along an axis of the sums, counted from the last. */
static td_value *scale_along(td_builder *builder, td_value *scale, int axes_after) {
    if (td_shape_count(&scale->shape) == 1)
        return td_reshape(builder, scale, (td_shape){0});
    return scale->shape.rank == 1 ? td_along(builder, scale, 0, axes_after + 1) : scale;
}

static void expand_quantized_matmul(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    td_value *sums =
        TD_OP(builder, "MatMulInteger", in[A], in[B], in[A_ZERO_POINT], in[B_ZERO_POINT]);
    int axes_after_rows = in[B]->shape.rank > 1 ? 1 : 0;
    outputs[0] = requantize(builder, node, sums, scale_along(builder, in[A_SCALE], axes_after_rows),
                            scale_along(builder, in[B_SCALE], 0));
}

static void expand_quantized_conv(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    td_value *sums = TD_OP_WITH(builder, "ConvInteger", node->attrs, in[A], in[B], in[A_ZERO_POINT],
                                in[B_ZERO_POINT]);
    int rank = sums->shape.rank;
    td_require_shape(builder, node, BIAS, TD_SHAPE(sums->shape.sizes[1]));
    if (in[BIAS])
        sums = TD_OP(builder, "Add", sums, td_along(builder, in[BIAS], 1, rank));
    outputs[0] = requantize(builder, node, sums, td_scalar_input(builder, node, A_SCALE),
                            scale_along(builder, in[B_SCALE], rank - 2));
}

#define GRANULARITY_ATTRS                                                                          \
    {TD_INT("axis", 1)}, {TD_INT("block_size", 0), .range = TD_NOT_NEGATIVE}, {                    \
        TD_INT("output_dtype", 0)                                                                  \
    }

static const td_op ops[] = {
    {"RoundThrough", TD_UNARY("X", "Y", TD_FLOATS), TD_FORMULA(ROUND), .flags = TD_OP_INTERNAL,
     .gradient = pass_through},
    {"QuantizeLinear",
     .inputs = {{"x", TD_FLOATS | TD_ONLY(TD_INT32)},
                {"y_scale", TD_FLOATS | TD_ONLY(TD_INT32)},
                {"y_zero_point", QUANTIZED, TD_OPTIONAL}},
     .outputs = {{"y", QUANTIZED}},
     /* Only 8-bit floats can do other than saturate. */
     .attrs = {GRANULARITY_ATTRS, {TD_INT("precision", 0)}, {TD_INT("saturate", 1)}},
     .expand = expand_quantize},
    {"DequantizeLinear",
     .inputs = {{"x", QUANTIZED | TD_ONLY(TD_INT32)},
                {"x_scale", TD_FLOATS},
                {"x_zero_point", 0, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"y"}}, .attrs = {GRANULARITY_ATTRS}, .expand = expand_dequantize},
    {"DynamicQuantizeLinear", .inputs = {{"x", TD_ONLY(TD_FLOAT32)}},
     .outputs = {{"y", BYTES}, {"y_scale"}, {"y_zero_point"}}, .expand = expand_dynamic_quantize},
    {"QLinearMatMul",
     .inputs = {{"a", BYTES},
                {"a_scale", TD_FLOATS},
                {"a_zero_point", BYTES, TD_SAME_DTYPE},
                {"b", BYTES},
                {"b_scale", TD_FLOATS},
                {"b_zero_point", BYTES},
                {"y_scale", TD_FLOATS},
                {"y_zero_point", BYTES}},
     .outputs = {{"y", BYTES}}, .expand = expand_quantized_matmul},
    {"QLinearConv",
     .inputs = {{"x", BYTES},
                {"x_scale", TD_FLOATS},
                {"x_zero_point", BYTES, TD_SAME_DTYPE},
                {"w", BYTES},
                {"w_scale", TD_FLOATS},
                {"w_zero_point", BYTES},
                {"y_scale", TD_FLOATS},
                {"y_zero_point", BYTES},
                {"B", TD_ONLY(TD_INT32), TD_OPTIONAL}},
     .outputs = {{"y", BYTES}},
     .attrs = {TD_PUBLIC_WINDOW_ATTRS,
               {TD_INT("group", 1), .range = TD_POSITIVE},
               {TD_OPTIONAL_ATTR("kernel_shape", TD_ATTR_INTS), TD_POSITIVE}},
     .expand = expand_quantized_conv},
};
TD_REGISTER_OPS(ops);
