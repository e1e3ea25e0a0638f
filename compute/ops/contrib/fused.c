/* Products and convolutions into which ONNX Runtime's optimizer has fused the ops around them. They
 * expand into those ops again, and passes fold the transposes into strides, and the scale, the
 * residual and the activation into an epilogue. */
#include "compute/core/schema.h"
#include "compute/ops/contrib/contrib.h"
#include "compute/ops/vision/window.h"

enum { A, B, C };

/* ---- Activations, which an attribute names ---- */

#define ACTIVATIONS "|Relu|Tanh|Sigmoid|HardSwish|Softplus|Softsign|"

static td_status refuse_activation(const td_node *node, const char *known, td_error *error) {
    const char *name = td_attr_string(node->attrs, "activation");
    if (td_is_one_of(name, known))
        return TD_OK;
    return TD_FAIL(error, TD_UNSUPPORTED, "the activation '%s' is not supported", name);
}

static td_status check_gemm(const td_node *node, td_error *error) {
    return refuse_activation(node, ACTIVATIONS "LeakyRelu|HardSigmoid|Elu|Selu|ThresholdedRelu",
                             error);
}

static td_status check_conv(const td_node *node, td_error *error) {
    return refuse_activation(node, ACTIVATIONS "LeakyRelu|HardSigmoid|Clip", error);
}

/* The attribute `from`, if present, under another name. */
static td_attr renamed(const td_node *node, const char *from, const char *to) {
    const td_attr *given = td_attr_get(node->attrs, from);
    td_attr attr = given ? *given : (td_attr){0};
    attr.name = to;
    return attr;
}

static td_value *activate_gemm(td_builder *builder, const td_node *node, td_value *y) {
    const char *name = td_attr_string(node->attrs, "activation");
    const td_attr *attrs = TD_ATTRS(renamed(node, "activation_alpha", "alpha"),
                                    renamed(node, "activation_beta", "beta"),
                                    renamed(node, "activation_gamma", "gamma"));
    return *name ? TD_OP_WITH(builder, name, attrs, y) : y;
}

static td_value *activate_conv(td_builder *builder, const td_node *node, td_value *y) {
    const char *name = td_attr_string(node->attrs, "activation");
    const td_floats given = td_attr_floats(node->attrs, "activation_params");
    const size_t needed =
        td_is_one_of(name, "Clip|HardSigmoid") ? 2 : td_is_one_of(name, "LeakyRelu");
    TD_REQUIRE(builder, given.count == needed,
               "the activation '%s' takes %zu activation_params, but there are %zu", name, needed,
               given.count);
    if (td_is_one_of(name, "Clip"))
        return td_clip(builder, y, given.items[0], given.items[1]);
    td_attr attrs[3] = {0};
    for (size_t i = 0; i < needed; i++)
        attrs[i] = (td_attr)TD_FLOAT(i == 0 ? "alpha" : "beta", given.items[i]);
    return *name ? TD_OP_WITH(builder, name, attrs, y) : y;
}

/* ---- Products ---- */

/* `batch_flag` moves the first axis to the place of the rows. Then `flag` swaps the last two. */
static td_value *transposed(td_builder *builder, const td_node *node, int position,
                            const char *flag, const char *batch_flag) {
    td_value *x = node->inputs[position];
    const int last = x->shape.rank - 1;
    if (td_attr_int_or(node->attrs, batch_flag, 0)) {
        TD_REQUIRE(builder, last >= 2, "%s needs an operand of rank 3 or more", batch_flag);
        x = td_move_axis(builder, x, 0, last - 1);
    }
    return td_attr_int(node->attrs, flag) && last >= 1 ? td_move_axis(builder, x, last, last - 1)
                                                       : x;
}

static void expand_matmul(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *a = transposed(builder, node, A, "transA", "transBatchA");
    td_value *b = transposed(builder, node, B, "transB", "transBatchB");
    outputs[0] =
        td_times(builder, TD_OP(builder, "MatMul", a, b), td_attr_float(node->attrs, "alpha"));
}

static void expand_gemm(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_attr *attrs = td_attrs_without(
        builder, node, "activation|activation_alpha|activation_beta|activation_gamma");
    td_require_rank(builder, node, A, 2);
    td_value *y = td_emit(builder, "Gemm", attrs, node->inputs, node->input_count);
    outputs[0] = activate_gemm(builder, node, y);
}

static void expand_gemm_fast_gelu(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *y = TD_OP(builder, "MatMul", node->inputs[A], node->inputs[B]);
    outputs[0] = TD_OP(builder, "com.microsoft.FastGelu", y, node->inputs[C]);
}

/* ---- Convolutions ---- */

enum { X, W, BIAS, Z };

static void expand_conv(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    const td_attr *attrs = td_attrs_without(builder, node, "activation|activation_params");
    td_value *y = TD_OP_WITH(builder, "Conv", attrs, in[X], in[W], in[BIAS]);
    td_require_shape(builder, node, Z, y->shape);
    outputs[0] = activate_conv(builder, node, in[Z] ? TD_OP(builder, "Add", y, in[Z]) : y);
}

/* The filter has its channels last too. */
static void expand_channels_last_conv(td_builder *builder, const td_node *node,
                                      td_value **outputs) {
    td_value *const *in = node->inputs;
    td_require_rank(builder, node, X, 4);
    td_require_rank(builder, node, W, 4);
    td_value *x = td_channels_first(builder, in[X]), *filter = td_channels_first(builder, in[W]);
    outputs[0] =
        td_channels_last(builder, TD_OP_WITH(builder, "Conv", node->attrs, x, filter, in[BIAS]));
}

// clang-format off
#define OPERANDS(first, second) {first, TD_FLOATS}, {second, TD_FLOATS, TD_SAME_DTYPE}
#define OPTIONAL(name) {name, TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE}
#define PRODUCT_ATTRS {TD_FLOAT("alpha", 1)}, {TD_INT("transA", 0)}, {TD_INT("transB", 0)}
#define CONV_ATTRS                                                                                 \
    TD_PUBLIC_WINDOW_ATTRS, {TD_INT("group", 1), .range = TD_POSITIVE},                            \
    {TD_OPTIONAL_ATTR("kernel_shape", TD_ATTR_INTS), TD_POSITIVE}
// clang-format on

static const td_op ops[] = {
    {"com.microsoft.FusedMatMul", .inputs = {OPERANDS("A", "B")}, .outputs = {{"Y"}},
     .attrs = {PRODUCT_ATTRS, {TD_INT("transBatchA", 0)}, {TD_INT("transBatchB", 0)}},
     .expand = expand_matmul},
    {"com.microsoft.TransposeMatMul", .inputs = {OPERANDS("A", "B")}, .outputs = {{"Y"}},
     .attrs = {PRODUCT_ATTRS}, .expand = expand_matmul},
    {"com.microsoft.FusedGemm", .inputs = {OPERANDS("A", "B"), OPTIONAL("C")}, .outputs = {{"Y"}},
     .attrs = {PRODUCT_ATTRS,
               {TD_FLOAT("beta", 1)},
               {TD_STRING("activation", "")},
               {TD_OPTIONAL_ATTR("activation_alpha", TD_ATTR_FLOAT)},
               {TD_OPTIONAL_ATTR("activation_beta", TD_ATTR_FLOAT)},
               {TD_OPTIONAL_ATTR("activation_gamma", TD_ATTR_FLOAT)}},
     .check = check_gemm, .expand = expand_gemm},
    {"com.microsoft.GemmFastGelu", .inputs = {OPERANDS("X", "W"), OPTIONAL("bias")},
     .outputs = {{"Y"}}, .expand = expand_gemm_fast_gelu},
    {"com.microsoft.FusedConv", .inputs = {OPERANDS("X", "W"), OPTIONAL("B"), OPTIONAL("Z")},
     .outputs = {{"Y"}},
     .attrs = {CONV_ATTRS,
               {TD_STRING("activation", "")},
               {TD_OPTIONAL_ATTR("activation_params", TD_ATTR_FLOATS)}},
     .check = check_conv, .expand = expand_conv},
    {"com.microsoft.NhwcConv", .inputs = {OPERANDS("X", "W"), OPTIONAL("B")}, .outputs = {{"Y"}},
     .attrs = {CONV_ATTRS}, .expand = expand_channels_last_conv},
};
TD_REGISTER_OPS(ops);
