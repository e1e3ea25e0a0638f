/* Logarithms that exporters spell out in a form which overflows or cancels, although the function
 * itself does not. Each is emitted in a stable form instead, whether or not the graph is optimized.
 */
#include "compute/graph/builder/internal.h"

/* Whether `one` is the scalar 1, and leaves the shape of `other` alone. */
static bool is_one(const td_value *one, const td_value *other) {
    double scalar = 0;
    return td_is_scalar(one, &scalar) && scalar == 1 && one->shape.rank <= other->shape.rank;
}

/* log(1 - sigmoid(x)), which is also log(sigmoid(-x)). */
static td_value *log_of_complement(td_builder *b, td_value *x) {
    return TD_OP(b, "Neg", TD_OP(b, "Softplus", x));
}

static td_value *log_add_exp(td_builder *b, td_value *x, td_value *y) {
    td_value *top = TD_OP(b, "StopGradient", TD_OP(b, "Maximum", x, y));
    top = TD_OP(b, "Where", TD_OP(b, "IsInf", top), td_scalar(b, x->dtype, 0), top);
    td_value *first = TD_OP(b, "Exp", TD_OP(b, "Sub", x, top));
    td_value *second = TD_OP(b, "Exp", TD_OP(b, "Sub", y, top));
    td_value *excess = TD_OP(b, "Sub", TD_OP(b, "Add", first, second), td_scalar(b, x->dtype, 1));
    return TD_OP(b, "Add", TD_OP(b, "Log1p", excess), top);
}

static td_value *log_of_sum(td_builder *b, td_value *x, td_value *y) {
    const td_node *first = td_static_producer(x, "Exp"), *second = td_static_producer(y, "Exp");
    if (first && second)
        return log_add_exp(b, first->inputs[0], second->inputs[0]);
    if (is_one(x, y))
        return TD_OP(b, "Log1p", y);
    return is_one(y, x) ? TD_OP(b, "Log1p", x) : NULL;
}

td_value *td_stable_logarithm(td_builder *builder, const td_value *x) {
    const td_node *sigmoid = td_static_producer(x, "Sigmoid");
    if (sigmoid)
        return log_of_complement(builder, TD_OP(builder, "Neg", sigmoid->inputs[0]));

    const td_node *difference = td_static_producer(x, "Sub");
    sigmoid = difference ? td_static_producer(difference->inputs[1], "Sigmoid") : NULL;
    if (sigmoid && is_one(difference->inputs[0], difference->inputs[1]))
        return log_of_complement(builder, sigmoid->inputs[0]);

    const td_node *sum = td_static_producer(x, "Add");
    return sum ? log_of_sum(builder, sum->inputs[0], sum->inputs[1]) : NULL;
}
