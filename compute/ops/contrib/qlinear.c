/* The ops that static quantization writes in the QOperator format. A quantized operand is three
 * inputs in a row: its bytes, its scale and its zero point. Each op expands into the QDQ format,
 *
 *     QuantizeLinear(FloatOp(DequantizeLinear(x), ...), y_scale, y_zero_point)
 *
 * so that the passes that fuse into integer kernels need to know only that one. */
#include "compute/ops/contrib/contrib.h"
#include "compute/ops/vision/window.h"

#define BYTES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))
#define CODES (TD_NIBBLES | BYTES | TD_ONLY(TD_INT16) | TD_ONLY(TD_UINT16))

/* The operand whose bytes are the input at `position`. */
static td_value *dequantized(td_builder *builder, const td_node *node, int position) {
    return TD_OP(builder, "DequantizeLinear", node->inputs[position],
                 td_scalar_input(builder, node, position + 1),
                 td_scalar_input(builder, node, position + 2));
}

/* `y` by the scale at `position` and the zero point after it. Without a zero point, the result has
 * the dtype of the first input. */
static td_value *quantized(td_builder *builder, const td_node *node, td_value *y, int position) {
    td_value *zero_point = td_scalar_input(builder, node, position + 1);
    return TD_OP(builder, "QuantizeLinear", y, td_scalar_input(builder, node, position),
                 zero_point ? zero_point : td_scalar(builder, node->inputs[0]->dtype, 0));
}

/* ---- Ops of one operand. Their `details` is the float op. ---- */

enum { X, Y_SCALE = 3 };

static void expand_unary(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *y =
        TD_OP_WITH(builder, node->op->details, node->attrs, dequantized(builder, node, X));
    outputs[0] = quantized(builder, node, y, Y_SCALE);
}

static void expand_pool(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = td_from_node_layout(builder, node, dequantized(builder, node, X));
    td_value *y =
        TD_OP_WITH(builder, node->op->details, td_attrs_without(builder, node, "channels_last"), x);
    outputs[0] = quantized(builder, node, td_to_node_layout(builder, node, y), Y_SCALE);
}

/* Before opset 13, Softmax treated all axes from `axis` on as one. */
static void expand_softmax(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = dequantized(builder, node, X);
    const td_shape shape = x->shape;
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), shape.rank);
    if (td_attr_int(node->attrs, "opset") < 13) {
        td_shape merged = shape;
        merged.rank = axis + 1;
        merged.sizes[axis] = td_shape_product(&shape, axis, shape.rank);
        x = td_reshape(builder, x, merged);
    }
    td_value *y = TD_OP_WITH(builder, "Softmax", TD_ATTRS(TD_INT("axis", axis)), x);
    outputs[0] = quantized(builder, node, td_reshape(builder, y, shape), Y_SCALE);
}

static void expand_reduce_mean(td_builder *builder, const td_node *node, td_value **outputs) {
    td_ints axes = td_attr_ints(node->attrs, "axes");
    td_value *y =
        TD_OP_WITH(builder, "ReduceMean", td_attrs_without(builder, node, "axes"),
                   dequantized(builder, node, X), td_int_list(builder, axes.items, axes.count));
    outputs[0] = quantized(builder, node, y, Y_SCALE);
}

/* ---- Ops of several operands ---- */

static void expand_binary(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { A, B = 3, C_SCALE = 6 };
    td_value *a = dequantized(builder, node, A), *b = dequantized(builder, node, B);
    outputs[0] = quantized(builder, node, TD_OP(builder, node->op->details, a, b), C_SCALE);
}

static void expand_where(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { CONDITION, IF_TRUE, IF_FALSE = 4, Z_SCALE = 7 };
    td_value *x = dequantized(builder, node, IF_TRUE), *y = dequantized(builder, node, IF_FALSE);
    td_value *z = TD_OP(builder, "Where", node->inputs[CONDITION], x, y);
    outputs[0] = quantized(builder, node, z, Z_SCALE);
}

static void expand_concat(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { RESULT_SCALE, FIRST_PART = 2 };
    size_t rest = node->input_count - FIRST_PART, count = rest / 3;
    TD_REQUIRE(builder, rest % 3 == 0,
               "each part needs a tensor, a scale and a zero point, but there are %zu inputs",
               rest);
    td_value **parts = td_build_alloc(builder, count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++)
        parts[i] = dequantized(builder, node, FIRST_PART + (3 * (int)i));
    td_value *y = td_emit(builder, "Concat", node->attrs, parts, count);
    outputs[0] = quantized(builder, node, y, RESULT_SCALE);
}

/* C is added to the integer sums. So its scale is the product of the other two, and alpha applies
 * to it as well. Without a zero point the result stays a float, though its scale divides it. */
static void expand_gemm(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { A, A_SCALE, B = 3, B_SCALE, B_ZERO_POINT, C, RESULT_SCALE, RESULT_ZERO_POINT };
    td_value *const *in = node->inputs;
    td_require_rank(builder, node, A, 2);
    td_require_rank(builder, node, B, 2);
    TD_REQUIRE(builder, in[RESULT_SCALE] || !in[RESULT_ZERO_POINT], "Y_zero_point needs Y_scale");
    int64_t columns_axis = td_attr_int(node->attrs, "transB") ? 0 : 1;
    td_value *a = dequantized(builder, node, A), *c = NULL;
    td_value *b = TD_OP_WITH(builder, "DequantizeLinear", TD_ATTRS(TD_INT("axis", columns_axis)),
                             in[B], in[B_SCALE], in[B_ZERO_POINT]);
    if (in[C]) {
        td_value *scale =
            TD_OP(builder, "Mul", td_scalar_input(builder, node, A_SCALE), in[B_SCALE]);
        c = TD_OP_WITH(builder, "DequantizeLinear", TD_ATTRS(TD_INT("axis", -1)),
                       td_broadcast_to(builder, in[C], scale->shape), scale);
    }
    double alpha = td_attr_float(node->attrs, "alpha");
    const td_attr *attrs = TD_ATTRS(TD_FLOAT("alpha", alpha), TD_FLOAT("beta", alpha),
                                    TD_INT("transA", td_attr_int(node->attrs, "transA")),
                                    TD_INT("transB", td_attr_int(node->attrs, "transB")));
    td_value *y = TD_OP_WITH(builder, "Gemm", attrs, a, b, c);
    if (in[RESULT_ZERO_POINT])
        y = quantized(builder, node, y, RESULT_SCALE);
    else if (in[RESULT_SCALE])
        y = TD_OP(builder, "Div", y, td_scalar_input(builder, node, RESULT_SCALE));
    outputs[0] = y;
}

/* ---- Ops that the standard has too ---- */

static void expand_standard(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = td_emit(builder, node->op->details, node->attrs, node->inputs, node->input_count);
}

static void expand_conv(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *inputs[TD_MAX_SLOTS] = {td_from_node_layout(builder, node, node->inputs[X])};
    for (size_t i = 1; i < node->input_count; i++)
        inputs[i] = node->inputs[i];
    td_value *y = td_emit(builder, "QLinearConv", td_attrs_without(builder, node, "channels_last"),
                          inputs, node->input_count);
    outputs[0] = td_to_node_layout(builder, node, y);
}

static void expand_max_pool(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X];
    TD_REQUIRE(builder, x->shape.rank >= 3, "x has rank %d and needs rank 3 or more",
               x->shape.rank);
    td_value *y = TD_OP_WITH(builder, "MaxPool", node->attrs, td_channels_first(builder, x));
    outputs[0] = td_channels_last(builder, y);
}

// clang-format off
#define PARAMETERS(name, zero_point_flags)                                                         \
    {name "_scale", TD_ONLY(TD_FLOAT32)}, {name "_zero_point", BYTES, zero_point_flags}
#define OPERAND(name, zero_point_flags) {name, BYTES}, PARAMETERS(name, zero_point_flags)
#define OPTIONAL (TD_OPTIONAL | TD_SAME_DTYPE)
#define UNARY(x, y) .inputs = {OPERAND(x, OPTIONAL), PARAMETERS(y, OPTIONAL)}, .outputs = {{y, BYTES}}
#define BINARY                                                                                     \
    .inputs = {OPERAND("A", OPTIONAL), OPERAND("B", OPTIONAL), PARAMETERS("C", OPTIONAL)},         \
    .outputs = {{"C", BYTES}}
#define CHANNELS_LAST {TD_INT("channels_last", 0), .range = TD_FLAG}
#define POOL_ATTRS                                                                                 \
    TD_PUBLIC_WINDOW_ATTRS, {TD_REQUIRED_ATTR("kernel_shape", TD_ATTR_INTS), TD_POSITIVE},         \
    {TD_INT("ceil_mode", 0), .range = TD_FLAG}
// clang-format on

static const td_op ops[] = {
    {"com.microsoft.QLinearSigmoid", UNARY("X", "Y"), .expand = expand_unary, .details = "Sigmoid"},
    {"com.microsoft.QLinearLeakyRelu", UNARY("X", "Y"), .attrs = {{TD_FLOAT("alpha", 0.01)}},
     .expand = expand_unary, .details = "LeakyRelu"},
    {"com.microsoft.QLinearAveragePool", UNARY("X", "Y"),
     .attrs = {POOL_ATTRS, {TD_INT("count_include_pad", 0), .range = TD_FLAG}, CHANNELS_LAST},
     .expand = expand_pool, .details = "AveragePool"},
    {"com.microsoft.QLinearGlobalAveragePool", UNARY("X", "Y"), .attrs = {CHANNELS_LAST},
     .expand = expand_pool, .details = "GlobalAveragePool"},
    {"com.microsoft.QLinearSoftmax", UNARY("X", "Y"),
     .attrs = {{TD_INT("axis", -1)}, {TD_REQUIRED_ATTR("opset", TD_ATTR_INT)}},
     .expand = expand_softmax},
    {"com.microsoft.QLinearReduceMean", UNARY("data", "reduced"),
     .attrs = {{TD_REQUIRED_ATTR("axes", TD_ATTR_INTS)},
               {TD_REQUIRED_ATTR("keepdims", TD_ATTR_INT), TD_FLAG}},
     .expand = expand_reduce_mean},

    {"com.microsoft.QLinearAdd", BINARY, .expand = expand_binary, .details = "Add"},
    {"com.microsoft.QLinearMul", BINARY, .expand = expand_binary, .details = "Mul"},
    {"com.microsoft.QLinearWhere",
     .inputs =
         {{"condition", TD_ONLY(TD_BOOL)}, OPERAND("X", 0), OPERAND("Y", 0), PARAMETERS("Z", 0)},
     .outputs = {{"Z", BYTES}}, .expand = expand_where},
    {"com.microsoft.QLinearConcat",
     .inputs = {PARAMETERS("Y", 0), {"inputs", BYTES | TD_ONLY(TD_FLOAT32), TD_VARIADIC}},
     .outputs = {{"Y", BYTES}}, .attrs = {{TD_REQUIRED_ATTR("axis", TD_ATTR_INT)}},
     .expand = expand_concat},
    {"com.microsoft.QGemm",
     .inputs = {OPERAND("A", 0),
                OPERAND("B", 0),
                {"C", TD_ONLY(TD_INT32), TD_OPTIONAL},
                {"Y_scale", TD_ONLY(TD_FLOAT32), TD_OPTIONAL},
                {"Y_zero_point", BYTES, TD_OPTIONAL}},
     .outputs = {{"Y"}},
     .attrs = {{TD_FLOAT("alpha", 1)}, {TD_INT("transA", 0)}, {TD_INT("transB", 0)}},
     .expand = expand_gemm},

    {"com.microsoft.QuantizeLinear",
     .inputs = {{"x", TD_FLOATS},
                {"y_scale", TD_FLOATS, TD_SAME_DTYPE},
                {"y_zero_point", CODES, TD_OPTIONAL}},
     .outputs = {{"y", CODES}}, .attrs = {{TD_INT("axis", 1)}}, .expand = expand_standard,
     .details = "QuantizeLinear"},
    {"com.microsoft.DequantizeLinear",
     .inputs = {{"x", CODES | TD_ONLY(TD_INT32)},
                {"x_scale", TD_FLOATS},
                {"x_zero_point", 0, OPTIONAL}},
     .outputs = {{"y"}}, .attrs = {{TD_INT("axis", 1)}}, .expand = expand_standard,
     .details = "DequantizeLinear"},
    {"com.microsoft.QLinearConv",
     .inputs = {OPERAND("x", TD_SAME_DTYPE),
                OPERAND("w", 0),
                PARAMETERS("y", 0),
                {"B", TD_ONLY(TD_INT32), TD_OPTIONAL}},
     .outputs = {{"y", BYTES}},
     .attrs = {TD_PUBLIC_WINDOW_ATTRS,
               {TD_INT("group", 1), .range = TD_POSITIVE},
               {TD_OPTIONAL_ATTR("kernel_shape", TD_ATTR_INTS), TD_POSITIVE},
               CHANNELS_LAST},
     .expand = expand_conv},
    {"com.microsoft.NhwcMaxPool", .inputs = {{"x", BYTES}}, .outputs = {{"y", BYTES}},
     .attrs = {POOL_ATTRS}, .expand = expand_max_pool},
};
TD_REGISTER_OPS(ops);
