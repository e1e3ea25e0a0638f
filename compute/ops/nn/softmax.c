/* Softmax, LogSoftmax and Hardmax. Along a last axis the first two become SoftmaxRows and
 * LogSoftmaxRows, which have kernels. Otherwise they expand into reductions. */
#include "compute/ops/math/reduce.h"

static td_status shape_along_axis(td_call *call) {
    int axis;
    TD_TRY(td_axis_resolve(td_attr_int(call->attrs, "axis"), td_input(call, 0)->shape.rank, &axis,
                           call->error));
    return td_shape_like_input(call);
}

static td_value *softmax_by_reductions(td_builder *b, td_value *x, int axis, bool logarithm) {
    td_value *largest = TD_OP(b, "StopGradient", td_reduce(b, TD_REDUCE_MAX, x, axis, axis + 1));
    td_value *shifted = TD_OP(b, "Sub", x, largest), *exponentials = TD_OP(b, "Exp", shifted);
    td_value *sum = td_reduce(b, TD_REDUCE_SUM, exponentials, axis, axis + 1);
    return logarithm ? TD_OP(b, "Sub", shifted, TD_OP(b, "Log", sum))
                     : TD_OP(b, "Div", exponentials, sum);
}

static void expand_softmax(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    int axis = td_build_axis(b, td_attr_int(node->attrs, "axis"), x->shape.rank);
    bool logarithm = td_node_is(node, "LogSoftmax");
    if (axis == x->shape.rank - 1 && x->shape.sizes[axis] <= TD_MAX_ROW)
        outputs[0] = TD_OP(b, logarithm ? "LogSoftmaxRows" : "SoftmaxRows", x);
    else
        outputs[0] =
            td_cast(b, softmax_by_reductions(b, td_widen_half(b, x), axis, logarithm), x->dtype);
}

static void expand_hardmax(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    int axis = td_build_axis(b, td_attr_int(node->attrs, "axis"), x->shape.rank);
    td_value *chosen = td_position_of(b, TD_REDUCE_MAX, x, axis, false);
    outputs[0] =
        td_cast(b, TD_OP(b, "Equal", td_positions(b, x, axis, TD_INT64), chosen), x->dtype);
}

TD_UNARY_GRADIENT(softmax_gradient, TD_OP(b, "SoftmaxGradient", dy, y))
TD_UNARY_GRADIENT(log_softmax_gradient,
                  TD_OP(b, "Sub", dy,
                        TD_OP(b, "Mul", TD_OP(b, "Exp", y),
                              td_reduce(b, TD_REDUCE_SUM, dy, y->shape.rank - 1, y->shape.rank))))

#define ALONG_AXIS                                                                                 \
    TD_UNARY("input", "output", TD_FLOATS), .attrs = {{TD_INT("axis", -1)}},                       \
                                            .shape = shape_along_axis
#define ROWS TD_UNARY("X", "Y", TD_FLOATS), .flags = TD_OP_INTERNAL, .shape = td_shape_like_input

static const td_op ops[] = {
    {"Softmax", ALONG_AXIS, .expand = expand_softmax},
    {"LogSoftmax", ALONG_AXIS, .expand = expand_softmax},
    {"Hardmax", ALONG_AXIS, .expand = expand_hardmax, .flags = TD_OP_ZERO_GRADIENT},
    {"SoftmaxRows", ROWS, .gradient = softmax_gradient},
    {"LogSoftmaxRows", ROWS, .gradient = log_softmax_gradient},
    {"SoftmaxGradient", TD_BINARY("dY", "Y", "dX", TD_FLOATS), .flags = TD_OP_INTERNAL,
     .shape = td_shape_like_input},
};
TD_REGISTER_OPS(ops);
