/* The standard's products of quantized tensors, which give quantized results. Each expands into
 * integer sums and their scaling, and fusion then makes that one step. */
#include "compute/ops/common/expansion.h"
#include "compute/ops/quantized/integer_product.h"
#include "compute/ops/quantized/quantize.h"
#include "compute/ops/vision/conv.h"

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
    return td_quantize(builder, steps, td_number(builder, steps, 1), zero_point, zero_point->dtype);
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

static const td_op ops[] = {
    {"QLinearMatMul",
     .inputs = {{"a", TD_BYTES},
                {"a_scale", TD_FLOATS},
                {"a_zero_point", TD_BYTES, TD_SAME_DTYPE},
                {"b", TD_BYTES},
                {"b_scale", TD_FLOATS},
                {"b_zero_point", TD_BYTES},
                {"y_scale", TD_FLOATS},
                {"y_zero_point", TD_BYTES}},
     .outputs = {{"y", TD_BYTES}}, .expand = expand_quantized_matmul},
    {"QLinearConv",
     .inputs = {{"x", TD_BYTES},
                {"x_scale", TD_FLOATS},
                {"x_zero_point", TD_BYTES, TD_SAME_DTYPE},
                {"w", TD_BYTES},
                {"w_scale", TD_FLOATS},
                {"w_zero_point", TD_BYTES},
                {"y_scale", TD_FLOATS},
                {"y_zero_point", TD_BYTES},
                {"B", TD_ONLY(TD_INT32), TD_OPTIONAL}},
     .outputs = {{"y", TD_BYTES}}, .attrs = {TD_CONV_ATTRS}, .expand = expand_quantized_conv},
};
TD_REGISTER_OPS(ops);
