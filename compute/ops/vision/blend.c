/* The two internal ops that all interpolation expands into, each the other's adjoint. Along `axis`,
 * with tables of the shape [n, taps], whose indices they trust:
 *
 *   Blend(x, indices, weights)         y[i] is the sum over t of weights[i, t] * x[indices[i, t]]
 *   Spread(x, indices, weights; size)  weights[i, t] * x[i] is added to y[indices[i, t]] */
#include "compute/core/call.h"
#include "compute/graph/builder/builder.h"

static td_status blend_shape(td_call *call) {
    td_shape shape = td_input(call, 0)->shape;
    const td_attr *size = td_attr_find(call->attrs, "size");
    shape.sizes[td_attr_int(call->attrs, "axis")] =
        size ? size->integer : td_input(call, 1)->shape.sizes[0];
    td_set_output(call, 0, td_input(call, 0)->dtype, &shape);
    return TD_OK;
}

/* [all before, size, 1, all after] */
static td_value *around(td_builder *builder, td_value *x, int axis) {
    const td_shape *shape = &x->shape;
    return td_reshape(builder, x,
                      TD_SHAPE(td_shape_product(shape, 0, axis), shape->sizes[axis], 1,
                               td_shape_product(shape, axis + 1, shape->rank)));
}

static void blend_gradient(td_builder *builder, const td_node *node, td_value *const *gradients,
                           td_value **input_gradients) {
    td_value *x = node->inputs[0], *indices = node->inputs[1], *weights = node->inputs[2];
    int axis = (int)td_attr_int(node->attrs, "axis");
    input_gradients[0] = TD_OP_WITH(
        builder, "Spread", TD_ATTRS(TD_INT("axis", axis), TD_INT("size", x->shape.sizes[axis])),
        gradients[0], indices, weights);

    td_value *dy = around(builder, gradients[0], axis);
    td_shape taps = dy->shape;
    taps.sizes[2] = indices->shape.sizes[1];
    td_value *read = TD_OP_WITH(builder, "Gather", TD_ATTRS(TD_INT("axis", 1)),
                                around(builder, x, axis), indices);
    td_value *products = TD_OP(builder, "Mul", td_reshape(builder, read, taps), dy);
    input_gradients[2] = TD_OP_WITH(builder, "ReduceSum", TD_ATTRS(TD_INT("keepdims", 0)), products,
                                    TD_INT_LIST(builder, 0, 3));
}

#define BLEND_INPUTS                                                                               \
    {"x", TD_FLOATS}, {"indices", TD_ONLY(TD_INT64)}, {                                            \
        "weights", TD_FLOATS, TD_SAME_DTYPE                                                        \
    }

static const td_op ops[] = {
    {"Blend", .inputs = {BLEND_INPUTS}, .outputs = {{"y"}},
     .attrs = {{TD_REQUIRED_ATTR("axis", TD_ATTR_INT)}}, .flags = TD_OP_INTERNAL,
     .shape = blend_shape, .gradient = blend_gradient},
    {"Spread", .inputs = {BLEND_INPUTS}, .outputs = {{"y"}},
     .attrs = {{TD_REQUIRED_ATTR("axis", TD_ATTR_INT)}, {TD_REQUIRED_ATTR("size", TD_ATTR_INT)}},
     .flags = TD_OP_INTERNAL, .shape = blend_shape},
};
TD_REGISTER_OPS(ops);
