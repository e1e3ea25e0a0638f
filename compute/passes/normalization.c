/* Recognises layer and RMS normalisation where a graph spells them out, one step at a time:
 *
 *     x / sqrt(mean(x * x) + epsilon)  ->  RmsNorm(x)
 *     RmsNorm(x - mean(x))             ->  LayerNorm(x)
 *     Norm(x) * scale                  ->  Norm(x, scale)
 *     Norm(x, scale) + bias            ->  Norm(x, scale, bias) */
#include "compute/ops/nn/normalization.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/detector/pattern.h"
#include "compute/passes/polynomial.h"

/* FIRST gives BETWEEN, and LAST gives Y. In the first rewrite, FIRST is the mean, and the other
 * nodes lie between the two: each op is followed by the value that it gives. */
enum { FIRST, BETWEEN, LAST, Y, ADD_EPSILON, RADICAND, ROOT, ROOTED, INVERT, INVERSE };

static bool is_row_mean(const td_node *node, const td_pattern_node *self) {
    (void)self;
    const td_shape *shape = &node->inputs[0]->shape;
    td_lines lines = td_lines_of(shape, (int)td_attr_int(node->attrs, "first"),
                                 (int)td_attr_int(node->attrs, "end"));
    return td_reduction_of(node->attrs) == TD_REDUCE_MEAN && lines.inner == 1 &&
           lines.length <= TD_MAX_ROW;
}

static bool replace_by_norm(td_builder *builder, const td_bound *match, bool centered,
                            const td_attr *attrs, td_value *x, td_value *scale, td_value *bias) {
    if (!td_shape_equal(&x->shape, &match[Y].value->shape))
        return false;
    td_builder_emit_for(builder, match[LAST].node, centered ? "layer norm" : "RMS norm");
    td_value_replace(match[Y].value, TD_OP_WITH(builder, centered ? "LayerNorm" : "RmsNorm", attrs,
                                                x, scale, bias));
    return true;
}

/* The power that a node raises `base` to, or NaN if it does something else. */
static double power_of(const td_node *node, const td_value *base) {
    double scalar;
    if (node->input_count == 1)
        return td_node_is(node, "Sqrt") ? 0.5 : -1;
    if (!td_is_scalar(td_other_input(node, base), &scalar))
        return NAN;
    if (td_node_is(node, "Pow"))
        return node->inputs[0] == base ? scalar : NAN;
    return node->inputs[1] == base && scalar == 1 ? -1 : NAN;
}

/* `operand`, an input of the last node, is (mean square + epsilon) to this power. */
static bool divide_by_root(td_builder *builder, const td_bound *match, const td_value *operand,
                           double power) {
    const td_node *mean = match[FIRST].node, *last = match[LAST].node;
    td_value *x = td_other_input(last, operand);
    bool divides =
        td_node_is(last, "Div") ? power == 0.5 && last->inputs[1] == operand : power == -0.5;
    double epsilon;
    if (!divides ||
        !td_is_scalar(td_other_input(match[ADD_EPSILON].node, match[BETWEEN].value), &epsilon) ||
        !isfinite(epsilon) || !td_shape_equal(&mean->inputs[0]->shape, &x->shape) ||
        !td_is_cubic(mean->inputs[0], x, (td_cubic){{0, 0, 1}}))
        return false;
    const td_attr *attrs =
        TD_ATTRS(TD_INT("axis", td_attr_int(mean->attrs, "first")), TD_FLOAT("epsilon", epsilon));
    return replace_by_norm(builder, match, false, attrs, x, NULL, NULL);
}

static bool by_root(td_builder *builder, const td_bound *match) {
    return divide_by_root(builder, match, match[ROOTED].value,
                          power_of(match[ROOT].node, match[RADICAND].value));
}

static bool by_inverse_root(td_builder *builder, const td_bound *match) {
    return divide_by_root(builder, match, match[INVERSE].value,
                          power_of(match[ROOT].node, match[RADICAND].value) *
                              power_of(match[INVERT].node, match[ROOTED].value));
}

static bool subtracts_mean(const td_node *node, const td_pattern_node *self) {
    const td_node *mean = td_produced_by(node->inputs[1], "Reduce");
    return mean && mean->inputs[0] == node->inputs[0] && is_row_mean(mean, self);
}

static bool absorb_centering(td_builder *builder, const td_bound *match) {
    const td_node *difference = match[FIRST].node, *norm = match[LAST].node;
    const td_node *mean = difference->inputs[1]->producer;
    return td_attr_int(mean->attrs, "first") == td_attr_int(norm->attrs, "axis") &&
           replace_by_norm(builder, match, true, norm->attrs, difference->inputs[0],
                           norm->inputs[1], norm->inputs[2]);
}

static bool lacks_bias(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return !node->inputs[2];
}

static bool absorb_scale_or_bias(td_builder *builder, const td_bound *match) {
    const td_node *norm = match[FIRST].node;
    td_value *x = norm->inputs[0], *scale = norm->inputs[1];
    td_value *parameter = td_other_input(match[LAST].node, match[BETWEEN].value);
    bool scales = td_node_is(match[LAST].node, "Mul");
    if ((scales && scale) || parameter == match[BETWEEN].value ||
        !td_fits_row(parameter, x, (int)td_attr_int(norm->attrs, "axis")))
        return false;
    return replace_by_norm(builder, match, td_node_is(norm, "LayerNorm"), norm->attrs, x,
                           scales ? parameter : scale, scales ? NULL : parameter);
}

// clang-format off
#define INNER_OP(...) {TD_OP_NODE, TD_ROLE_INTERMEDIATE, __VA_ARGS__}
#define INNER_VALUE {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE}
#define ENDS(last, ...)                                                                            \
    [FIRST] = INNER_OP(__VA_ARGS__), [BETWEEN] = INNER_VALUE, [LAST] = INNER_OP(last),             \
    [Y] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}
#define TWO_OPS .edges = {{FIRST, BETWEEN, 0}, {BETWEEN, LAST, 0}, {LAST, Y, 0}}
#define ROOT_NODES                                                                                 \
    ENDS("Div|Mul", "Reduce", is_row_mean), [ADD_EPSILON] = INNER_OP("Add"),                       \
    [RADICAND] = INNER_VALUE, [ROOT] = INNER_OP("Sqrt|Pow"), [ROOTED] = INNER_VALUE
#define ROOT_EDGES                                                                                 \
    {FIRST, BETWEEN, 0}, {BETWEEN, ADD_EPSILON, 0}, {ADD_EPSILON, RADICAND, 0},                    \
    {RADICAND, ROOT, 0}, {ROOT, ROOTED, 0}, {LAST, Y, 0}
// clang-format on

/* Their names put them in the order in which they apply. */
static const td_pattern patterns[] = {
    {"norm by inverse root", TD_SIMPLIFY, -1, .handle = by_inverse_root,
     .nodes = {ROOT_NODES, [INVERT] = INNER_OP("Reciprocal|Div|Pow"), [INVERSE] = INNER_VALUE},
     .edges = {ROOT_EDGES,
               {ROOTED, INVERT, TD_ANY_PORT},
               {INVERT, INVERSE, 0},
               {INVERSE, LAST, TD_ANY_PORT}}},
    {"norm by root", TD_SIMPLIFY, -1, .handle = by_root, .nodes = {ROOT_NODES},
     .edges = {ROOT_EDGES, {ROOTED, LAST, TD_ANY_PORT}}},
    {"norm centering", TD_SIMPLIFY, -1, .handle = absorb_centering,
     .nodes = {ENDS("RmsNorm", "Sub", subtracts_mean)}, TWO_OPS},
    {"norm scale", TD_SIMPLIFY, -1, .handle = absorb_scale_or_bias,
     .nodes = {ENDS("Mul", "LayerNorm|RmsNorm", lacks_bias)}, TWO_OPS},
    {"norm shift", TD_SIMPLIFY, -1, .handle = absorb_scale_or_bias,
     .nodes = {ENDS("Add", "LayerNorm|RmsNorm", lacks_bias)}, TWO_OPS},
};
TD_REGISTER_PATTERNS(patterns);
