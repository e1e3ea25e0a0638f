/* Linear quantization.
 *
 * Gradients pass straight through, as in PyTorch's fake quantization: rounding has a slope of 1,
 * and what saturates gets nothing. The integers that Quantize makes carry float32 gradients. */
#include "compute/ops/quantized/quantize.h"

#include "compute/ops/common/expansion.h"
#include "compute/ops/quantized/weights.h"

#include <math.h>

#define CODES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8) | TD_ONLY(TD_INT16) | TD_ONLY(TD_UINT16))
#define QUANTIZED (TD_NIBBLES | CODES)
#define REALS (TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64))

enum { X = TD_QUANTIZE_X, SCALE = TD_QUANTIZE_SCALE, ZERO_POINT = TD_QUANTIZE_ZERO };

/* ---- The internal ops ---- */

td_value *td_quantize(td_builder *builder, td_value *x, td_value *scale, td_value *zero,
                      td_dtype dtype) {
    const td_dtype unpacked = td_unpacked(dtype);
    const double span = ldexp(1, td_dtype_bits(dtype));
    const double low = td_dtype_in(unpacked, TD_SIGNED) ? -span / 2 : 0;
    td_value *q = TD_OP_WITH(
        builder, "Quantize", TD_ATTRS(TD_FLOAT("low", low), TD_FLOAT("high", low + span - 1)), x,
        scale, zero ? td_cast(builder, zero, unpacked) : td_scalar(builder, unpacked, 0));
    return td_cast(builder, q, dtype);
}

td_value *td_quantize_gradient(td_builder *builder, td_value *dy, td_value *x, td_value *scale,
                               td_value *zero, double low, double high) {
    td_value *q = TD_OP(builder, "Add", TD_OP(builder, "Round", TD_OP(builder, "Div", x, scale)),
                        td_cast(builder, zero, x->dtype));
    td_value *is_inside = TD_OP(builder, "Equal", q, td_clip(builder, q, low, high));
    return TD_OP(builder, "Div", td_masked(builder, is_inside, td_cast(builder, dy, x->dtype)),
                 scale);
}

static void quantize_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                              td_value **gradients) {
    td_value *x = node->inputs[X], *scale = node->inputs[SCALE];
    gradients[X] =
        td_quantize_gradient(builder, dy[0], x, scale, node->inputs[ZERO_POINT],
                             td_attr_float(node->attrs, "low"), td_attr_float(node->attrs, "high"));
    td_value *steps = TD_OP(builder, "Div", x, scale);
    gradients[SCALE] = TD_OP(builder, "Neg", TD_OP(builder, "Mul", gradients[X], steps));
}

static void dequantize_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                                td_value **gradients) {
    td_value *steps = TD_OP(builder, "Dequantize", node->inputs[X], td_number(builder, dy[0], 1),
                            node->inputs[ZERO_POINT]);
    gradients[X] = TD_OP(builder, "Mul", dy[0], node->inputs[SCALE]);
    gradients[SCALE] = TD_OP(builder, "Mul", dy[0], steps);
}

TD_UNARY_GRADIENT(pass_through, dy)

static td_status quantize_shape(td_call *call) {
    const td_tensor *zero = td_input(call, ZERO_POINT);
    td_shape shape = td_input(call, X)->shape;
    TD_TRY(td_shape_broadcast(&shape, &td_input(call, SCALE)->shape, &shape, call->error));
    TD_TRY(td_shape_broadcast(&shape, &zero->shape, &shape, call->error));
    td_set_output(call, 0, zero->dtype, &shape);
    return TD_OK;
}

/* ---- The standard's ops ---- */

/* The scale or zero point, in a shape that broadcasts against X: there is one for the whole
 * tensor, for each place along `axis`, or for each block of places along it. */
static td_value *broadcast_parameter(td_builder *builder, const td_node *node, int position,
                                     td_dtype dtype) {
    if (!node->inputs[position])
        return NULL;
    return td_spread_parameter(builder, node->inputs[position], &node->inputs[X]->shape,
                               td_checked_granularity(builder, node), dtype);
}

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
    td_value *x = td_cast(builder, node->inputs[X], precision);
    td_value *scale = broadcast_parameter(builder, node, SCALE, precision);
    if (td_dtype_in(precision, TD_HALVES)) { /* The quotient is rounded to a half first. */
        x = td_cast(builder, TD_OP(builder, "Div", x, scale), TD_FLOAT32);
        scale = td_number(builder, x, 1);
    }
    outputs[0] =
        td_quantize(builder, x, scale,
                    broadcast_parameter(builder, node, ZERO_POINT, td_unpacked(dtype)), dtype);
}

/* Quantizers transpose a table's bytes where it is also the last layer's weights. Dequantizing
 * first leaves one narrow weight, and a transpose that the product takes into its strides. */
static td_value *dequantize_before_transposing(td_builder *builder, const td_node *node) {
    td_value *stored = td_matrix_under_transpose(node->inputs[X]);
    if (!stored || !td_is_fixed(stored))
        return NULL;
    const td_granularity granularity = td_checked_granularity(builder, node);
    if (granularity.block_size != 0)
        return NULL;
    const td_attr *attrs =
        TD_ATTRS(TD_INT("axis", 1 - granularity.axis),
                 TD_INT("output_dtype", td_attr_int(node->attrs, "output_dtype")));
    td_value *y = TD_OP_WITH(builder, "DequantizeLinear", attrs, stored, node->inputs[SCALE],
                             node->inputs[ZERO_POINT]);
    return td_move_axis(builder, y, 0, 1);
}

static void expand_dequantize(td_builder *builder, const td_node *node, td_value **outputs) {
    td_dtype dtype =
        dtype_attr_or(builder, node, "output_dtype", TD_FLOATS, node->inputs[SCALE]->dtype);
    outputs[0] = td_try_dequantize_weights(builder, node, dtype);
    if (!outputs[0])
        outputs[0] = dequantize_before_transposing(builder, node);
    if (outputs[0])
        return;
    td_value *x = td_cast(builder, node->inputs[X], td_unpacked(node->inputs[X]->dtype));
    td_value *scale = broadcast_parameter(builder, node, SCALE, td_working_dtype(dtype));
    td_value *zero = broadcast_parameter(builder, node, ZERO_POINT, x->dtype);
    td_value *y = TD_OP(builder, "Dequantize", x, scale, zero ? zero : td_number(builder, x, 0));
    outputs[0] = td_cast(builder, y, dtype);
}

#define GRANULARITY_ATTRS                                                                          \
    {TD_INT("axis", 1)}, {TD_INT("block_size", 0), .range = TD_NOT_NEGATIVE}, {                    \
        TD_INT("output_dtype", 0)                                                                  \
    }

static const td_op ops[] = {
    {"RoundThrough", TD_UNARY("X", "Y", TD_FLOATS), TD_FORMULA(ROUND), .flags = TD_OP_INTERNAL,
     .gradient = pass_through},
    {"Quantize",
     .inputs = {{"x", REALS, TD_KEEPS_ROWS},
                {"scale", REALS, TD_SAME_DTYPE},
                {"zero", CODES, TD_NO_GRADIENT}},
     .outputs = {{"q", CODES}},
     .attrs = {{TD_REQUIRED_ATTR("low", TD_ATTR_FLOAT)}, {TD_REQUIRED_ATTR("high", TD_ATTR_FLOAT)}},
     .flags = TD_OP_INTERNAL, .gradient = quantize_gradient,
     TD_FORMULA(QUANTIZE, .alpha = "low", .beta = "high", .shape = quantize_shape)},
    {"Dequantize",
     .inputs = {{"q", CODES | TD_ONLY(TD_INT32), TD_KEEPS_ROWS},
                {"scale", REALS},
                {"zero", 0, TD_NO_GRADIENT}},
     .outputs = {{"x"}}, .dtype_slot = SCALE, .flags = TD_OP_INTERNAL,
     .gradient = dequantize_gradient, TD_FORMULA(DEQUANTIZE)},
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
};
TD_REGISTER_OPS(ops);
