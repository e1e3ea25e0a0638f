/* ONNX Runtime's activations, most of which add a bias first. */
#include "compute/ops/contrib/contrib.h"

enum { X, BIAS };

/* `details` is Gelu's `approximate`. */
static void expand_gelu(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X];
    if (node->input_count > BIAS)
        x = td_add_bias(builder, x, node, BIAS);
    outputs[0] =
        TD_OP_WITH(builder, "Gelu", TD_ATTRS(TD_STRING("approximate", node->op->details)), x);
}

static void expand_quick_gelu(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = TD_OP_WITH(builder, "Swish", node->attrs, node->inputs[X]);
}

/* The second half of the last axis gates the first. */
static void expand_split_gelu(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = td_add_bias(builder, node->inputs[X], node, BIAS);
    const int64_t size = td_last_size(builder, x);
    TD_REQUIRE_SIZES(builder, size % 2 == 0, TD_SIZES(size),
                     "a last axis of size %" PRId64 " cannot be halved", size);
    td_value *gate = td_slice(builder, x, -1, size / 2, size);
    outputs[0] = TD_OP(builder, "GeGLU", gate, td_slice(builder, x, -1, 0, size / 2));
}

static void expand_bias_add(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { SKIP = 2 };
    td_value *x = node->inputs[X];
    td_require_shape(builder, node, SKIP, x->shape);
    outputs[0] = TD_OP(builder, "Add", td_add_bias(builder, x, node, BIAS), node->inputs[SKIP]);
}

/* All axes from `axis` on are one row. The bias has fewer rows than the data. Either each serves a
 * run of the data's rows, which is the inner broadcast, or they all repeat in turn. */
static void expand_bias_softmax(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X], *bias = node->inputs[BIAS];
    const int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), x->shape.rank);
    const int64_t count = td_shape_count(&x->shape), given = td_shape_count(&bias->shape);
    const int64_t row = td_shape_product(&x->shape, axis, x->shape.rank);
    if (count == 0) {
        outputs[0] = x;
        return;
    }
    TD_REQUIRE_SIZES(builder, given > 0 && given % row == 0 && count % given == 0,
                     TD_SIZES(td_shape_sum(&bias->shape), td_shape_sum(&x->shape)),
                     "a bias of the shape %s does not fit data of the shape %s",
                     td_shape_text(&bias->shape).text, td_shape_text(&x->shape).text);
    const int repeated = td_attr_int(node->attrs, "is_inner_broadcast") ? 1 : 0;
    td_shape shape = TD_SHAPE(given / row, given / row, row);
    shape.sizes[repeated] = 1;
    bias = td_reshape(builder, bias, shape);
    shape.sizes[repeated] = count / given;
    td_value *sum = TD_OP(builder, "Add", td_reshape(builder, x, shape), bias);
    outputs[0] = td_reshape(builder, TD_OP(builder, "Softmax", sum), x->shape);
}

#define WITH_BIAS(x, bias, flags)                                                                  \
    {x, TD_FLOATS}, {                                                                              \
        bias, TD_FLOATS, TD_SAME_DTYPE | (flags)                                                   \
    }

static const td_op ops[] = {
    {"com.microsoft.Gelu", TD_UNARY("X", "Y", TD_FLOATS), .expand = expand_gelu, .details = "none"},
    {"com.microsoft.BiasGelu", .inputs = {WITH_BIAS("A", "B", 0)}, .outputs = {{"C"}},
     .expand = expand_gelu, .details = "none"},
    {"com.microsoft.FastGelu", .inputs = {WITH_BIAS("X", "bias", TD_OPTIONAL)}, .outputs = {{"Y"}},
     .expand = expand_gelu, .details = "tanh"},
    {"com.microsoft.QuickGelu", TD_UNARY("X", "Y", TD_FLOATS),
     .attrs = {{TD_FLOAT("alpha", 1.702)}}, .expand = expand_quick_gelu},
    {"com.microsoft.BiasSplitGelu", .inputs = {WITH_BIAS("X", "bias", 0)}, .outputs = {{"Y"}},
     .expand = expand_split_gelu},
    {"com.microsoft.BiasAdd",
     .inputs = {WITH_BIAS("X", "bias", 0), {"skip", TD_FLOATS, TD_SAME_DTYPE}}, .outputs = {{"Y"}},
     .expand = expand_bias_add},
    {"com.microsoft.BiasSoftmax", .inputs = {WITH_BIAS("data", "bias", 0)}, .outputs = {{"output"}},
     .attrs = {{TD_INT("axis", 1)}, {TD_REQUIRED_ATTR("is_inner_broadcast", TD_ATTR_INT), TD_FLAG}},
     .expand = expand_bias_softmax},
};
TD_REGISTER_OPS(ops);
