/* Dynamic quantization, which takes its scale from the data in each run. The standard's
 * DynamicQuantizeLinear has one scale for a whole tensor, so its rows affect each other.
 * DynamicMatMul and DynamicConv have one for each row or image. */
#include "compute/ops/quantized/dynamic.h"

#include "compute/ops/common/expansion.h"
#include "compute/ops/math/matmul.h"
#include "compute/ops/quantized/conv_integer.h"
#include "compute/ops/quantized/integer_product.h"
#include "compute/ops/quantized/quantize.h"
#include "compute/ops/vision/conv.h"

/* ---- DynamicQuantize ---- */

static td_shape shape_of_scales(td_shape shape, const td_attr *attrs) {
    const int axes = (int)td_attr_int(attrs, "axes");
    for (int axis = axes; axis < shape.rank; axis++)
        shape.sizes[axis] = 1;
    return axes ? shape : (td_shape){0};
}

static td_status dynamic_shape(td_call *call) {
    const td_shape *x = &td_input(call, 0)->shape, scales = shape_of_scales(*x, call->attrs);
    td_set_output(call, TD_DYNAMIC_CODES, TD_UINT8, x);
    td_set_output(call, TD_DYNAMIC_SCALE, TD_FLOAT32, &scales);
    td_set_output(call, TD_DYNAMIC_ZERO, TD_UINT8, &scales);
    return TD_OK;
}

/* The least or greatest of each part and 0. */
static td_value *bound_of(td_builder *builder, const td_node *node, const char *reduction,
                          const char *op) {
    td_value *x = TD_OP(builder, "StopGradient", node->inputs[0]);
    const int axes = (int)td_attr_int(node->attrs, "axes");
    const td_shape parts = TD_SHAPE(td_shape_product(&x->shape, 0, axes),
                                    td_shape_product(&x->shape, axes, x->shape.rank));
    td_value *bound =
        TD_OP(builder, reduction, td_reshape(builder, x, parts), TD_INT_LIST(builder, 1));
    return td_reshape(builder, td_with_number(builder, op, bound, 0),
                      shape_of_scales(x->shape, node->attrs));
}

/* For a target that has no kernel. */
static void expand_dynamic(td_builder *builder, const td_node *node, td_value **outputs) {
    if (td_target_has_kernel(&builder->target, node->op->name, TD_FLOAT32))
        return;
    td_value *low = bound_of(builder, node, "ReduceMin", "Min");
    td_value *high = bound_of(builder, node, "ReduceMax", "Max");
    td_value *step = td_with_number(builder, "Div", TD_OP(builder, "Sub", high, low), UINT8_MAX);
    td_value *scale = TD_OP(builder, "Where", TD_OP(builder, "Equal", high, low),
                            td_number(builder, step, 1), step);
    td_value *zero = td_quantize(builder, TD_OP(builder, "Neg", low), scale, NULL, TD_UINT8);
    outputs[TD_DYNAMIC_CODES] = td_quantize(builder, node->inputs[0], scale, zero, TD_UINT8);
    outputs[TD_DYNAMIC_SCALE] = scale;
    outputs[TD_DYNAMIC_ZERO] = zero;
}

static void dynamic_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                             td_value **gradients) {
    if (dy[TD_DYNAMIC_CODES])
        gradients[0] = td_quantize_gradient(builder, dy[TD_DYNAMIC_CODES], node->inputs[0],
                                            node->outputs[TD_DYNAMIC_SCALE],
                                            node->outputs[TD_DYNAMIC_ZERO], 0, UINT8_MAX);
}

/* No gradient goes through the range. */
static void quantize_parts(td_builder *builder, td_value *x, int axes, td_value **outputs) {
    td_emit_many(builder, "DynamicQuantize", TD_ATTRS(TD_INT("axes", axes)), &x, 1, outputs,
                 TD_DYNAMIC_OUTPUTS);
    outputs[TD_DYNAMIC_SCALE] = TD_OP(builder, "StopGradient", outputs[TD_DYNAMIC_SCALE]);
}

/* ---- The public ops ---- */

static void expand_linear(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *made[TD_DYNAMIC_OUTPUTS];
    quantize_parts(builder, node->inputs[0], 0, made);
    for (int i = 0; i < TD_DYNAMIC_OUTPUTS; i++)
        outputs[i] = made[i];
}

enum { X, W, SCALE, BIAS };

static td_value *scaled(td_builder *builder, td_value *sums, td_value *x_scale, td_value *w_scale) {
    td_value *y = TD_OP(builder, "Mul", td_cast(builder, sums, TD_FLOAT32), x_scale);
    return TD_OP(builder, "Mul", y, w_scale);
}

/* Sums deeper than TD_MAX_INTEGER_DEPTH could overflow, so they are taken in floats. */
static td_value *widened_weights(td_builder *builder, const td_node *node, int axis) {
    return TD_OP_WITH(builder, "DequantizeLinear", TD_ATTRS(TD_INT("axis", axis)), node->inputs[W],
                      node->inputs[SCALE]);
}

static td_status matmul_shape(td_call *call) {
    const td_shape *w = &td_input(call, W)->shape;
    td_shape shape = td_input(call, X)->shape;
    if (shape.rank == 0 || w->rank != 2)
        return TD_REFUSE(call, "A needs rank 1 or more and B rank 2, but they have %d and %d",
                         shape.rank, w->rank);
    shape.sizes[shape.rank - 1] = w->sizes[1];
    td_set_output(call, 0, TD_FLOAT32, &shape);
    return TD_OK;
}

static void expand_matmul(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X], *w = node->inputs[W], *made[TD_DYNAMIC_OUTPUTS];
    td_matmul_shape(builder, &x->shape, &w->shape);
    td_require_shape(builder, node, SCALE, TD_SHAPE(w->shape.sizes[1]));
    if (w->shape.sizes[0] > TD_MAX_INTEGER_DEPTH) {
        outputs[0] = TD_OP(builder, "MatMul", x, widened_weights(builder, node, 1));
        return;
    }
    quantize_parts(builder, x, x->shape.rank - 1, made);
    td_value *sums =
        TD_OP(builder, "MatMulInteger", made[TD_DYNAMIC_CODES], w, made[TD_DYNAMIC_ZERO]);
    outputs[0] = scaled(builder, sums, made[TD_DYNAMIC_SCALE], node->inputs[SCALE]);
}

static void expand_conv(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X], *w = node->inputs[W], *bias = node->inputs[BIAS];
    const int rank = x->shape.rank;
    td_checked_conv_window(builder, node, false);
    td_require_shape(builder, node, SCALE, TD_SHAPE(w->shape.sizes[0]));
    td_require_shape(builder, node, BIAS, TD_SHAPE(w->shape.sizes[0]));
    if (td_shape_product(&w->shape, 1, rank) > TD_MAX_INTEGER_DEPTH) {
        outputs[0] =
            TD_OP_WITH(builder, "Conv", node->attrs, x, widened_weights(builder, node, 0), bias);
        return;
    }
    td_value *made[TD_DYNAMIC_OUTPUTS];
    quantize_parts(builder, x, 1, made);
    td_value *sums =
        td_convolve_bytes(builder, node, made[TD_DYNAMIC_CODES], w, made[TD_DYNAMIC_ZERO], NULL);
    td_value *y = scaled(builder, sums, made[TD_DYNAMIC_SCALE],
                         td_along(builder, node->inputs[SCALE], 1, rank));
    outputs[0] = bias ? TD_OP(builder, "Add", y, td_along(builder, bias, 1, rank)) : y;
}

#define FLOAT32 TD_ONLY(TD_FLOAT32)

static const td_op ops[] = {
    {"DynamicQuantize", .inputs = {{"x", FLOAT32}},
     .outputs = {{"q", TD_BYTES}, {"scale"}, {"zero"}}, .attrs = {{TD_INT("axes", 0)}},
     .flags = TD_OP_INTERNAL, .shape = dynamic_shape, .expand = expand_dynamic,
     .gradient = dynamic_gradient},
    {"DynamicQuantizeLinear", .inputs = {{"x", FLOAT32}},
     .outputs = {{"y", TD_BYTES}, {"y_scale"}, {"y_zero_point"}}, .expand = expand_linear},
    {"DynamicMatMul",
     .inputs = {{"A", FLOAT32, TD_KEEPS_ROWS}, {"B", TD_ONLY(TD_INT8)}, {"scale", FLOAT32}},
     .outputs = {{"Y"}}, .shape = matmul_shape, .expand = expand_matmul},
    {"DynamicConv",
     .inputs =
         {{"X", FLOAT32}, {"W", TD_ONLY(TD_INT8)}, {"scale", FLOAT32}, {"B", FLOAT32, TD_OPTIONAL}},
     .outputs = {{"Y"}}, .attrs = {TD_CONV_ATTRS}, .expand = expand_conv},
};
TD_REGISTER_OPS(ops);
