/* Running totals along an axis: all are expanded into the one internal op `Accumulate`. */
#include "compute/ops/math/reduce.h"

td_value *td_accumulate_along(td_builder *builder, td_reduction kind, td_value *x, int axis,
                              bool exclusive, bool reverse) {
    return TD_OP_WITH(builder, "Accumulate",
                      TD_ATTRS(TD_STRING("kind", td_reduction_name(kind)), TD_INT("axis", axis),
                               TD_INT("exclusive", exclusive), TD_INT("reverse", reverse)),
                      x);
}

/* Accumulates in the direction opposite to the node's: for each input, over the outputs that it
 * contributed to. */
static td_value *accumulate_backwards(td_builder *b, const td_node *node, td_reduction kind,
                                      td_value *x) {
    return td_accumulate_along(b, kind, x, (int)td_attr_int(node->attrs, "axis"),
                               td_attr_int(node->attrs, "exclusive"),
                               !td_attr_int(node->attrs, "reverse"));
}

/* An element's gradient is the sum of dy * y over the outputs that it reaches, divided by the
 * element. That fails at a line's first 0, so there the products are taken again with a 1 in its
 * place. Later zeros have a gradient of 0. */
static td_value *product_gradient(td_builder *b, const td_node *node, td_value *dy) {
    td_value *x = node->inputs[0], *one = td_number(b, x, 1);
    td_value *is_zero = TD_OP(b, "Equal", x, td_number(b, x, 0));
    td_value *zeros = td_accumulate_along(b, TD_REDUCE_SUM, td_cast(b, is_zero, x->dtype),
                                          (int)td_attr_int(node->attrs, "axis"), false,
                                          td_attr_int(node->attrs, "reverse"));
    td_value *is_first = TD_OP(b, "And", is_zero, TD_OP(b, "Equal", zeros, one));
    td_value *again = TD_OP_WITH(b, "Accumulate", node->attrs, TD_OP(b, "Where", is_first, one, x));
    td_value *at_first = accumulate_backwards(b, node, TD_REDUCE_SUM, TD_OP(b, "Mul", dy, again));
    td_value *reached =
        accumulate_backwards(b, node, TD_REDUCE_SUM, TD_OP(b, "Mul", dy, node->outputs[0]));
    return TD_OP(b, "Where", is_first, at_first,
                 TD_OP(b, "Div", reached, TD_OP(b, "Where", is_zero, one, x)));
}

/* The sum of dy[j] e^(x[i] - y[j]) over the positive dy, in logarithms so as not to overflow. */
static td_value *positive_share(td_builder *b, const td_node *node, td_value *dy) {
    td_value *terms = TD_OP(b, "Sub", TD_OP(b, "Log", TD_OP(b, "Relu", dy)), node->outputs[0]);
    td_value *totals = accumulate_backwards(b, node, TD_REDUCE_LOG_SUM_EXP, terms);
    return TD_OP(b, "Exp", TD_OP(b, "Add", totals, node->inputs[0]));
}

static void accumulate_gradient(td_builder *b, const td_node *node, td_value *const *dy,
                                td_value **dx) {
    td_reduction kind = td_reduction_of(node->attrs);
    if (kind == TD_REDUCE_SUM)
        dx[0] = accumulate_backwards(b, node, kind, dy[0]);
    else if (kind == TD_REDUCE_PRODUCT)
        dx[0] = product_gradient(b, node, dy[0]);
    else
        dx[0] = TD_OP(b, "Sub", positive_share(b, node, dy[0]),
                      positive_share(b, node, TD_OP(b, "Neg", dy[0])));
}

static int64_t axis_of(td_builder *b, const td_node *node) {
    if (node->input_count == 1)
        return td_attr_int(node->attrs, "axis");
    return td_tensor_int(td_scalar_input(b, node, 1)->constant, 0);
}

static void expand_totals(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    int axis = td_build_axis(b, axis_of(b, node), x->shape.rank);
    td_value *totals = td_accumulate_along(
        b, *(const td_reduction *)node->op->details, td_widen(b, x), axis,
        td_attr_int_or(node->attrs, "exclusive", 0), td_attr_int_or(node->attrs, "reverse", 0));
    outputs[0] = td_cast(b, totals, x->dtype);
}

// clang-format off
#define DIRECTION                                                                                  \
    {TD_INT("exclusive", 0), .range = TD_FLAG}, {TD_INT("reverse", 0), .range = TD_FLAG}
#define TOTALS(kind) .expand = expand_totals, .details = &(const td_reduction){kind}
// clang-format on
#define OPERANDS .inputs = {{"x", TD_NUMBERS}, {"axis", TD_INDICES, TD_SIZING}}, .outputs = {{"y"}}

static const td_op ops[] = {
    {"Accumulate", .inputs = {{"x", TD_FLOATS | TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64)}},
     .outputs = {{"y"}},
     .attrs = {{TD_STRING("kind", "sum"), .choices = "sum|product|log_sum_exp"},
               {TD_REQUIRED_ATTR("axis", TD_ATTR_INT)},
               DIRECTION},
     .flags = TD_OP_INTERNAL, .shape = td_shape_like_input, .gradient = accumulate_gradient},
    {"CumSum", OPERANDS, .attrs = {DIRECTION}, TOTALS(TD_REDUCE_SUM)},
    {"CumProd", OPERANDS, .attrs = {DIRECTION}, TOTALS(TD_REDUCE_PRODUCT)},
    {"LogCumSumExp", .inputs = {{"X", TD_FLOATS}}, .outputs = {{"Y"}},
     .attrs = {{TD_INT("axis", 0)}}, TOTALS(TD_REDUCE_LOG_SUM_EXP)},
};
TD_REGISTER_OPS(ops);
