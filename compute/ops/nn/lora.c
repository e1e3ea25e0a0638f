/* Lora, the side branch that a low-rank adapter adds to a frozen product Y of X:
 *
 *     Y + scale * X @ A' @ B'
 *
 * It is an op, rather than its four nodes, so that adapters can be found again in any graph. */
#include "compute/core/call.h"
#include "compute/ops/common/expansion.h"

enum { Y, X, A, B };

/* A Transpose of so small a matrix would be folded, and each plan would hold the copy. */
static td_value *times_transpose(td_builder *builder, td_value *x, td_value *matrix) {
    td_shape shape = x->shape;
    const int last = shape.rank - 1;
    x = td_reshape(builder, x, TD_SHAPE(td_shape_product(&shape, 0, last), shape.sizes[last]));
    shape.sizes[last] = matrix->shape.sizes[0];
    return td_reshape(builder,
                      TD_OP_WITH(builder, "Gemm", TD_ATTRS(TD_INT("transB", 1)), x, matrix), shape);
}

static void expand_lora(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    TD_REQUIRE(builder, in[X]->shape.rank > 0, "X is a scalar, but must have an axis of inputs");
    td_require_rank(builder, node, A, 2);
    td_require_rank(builder, node, B, 2);
    td_value *narrow = times_transpose(builder, td_cast(builder, in[X], in[A]->dtype), in[A]);
    narrow = td_times(builder, narrow, td_attr_float(node->attrs, "scale"));
    td_value *change = times_transpose(builder, narrow, in[B]);
    td_require_shape(builder, node, Y, change->shape);
    td_value *sum = TD_OP(builder, "Add", td_cast(builder, in[Y], change->dtype), change);
    outputs[0] = td_cast(builder, sum, in[Y]->dtype);
}

static const td_op ops[] = {
    {"Lora",
     .inputs =
         {{"Y", TD_FLOATS, TD_KEEPS_ROWS}, {"X", TD_FLOATS}, {"A", TD_FLOATS}, {"B", TD_FLOATS}},
     .outputs = {{"Z"}}, .attrs = {{TD_FLOAT("scale", 1)}}, .shape = td_shape_like_input,
     .expand = expand_lora},
};
TD_REGISTER_OPS(ops);
