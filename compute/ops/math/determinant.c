/* Det. Its derivative with respect to each element is that element's cofactor. */
#include "compute/core/call.h"
#include "compute/ops/common/expansion.h"

static td_status determinant_shape(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    td_shape shape = x->shape;
    if (shape.rank < 2)
        return TD_REFUSE(call, "X has rank %d and needs at least rank 2", shape.rank);
    shape.rank -= 2;
    if (shape.sizes[shape.rank] != shape.sizes[shape.rank + 1])
        return TD_REFUSE_SIZES(call, TD_SIZES(shape.sizes[shape.rank], shape.sizes[shape.rank + 1]),
                               "a matrix of %" PRId64 " by %" PRId64 " is not square",
                               shape.sizes[shape.rank], shape.sizes[shape.rank + 1]);
    td_set_output(call, 0, x->dtype, &shape);
    return TD_OK;
}

static void determinant_gradient(td_builder *builder, const td_node *node,
                                 td_value *const *gradients, td_value **input_gradients) {
    input_gradients[0] =
        TD_OP(builder, "Mul", TD_OP(builder, "Cofactors", node->inputs[0]),
              TD_OP(builder, "Unsqueeze", gradients[0], TD_INT_LIST(builder, -2, -1)));
}

static const td_op ops[] = {
    {"Det", .inputs = {{"X", TD_FLOATS}}, .outputs = {{"Y"}}, .shape = determinant_shape,
     .gradient = determinant_gradient},
    {"Cofactors", .inputs = {{"X", TD_FLOATS}}, .outputs = {{"Y"}}, .flags = TD_OP_INTERNAL,
     .shape = td_shape_like_input},
};
TD_REGISTER_OPS(ops);
