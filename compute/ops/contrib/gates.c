/* The gates around the linear attention and the experts of a hybrid decoder, such as Qwen3.5. */
#include "compute/ops/contrib/contrib.h"

/* decay = decay_scale * Softplus(a + dt_bias), and beta = Sigmoid(b). */
static void expand_attention_gate(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { A, DT_BIAS, DECAY_SCALE, B };
    enum { DECAY, BETA };
    td_value *const *in = node->inputs;
    td_require_shape(builder, node, DECAY_SCALE, TD_SHAPE(td_last_size(builder, in[A])));
    td_require_shape(builder, node, B, in[A]->shape);
    td_value *sum = td_add_bias(builder, td_widen_half(builder, in[A]), node, DT_BIAS);
    td_value *decay = TD_OP(builder, "Mul", TD_OP(builder, "Softplus", sum),
                            td_cast(builder, in[DECAY_SCALE], sum->dtype));
    outputs[DECAY] = td_cast(builder, decay, in[A]->dtype);
    if (!td_wants_output(node, BETA))
        return;
    TD_REQUIRE(builder, in[B], "the output beta needs the input b");
    outputs[BETA] = TD_OP(builder, "Sigmoid", in[B]);
}

/* The last axis holds heads side by side. Each is as wide as the scale, and has its own norm. */
static void expand_gated_norm(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { X, SCALE, GATE };
    td_value *const *in = node->inputs;
    td_require_rank(builder, node, SCALE, 1);
    td_require_shape(builder, node, GATE, in[X]->shape);
    const int64_t hidden = td_last_size(builder, in[X]), width = in[SCALE]->shape.sizes[0];
    TD_REQUIRE_SIZES(builder, width > 0 && hidden % width == 0, TD_SIZES(hidden, width),
                     "a last axis of size %" PRId64 " cannot be split into heads of %" PRId64,
                     hidden, width);
    td_value *heads = td_reshape(builder, td_widen_half(builder, in[X]),
                                 TD_SHAPE(td_shape_count(&in[X]->shape) / width, width));
    const td_attr *attrs = td_attrs_without(builder, node, "activation");
    td_value *y =
        TD_OP_WITH(builder, "RMSNormalization", attrs, heads, td_widen_half(builder, in[SCALE]));
    const char *activation = td_attr_is(node->attrs, "activation", "sigmoid") ? "Sigmoid" : "Swish";
    td_value *gate = TD_OP(builder, activation, td_widen_half(builder, in[GATE]));
    y = TD_OP(builder, "Mul", td_reshape(builder, y, in[X]->shape), gate);
    outputs[0] = td_cast(builder, y, in[X]->dtype);
}

/* X + Y * gate, where the gate has one number for each row. */
static void expand_gated_add(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { X, Y, GATE };
    td_value *const *in = node->inputs;
    td_shape shape = in[X]->shape;
    TD_REQUIRE(builder, shape.rank > 0, "X is a scalar, but must have rows");
    td_require_shape(builder, node, Y, shape);
    shape.sizes[shape.rank - 1] = 1;
    td_require_shape(builder, node, GATE, shape);
    outputs[0] = TD_OP(builder, "Add", in[X], TD_OP(builder, "Mul", in[Y], in[GATE]));
}

#define FLOATS(name, flags)                                                                        \
    { name, TD_FLOATS, TD_SAME_DTYPE | (flags) }

static const td_op ops[] = {
    {"com.microsoft.LinearAttentionGate",
     .inputs = {{"a", TD_FLOATS},
                {"dt_bias", TD_FLOATS},
                {"decay_scale", TD_FLOATS},
                FLOATS("b", TD_OPTIONAL)},
     .outputs = {{"decay"}, {"beta", 0, TD_OPTIONAL}}, .expand = expand_attention_gate},
    {"com.microsoft.GatedRMSNorm",
     .inputs = {{"X", TD_FLOATS}, FLOATS("scale", 0), FLOATS("gate", 0)}, .outputs = {{"Y"}},
     .attrs = {{TD_STRING("activation", "silu"), .choices = "silu|swish|sigmoid"},
               {TD_FLOAT("epsilon", 1e-5)}},
     .expand = expand_gated_norm},
    {"com.microsoft.GatedAdd",
     .inputs =
         {{"X", TD_FLOATS}, FLOATS("Y", 0), FLOATS("gate", 0), FLOATS("gate_weight", TD_OPTIONAL)},
     .outputs = {{"output"}}, .expand = expand_gated_add, TD_LACKS("gate_weight")},
};
TD_REGISTER_OPS(ops);
