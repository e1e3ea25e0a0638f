#include "compute/autograd/composites.h"

#include "compute/ops/common/elementwise.h"

/* How many ops may lie between a root and the powers under it. */
#define MOST_OPS_IN_A_NORM 16

static td_value *input_of(const td_node *node, size_t position) {
    return td_value_current(node->inputs[position]);
}

static td_value *is_zero(td_builder *b, td_value *x) {
    return TD_OP(b, "Equal", x, td_number(b, x, 0));
}

static td_value *zero_where(td_builder *b, td_value *condition, td_value *x) {
    return TD_OP(b, "Where", condition, td_number(b, x, 0), x);
}

static bool is_sum(const td_node *node) {
    return td_node_is(node, "Reduce") &&
           (td_attr_is(node->attrs, "kind", "sum") || td_attr_is(node->attrs, "kind", "mean"));
}

/* The constant power that a node raises its input to, or NaN. */
static double exponent_of(const td_node *node) {
    double exponent = NAN;
    if (td_node_is(node, "Mul") && input_of(node, 0) == input_of(node, 1))
        return 2;
    if (td_node_is(node, "Sqrt"))
        return 0.5;
    return td_node_is(node, "Pow") && td_is_scalar(input_of(node, 1), &exponent) ? exponent : NAN;
}

/* The input of a node that only sums, reshapes or scales it; else NULL. */
static const td_value *linear_input(const td_node *node) {
    if (is_sum(node) || td_node_is(node, "View") || td_node_is(node, "Cast"))
        return input_of(node, 0);
    if ((td_node_is(node, "Mul") || td_node_is(node, "Div")) && td_is_fixed(input_of(node, 1)))
        return input_of(node, 0);
    return td_node_is(node, "Mul") && td_is_fixed(input_of(node, 0)) ? input_of(node, 1) : NULL;
}

/* Whether the value is a scaled sum of powers above 1, like that under the root of a norm, a
 * distance or a standard deviation. The sum may have one term. */
static bool is_sum_of_powers(const td_value *value) {
    for (int i = 0; i < MOST_OPS_IN_A_NORM && value && value->producer; i++) {
        if (exponent_of(value->producer) > 1)
            return true;
        value = linear_input(value->producer);
    }
    return false;
}

/* Whether the node raises magnitudes to a power that is then summed, as in a norm of order 0.5. */
static bool is_term_of_a_norm(const td_node *node) {
    const td_value *term = node->outputs[0];
    return td_produced_by(input_of(node, 0), "Abs") && term->use_count == 1 &&
           is_sum(term->uses[0].node);
}

/* A norm has a corner at 0, where its slope is taken to be 0. */
static bool root_in_a_norm(td_builder *b, const td_node *node, td_value *dy, td_partial *partials) {
    td_value *base = input_of(node, 0);
    double exponent = exponent_of(node);
    if (!(exponent > 0 && exponent < 1))
        return false;
    if (!is_sum_of_powers(base) && !is_term_of_a_norm(node))
        return false;
    td_value *gradients[2] = {0};
    node->op->gradient(b, node, &dy, gradients);
    partials[0] = (td_partial){base, zero_where(b, is_zero(b, base), gradients[0])};
    return true;
}

/* atan(y / x), as in atan2. Its gradient is (x, -y) / (x * x + y * y), and 0 at the origin. */
static bool angle(td_builder *b, const td_node *node, td_value *dy, td_partial *partials) {
    const td_node *quotient = td_static_producer(input_of(node, 0), "Div");
    if (!quotient)
        return false;
    td_value *y = td_widen_half(b, input_of(quotient, 0));
    td_value *x = td_widen_half(b, input_of(quotient, 1));
    td_value *square = TD_OP(b, "Add", TD_OP(b, "Mul", x, x), TD_OP(b, "Mul", y, y));
    td_value *share =
        zero_where(b, is_zero(b, square), TD_OP(b, "Div", td_widen_half(b, dy), square));
    partials[0] = (td_partial){input_of(quotient, 0), TD_OP(b, "Mul", share, x)};
    partials[1] = (td_partial){input_of(quotient, 1), TD_OP(b, "Neg", TD_OP(b, "Mul", share, y))};
    return true;
}

/* PyTorch's older exporter writes a cosine similarity as dot / max(sqrt(a * b), epsilon), for sums
 * of squares a and b. PyTorch itself raises each of the two norms to epsilon. */
static bool cosine(td_builder *b, const td_node *node, td_value *dy, td_partial *partials) {
    const td_node *floored = td_static_producer(input_of(node, 1), "Maximum");
    const td_node *root = floored ? td_static_producer(input_of(floored, 0), "Sqrt") : NULL;
    const td_node *product = root ? td_static_producer(input_of(root, 0), "Mul") : NULL;
    if (!product || !td_is_fixed(input_of(floored, 1)) ||
        !(is_sum_of_powers(input_of(product, 0)) || is_sum_of_powers(input_of(product, 1))))
        return false;
    td_value *dot = input_of(node, 0);
    td_value *norms[2], *divisors[2];
    td_value *dot_gradient = dy;
    for (size_t i = 0; i < 2; i++) {
        norms[i] = TD_OP(b, "Sqrt", input_of(product, i));
        divisors[i] = TD_OP(b, "Maximum", norms[i], input_of(floored, 1));
        dot_gradient = TD_OP(b, "Div", dot_gradient, divisors[i]);
    }
    partials[0] = (td_partial){dot, dot_gradient};
    td_value *shared_factor = td_times(b, TD_OP(b, "Mul", dot_gradient, dot), -0.5);
    for (size_t i = 0; i < 2; i++) {
        td_value *gradient = TD_OP(b, "Div", TD_OP(b, "Div", shared_factor, divisors[i]), norms[i]);
        partials[1 + i] =
            (td_partial){input_of(product, i), zero_where(b, is_zero(b, norms[i]), gradient)};
    }
    return true;
}

/* Where(IsNaN(y), 0, y) for a softmax y, as attention has for rows that are all masked. The
 * softmax's gradient is taken from the guarded result, so those rows get zeros rather than NaNs. */
static bool guarded_softmax(td_builder *b, const td_node *node, td_value *dy,
                            td_partial *partials) {
    const td_node *softmax = td_static_producer(input_of(node, 2), "SoftmaxRows");
    const td_node *test = td_static_producer(input_of(node, 0), "IsNaN");
    double filler = NAN;
    if (!softmax || !test || input_of(test, 0) != input_of(node, 2) ||
        !td_is_scalar(input_of(node, 1), &filler) || filler != 0)
        return false;
    partials[0] =
        (td_partial){input_of(softmax, 0), TD_OP(b, "SoftmaxGradient", dy, node->outputs[0])};
    return true;
}

static const struct {
    const char *last_op;
    bool (*rule)(td_builder *b, const td_node *node, td_value *dy, td_partial *partials);
} composites[] = {
    {"Sqrt", root_in_a_norm}, {"Pow", root_in_a_norm},    {"Atan", angle},
    {"Div", cosine},          {"Where", guarded_softmax},
};

bool td_composite_gradient(td_builder *builder, const td_node *node, td_value *dy,
                           td_partial partials[TD_MOST_PARTIALS]) {
    for (size_t i = 0; i < TD_COUNT_OF(composites); i++)
        if (td_node_is(node, composites[i].last_op))
            return composites[i].rule(builder, node, dy, partials);
    return false;
}
