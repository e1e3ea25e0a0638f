/* The gated linear units, which expand into plain ops. */
#include "compute/ops/common/expansion.h"

/* `details` is the gate's activation, which has the op's attributes. */
static void expand_gated(td_builder *builder, const td_node *node, td_value **outputs) {
    td_require_shape(builder, node, 1, node->inputs[0]->shape);
    td_dtype dtype = node->inputs[0]->dtype, working = td_working_dtype(dtype);
    td_value *gate = TD_OP_WITH(builder, node->op->details, node->attrs,
                                td_cast(builder, node->inputs[0], working));
    td_value *y = TD_OP(builder, "Mul", gate, td_cast(builder, node->inputs[1], working));
    outputs[0] = td_cast(builder, y, dtype);
}

static const td_op ops[] = {
    {"SwiGLU", .inputs = {{"A", TD_FLOATS}, {"B", TD_FLOATS, TD_SAME_DTYPE}}, .outputs = {{"Y"}},
     .attrs = {{TD_FLOAT("alpha", 1)}}, .expand = expand_gated, .details = "Swish"},
    {"GeGLU", .inputs = {{"A", TD_FLOATS}, {"B", TD_FLOATS, TD_SAME_DTYPE}}, .outputs = {{"Y"}},
     .attrs = {{TD_STRING("approximate", "none"), .choices = "none|tanh"}}, .expand = expand_gated,
     .details = "Gelu"},
};
TD_REGISTER_OPS(ops);
