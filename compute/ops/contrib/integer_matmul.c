/* Products of bytes with a float result, which ONNX Runtime's optimizer fuses from what its dynamic
 * quantizer writes. They expand back into exactly that form, which passes fuse in turn:
 *
 *     Cast(MatMulInteger(a, b, a_zero_point, b_zero_point)) * (a_scale * b_scale) + bias */
#include "compute/ops/contrib/contrib.h"

#define BYTES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))

static void expand_integer_to_float(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { A, B, A_SCALE, B_SCALE, A_ZERO_POINT, B_ZERO_POINT, BIAS };
    td_value *const *in = node->inputs;
    td_value *sums =
        TD_OP(builder, "MatMulInteger", in[A], in[B], in[A_ZERO_POINT], in[B_ZERO_POINT]);
    td_value *scale = TD_OP(builder, "Mul", td_widen_half(builder, in[A_SCALE]),
                            td_widen_half(builder, in[B_SCALE]));
    td_value *y = TD_OP(builder, "Mul", td_cast(builder, sums, scale->dtype), scale);
    TD_REQUIRE_SIZES(builder, td_shape_equal(&y->shape, &sums->shape),
                     TD_SIZES(td_shape_sum(&scale->shape), td_shape_sum(&sums->shape)),
                     "scales of the shape %s do not fit a product of the shape %s",
                     td_shape_text(&scale->shape).text, td_shape_text(&sums->shape).text);
    outputs[0] = td_cast(builder, td_add_bias(builder, y, node, BIAS), in[A_SCALE]->dtype);
}

static void expand_dynamic(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { A, B, B_SCALE, B_ZERO_POINT, BIAS };
    enum { QUANTIZED, SCALE, ZERO_POINT };
    td_value *const *in = node->inputs, *a[3];
    td_emit_many(builder, "DynamicQuantizeLinear", NULL, TD_VALUES(in[A]), a, TD_COUNT_OF(a));
    outputs[0] = TD_OP(builder, "com.microsoft.MatMulIntegerToFloat", a[QUANTIZED], in[B], a[SCALE],
                       in[B_SCALE], a[ZERO_POINT], in[B_ZERO_POINT], in[BIAS]);
}

static const td_op ops[] = {
    {"com.microsoft.MatMulIntegerToFloat",
     .inputs = {{"A", BYTES},
                {"B", BYTES},
                {"a_scale", TD_FLOATS},
                {"b_scale", TD_FLOATS, TD_SAME_DTYPE},
                {"a_zero_point", BYTES, TD_OPTIONAL},
                {"b_zero_point", BYTES, TD_OPTIONAL},
                {"bias", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"Y"}}, .dtype_slot = 2, .expand = expand_integer_to_float},
    {"com.microsoft.DynamicQuantizeMatMul",
     .inputs = {{"A", TD_ONLY(TD_FLOAT32)},
                {"B", BYTES},
                {"b_scale", TD_ONLY(TD_FLOAT32)},
                {"b_zero_point", BYTES, TD_OPTIONAL},
                {"bias", TD_ONLY(TD_FLOAT32), TD_OPTIONAL}},
     .outputs = {{"Y"}}, .expand = expand_dynamic},
};
TD_REGISTER_OPS(ops);
