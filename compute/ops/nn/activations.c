/* Activation functions, and the fused gradients of the common ones. */
#include "compute/ops/common/elementwise.h"

static double alpha_of(const td_node *node) {
    return td_attr_float(node->attrs, "alpha");
}

static td_value *exceeds(td_builder *b, td_value *x, double bound) {
    return TD_OP(b, "Greater", x, td_number(b, x, bound));
}

static td_value *is_below(td_builder *b, td_value *x, double bound) {
    return TD_OP(b, "Less", x, td_number(b, x, bound));
}

static td_value *between(td_builder *b, td_value *x, double low, double high) {
    return TD_OP(b, "And", exceeds(b, x, low), is_below(b, x, high));
}

/* The gradient of a function that is x itself above 0, and has this slope elsewhere. */
static td_value *leaky(td_builder *b, td_value *dy, td_value *x, td_value *slope) {
    return TD_OP(b, "Where", exceeds(b, x, 0), dy, TD_OP(b, "Mul", dy, slope));
}

static td_value *swish_slope(td_builder *b, td_value *scaled) {
    td_value *gate = TD_OP(b, "Sigmoid", scaled);
    return TD_OP(b, "Add", gate, TD_OP(b, "SigmoidGradient", scaled, gate));
}

static td_value *hard_swish_slope(td_builder *b, td_value *x) {
    td_value *ramp = td_masked(b, exceeds(b, x, -3), td_plus(b, td_times(b, x, 1.0 / 3), 0.5));
    return TD_OP(b, "Where", is_below(b, x, 3), ramp, td_number(b, x, 1));
}

TD_UNARY_GRADIENT(relu_gradient, TD_OP(b, "ReluGradient", dy, y))
TD_UNARY_GRADIENT(sigmoid_gradient, TD_OP(b, "SigmoidGradient", dy, y))
TD_UNARY_GRADIENT(gelu_gradient, TD_OP_WITH(b, "GeluGradient", node->attrs, dy, x))
TD_UNARY_GRADIENT(leaky_relu_gradient, leaky(b, dy, x, td_number(b, x, alpha_of(node))))
TD_UNARY_GRADIENT(elu_gradient, leaky(b, dy, x, td_plus(b, y, alpha_of(node))))
TD_UNARY_GRADIENT(celu_gradient, leaky(b, dy, x, td_plus(b, td_times(b, y, 1 / alpha_of(node)), 1)))
TD_UNARY_GRADIENT(swish_gradient,
                  TD_OP(b, "Mul", dy, swish_slope(b, td_times(b, x, alpha_of(node)))))
TD_UNARY_GRADIENT(hard_sigmoid_gradient,
                  td_masked(b, between(b, y, 0, 1), td_times(b, dy, alpha_of(node))))
TD_UNARY_GRADIENT(hard_swish_gradient, TD_OP(b, "Mul", dy, hard_swish_slope(b, x)))
TD_UNARY_GRADIENT(softplus_gradient, TD_OP(b, "Mul", dy, TD_OP(b, "Sigmoid", x)))

static void prelu_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    td_value *x = node->inputs[0];
    dx[0] = leaky(b, dy[0], x, node->inputs[1]);
    dx[1] = TD_OP(b, "Mul", dy[0], TD_OP(b, "Minimum", x, td_number(b, x, 0)));
}

static void refine_gelu(td_instruction *instruction, const td_attr *attrs, unsigned present) {
    (void)present;
    if (td_attr_is(attrs, "approximate", "tanh"))
        instruction->formula = instruction->formula == TD_FORMULA_GELU
                                   ? TD_FORMULA_GELU_TANH
                                   : TD_FORMULA_GELU_TANH_GRADIENT;
}

static void expand_selu(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *elu =
        TD_OP_WITH(b, "Elu", TD_ATTRS(TD_FLOAT("alpha", alpha_of(node))), node->inputs[0]);
    outputs[0] = td_times(b, elu, td_attr_float(node->attrs, "gamma"));
}

static void expand_mish(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = td_widen_half(b, node->inputs[0]);
    td_value *y = TD_OP(b, "Mul", x, TD_OP(b, "Tanh", TD_OP(b, "Softplus", x)));
    outputs[0] = td_cast(b, y, node->inputs[0]->dtype);
}

static void expand_softsign(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    outputs[0] = TD_OP(b, "Div", x, td_plus(b, TD_OP(b, "Abs", x), 1));
}

static void expand_thresholded_relu(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    outputs[0] = td_masked(b, exceeds(b, td_widen_half(b, x), alpha_of(node)), x);
}

static void expand_shrink(td_builder *b, const td_node *node, td_value **outputs) {
    td_dtype dtype = node->inputs[0]->dtype;
    td_value *x = td_dtype_in(dtype, TD_FLOATS) ? td_widen_half(b, node->inputs[0])
                                                : td_cast(b, node->inputs[0], TD_FLOAT64);
    double bias = td_attr_float(node->attrs, "bias"), bound = td_attr_float(node->attrs, "lambd");
    td_value *above = td_masked(b, exceeds(b, x, bound), td_plus(b, x, -bias));
    td_value *y = TD_OP(b, "Where", is_below(b, x, -bound), td_plus(b, x, bias), above);
    outputs[0] = td_cast(b, y, dtype);
}

#define OPERAND TD_UNARY("X", "Y", TD_FLOATS)
#define ALPHA(value) .attrs = {{TD_FLOAT("alpha", value)}}
#define APPROXIMATE .attrs = {{TD_STRING("approximate", "none"), .choices = "none|tanh"}}

static const td_op ops[] = {
    {"Relu", TD_UNARY("X", "Y", TD_FLOATS | TD_SIGNED), TD_FORMULA(RELU),
     .gradient = relu_gradient},
    {"LeakyRelu", OPERAND, ALPHA(0.01), TD_FORMULA(LEAKY_RELU, .alpha = "alpha"),
     .gradient = leaky_relu_gradient},
    {"PRelu", TD_BINARY("X", "slope", "Y", TD_NUMBERS), TD_FORMULA(PRELU),
     .gradient = prelu_gradient},
    {"Elu", OPERAND, ALPHA(1), TD_FORMULA(ELU, .alpha = "alpha"), .gradient = elu_gradient},
    {"Celu", OPERAND, ALPHA(1), TD_FORMULA(CELU, .alpha = "alpha"), .gradient = celu_gradient},
    {"Sigmoid", OPERAND, TD_FORMULA(SIGMOID), .gradient = sigmoid_gradient},
    {"Swish", OPERAND, ALPHA(1), TD_FORMULA(SWISH, .alpha = "alpha"), .gradient = swish_gradient},
    {"HardSigmoid", OPERAND, .attrs = {{TD_FLOAT("alpha", 0.2)}, {TD_FLOAT("beta", 0.5)}},
     TD_FORMULA(HARD_SIGMOID, .alpha = "alpha", .beta = "beta"), .gradient = hard_sigmoid_gradient},
    {"HardSwish", OPERAND, TD_FORMULA(HARD_SWISH), .gradient = hard_swish_gradient},
    {"Softplus", OPERAND, TD_FORMULA(SOFTPLUS), .gradient = softplus_gradient},
    {"Gelu", OPERAND, APPROXIMATE, TD_FORMULA(GELU, .refine = refine_gelu),
     .gradient = gelu_gradient},

    {"Selu", OPERAND,
     .attrs = {{TD_FLOAT("alpha", 1.67326319217681885)}, {TD_FLOAT("gamma", 1.05070102214813232)}},
     .expand = expand_selu},
    {"Mish", OPERAND, .expand = expand_mish},
    {"Softsign", TD_UNARY("input", "output", TD_FLOATS), .expand = expand_softsign},
    {"ThresholdedRelu", OPERAND, ALPHA(1), .expand = expand_thresholded_relu},
    {"Shrink", TD_UNARY("input", "output", TD_NUMBERS),
     .attrs = {{TD_FLOAT("bias", 0)}, {TD_FLOAT("lambd", 0.5)}}, .expand = expand_shrink},

    {"ReluGradient", TD_BINARY("dY", "Y", "dX", TD_FLOATS), TD_FORMULA(RELU_GRADIENT),
     .flags = TD_OP_INTERNAL},
    {"SigmoidGradient", TD_BINARY("dY", "Y", "dX", TD_FLOATS), TD_FORMULA(SIGMOID_GRADIENT),
     .flags = TD_OP_INTERNAL},
    {"GeluGradient", TD_BINARY("dY", "X", "dX", TD_FLOATS), APPROXIMATE,
     TD_FORMULA(GELU_GRADIENT, .refine = refine_gelu), .flags = TD_OP_INTERNAL},
};
TD_REGISTER_OPS(ops);
