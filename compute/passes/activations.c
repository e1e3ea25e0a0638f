/* Recognises activations and losses that exporters spell out:
 *
 *     x * (1 + erf(x / sqrt(2))) / 2, or its tanh form   ->  Gelu(x)
 *     x * Sigmoid(alpha * x)                             ->  Swish(x)
 *     LabelLoss(LogSoftmaxRows(x), labels)               ->  CrossEntropy(x, labels)
 *
 * The patterns match only the function and the ops after it. The handlers check its argument and
 * the constants as polynomials in x (polynomial.h). */
#include "compute/graph/detector/pattern.h"
#include "compute/passes/polynomial.h"

#include <math.h>

/* FUNCTION gives RESULT, and READER, the last op, gives Y. For Gelu, SHIFT comes between them and
 * gives SHIFTED = 1 + RESULT, and then perhaps INNER, a first multiplication, gives PRODUCT. */
enum { FUNCTION, RESULT, READER, Y, SHIFT, SHIFTED, INNER, PRODUCT };

/* Replaces Y if it is x * factor * (1 + f(u)), for Gelu's factor, f and u. */
static bool replace_by_gelu(td_builder *builder, const td_bound *match, td_value *x,
                            double factor) {
    const td_cubic of_erf = {{0, M_SQRT1_2}};
    const td_cubic of_tanh = {{0, M_2_SQRTPI * M_SQRT1_2, 0, M_2_SQRTPI * M_SQRT1_2 * 0.044715}};
    const td_node *function = match[FUNCTION].node;
    bool is_exact = td_node_is(function, "Erf");
    if (factor != 0.5 || !td_shape_equal(&x->shape, &match[Y].value->shape) ||
        !td_is_cubic(match[SHIFTED].value, match[RESULT].value, (td_cubic){{1, 1}}) ||
        !td_is_cubic(function->inputs[0], x, is_exact ? of_erf : of_tanh))
        return false;
    const char *form = is_exact ? "none" : "tanh";
    td_value_replace(match[Y].value,
                     TD_OP_WITH(builder, "Gelu", TD_ATTRS(TD_STRING("approximate", form)), x));
    return true;
}

/* The constant that `value` multiplies `x` by, or NaN. */
static double factor_of(const td_value *value, const td_value *x) {
    td_cubic cubic;
    bool is_multiple = td_cubic_in(value, x, &cubic) && cubic.of_power[0] == 0 &&
                       cubic.of_power[2] == 0 && cubic.of_power[3] == 0;
    return is_multiple ? cubic.of_power[1] : NAN;
}

/* (x / 2) * (1 + f(u)) */
static bool gelu_of_half(td_builder *builder, const td_bound *match) {
    const td_value *half = td_other_input(match[READER].node, match[SHIFTED].value);
    for (size_t i = 0; half->producer && i < TD_MIN(half->producer->input_count, 2); i++) {
        td_value *x = half->producer->inputs[i];
        if (x && replace_by_gelu(builder, match, x, factor_of(half, x)))
            return true;
    }
    return false;
}

/* (x * (1 + f(u))) / 2, or x * ((1 + f(u)) / 2) */
static bool gelu_of_two_products(td_builder *builder, const td_bound *match) {
    const td_node *inner = match[INNER].node, *outer = match[READER].node;
    td_value *shifted = match[SHIFTED].value, *product = match[PRODUCT].value;
    return (td_node_is(inner, "Mul") &&
            replace_by_gelu(builder, match, td_other_input(inner, shifted),
                            factor_of(match[Y].value, product))) ||
           (td_node_is(outer, "Mul") &&
            replace_by_gelu(builder, match, td_other_input(outer, product),
                            factor_of(product, shifted)));
}

static bool swish(td_builder *builder, const td_bound *match) {
    td_value *x = td_other_input(match[READER].node, match[RESULT].value);
    double alpha = factor_of(match[FUNCTION].node->inputs[0], x);
    if (!isfinite(alpha) || !td_shape_equal(&x->shape, &match[Y].value->shape))
        return false;
    td_value_replace(match[Y].value,
                     TD_OP_WITH(builder, "Swish", TD_ATTRS(TD_FLOAT("alpha", alpha)), x));
    return true;
}

static bool cross_entropy(td_builder *builder, const td_bound *match) {
    td_value_replace(match[Y].value, TD_OP(builder, "CrossEntropy", match[FUNCTION].node->inputs[0],
                                           match[READER].node->inputs[1]));
    return true;
}

#define FUNCTION_AND_READER(function, reader)                                                      \
    [FUNCTION] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, function},                                     \
    [RESULT] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE},                                              \
    [READER] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, reader}, [Y] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}
#define PLUS_ONE                                                                                   \
    [SHIFT] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Add"}, [SHIFTED] = {TD_VALUE_NODE,               \
                                                                      TD_ROLE_INTERMEDIATE}

/* Before the patterns that would move one of these factors into a product of matrices. */
#define EARLY TD_SIMPLIFY, .rank = -1

static const td_pattern patterns[] = {
    {"gelu", EARLY, .handle = gelu_of_half,
     .nodes = {FUNCTION_AND_READER("Erf|Tanh", "Mul"), PLUS_ONE},
     .edges = {{FUNCTION, RESULT, 0},
               {RESULT, SHIFT, 0},
               {SHIFT, SHIFTED, 0},
               {SHIFTED, READER, 0},
               {READER, Y, 0}}},
    {"gelu", EARLY, .handle = gelu_of_two_products,
     .nodes = {FUNCTION_AND_READER("Erf|Tanh", "Mul|Div"),
               PLUS_ONE, [INNER] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Mul|Div"},
               [PRODUCT] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE}},
     .edges = {{FUNCTION, RESULT, 0},
               {RESULT, SHIFT, 0},
               {SHIFT, SHIFTED, 0},
               {SHIFTED, INNER, 0},
               {INNER, PRODUCT, 0},
               {PRODUCT, READER, 0},
               {READER, Y, 0}}},
    {"swish", EARLY, .handle = swish, .nodes = {FUNCTION_AND_READER("Sigmoid", "Mul")},
     .edges = {{FUNCTION, RESULT, 0}, {RESULT, READER, 0}, {READER, Y, 0}}},
    {"softmax with cross entropy", EARLY, .handle = cross_entropy,
     .nodes = {FUNCTION_AND_READER("LogSoftmaxRows", "LabelLoss")},
     .edges = {{FUNCTION, RESULT, 0}, {RESULT, READER, 0}, {READER, Y, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
