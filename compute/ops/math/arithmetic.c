/* Arithmetic, rounding, and the element-wise minimum and maximum. */
#include "compute/ops/common/elementwise.h"

static void add_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    (void)b, (void)node;
    dx[0] = dx[1] = dy[0];
}

/* Summing back first leaves fewer elements to negate. */
static td_value *negated_for(td_builder *b, td_value *gradient, const td_value *input) {
    return TD_OP(b, "Neg", td_sum_to(b, gradient, input->shape));
}

static void sub_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    dx[0] = dy[0];
    dx[1] = negated_for(b, dy[0], node->inputs[1]);
}

static void mul_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    dx[0] = TD_OP(b, "Mul", dy[0], node->inputs[1]);
    dx[1] = TD_OP(b, "Mul", dy[0], node->inputs[0]);
}

static void div_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    td_value *quotient = TD_OP(b, "Div", dy[0], node->inputs[1]);
    td_value *product = TD_OP(b, "Mul", quotient, node->outputs[0]);
    dx[0] = td_is_fixed(node->inputs[1]) ? quotient : td_zero_if_unselected(b, dy[0], quotient);
    dx[1] = negated_for(b, td_zero_if_unselected(b, dy[0], product), node->inputs[1]);
}

static td_value *zero_to_one(td_builder *b, td_value *x) {
    return TD_OP(b, "Where", TD_OP(b, "Equal", x, td_number(b, x, 0)), td_number(b, x, 1), x);
}

/* The base's derivative is 0 where the exponent is 0, and the exponent's where the base is 0.
 * Replacing those zeros by ones keeps the formulas from giving 0 * infinity there. */
static void pow_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    td_value *base = node->inputs[0], *exponent = td_cast(b, node->inputs[1], base->dtype);
    td_value *lowered = TD_OP(b, "Pow", base, td_plus(b, zero_to_one(b, exponent), -1));
    dx[0] = TD_OP(b, "Mul", dy[0], TD_OP(b, "Mul", lowered, exponent));
    if (!td_dtype_in(node->inputs[1]->dtype, TD_FLOATS))
        return;
    td_value *logarithm = TD_OP(b, "Log", zero_to_one(b, base));
    dx[1] = TD_OP(b, "Mul", dy[0], TD_OP(b, "Mul", node->outputs[0], logarithm));
}

static void mod_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    td_value *multiple = TD_OP(b, "Sub", node->inputs[0], node->outputs[0]);
    td_value *quotient = TD_OP(b, "Round", TD_OP(b, "Div", multiple, node->inputs[1]));
    dx[0] = dy[0];
    dx[1] = negated_for(b, TD_OP(b, "Mul", dy[0], quotient), node->inputs[1]);
}

/* Operands that tie share the gradient. */
static void extreme_gradient(td_builder *b, const td_node *node, td_value *const *dy,
                             td_value **dx) {
    td_value *tie = TD_OP(b, "Equal", node->inputs[0], node->inputs[1]);
    td_value *share = TD_OP(b, "Where", tie, td_times(b, dy[0], 0.5), dy[0]);
    for (int i = 0; i < 2; i++)
        dx[i] = td_masked(b, TD_OP(b, "Equal", node->inputs[i], node->outputs[0]), share);
}

/* The gradient goes to the last of the operands that equals the output. So an input that lies
 * exactly on a bound gets none. */
static void clip_gradient(td_builder *b, const td_node *node, td_value *const *dy, td_value **dx) {
    td_value *rest = dy[0], *zero = td_number(b, rest, 0);
    for (size_t i = node->input_count; i-- > 0;) {
        if (!node->inputs[i])
            continue;
        td_value *operand = i ? td_reshape(b, node->inputs[i], (td_shape){0}) : node->inputs[i];
        td_value *chosen = TD_OP(b, "Equal", operand, node->outputs[0]);
        td_value *share = TD_OP(b, "Where", chosen, rest, zero);
        dx[i] = td_reshape(b, td_sum_to(b, share, operand->shape), node->inputs[i]->shape);
        rest = TD_OP(b, "Where", chosen, zero, rest);
    }
}

TD_UNARY_GRADIENT(neg_gradient, TD_OP(b, "Neg", dy))
TD_UNARY_GRADIENT(abs_gradient, TD_OP(b, "Mul", dy, TD_OP(b, "Sign", x)))
TD_UNARY_GRADIENT(reciprocal_gradient, TD_OP(b, "Neg", TD_OP(b, "Mul", TD_OP(b, "Mul", dy, y), y)))
TD_UNARY_GRADIENT(sqrt_gradient, TD_OP(b, "Div", dy, TD_OP(b, "Add", y, y)))

static void refine_mod(td_instruction *instruction, const td_attr *attrs, unsigned present) {
    (void)present;
    if (td_attr_int(attrs, "fmod"))
        instruction->formula = TD_FORMULA_TRUNCATED_MOD;
}

static void refine_clip(td_instruction *instruction, const td_attr *attrs, unsigned present) {
    (void)attrs;
    bool low = present & 2, high = present & 4;
    if (low && high)
        return;
    if (low) {
        instruction->formula = TD_FORMULA_MAXIMUM;
    } else if (high) {
        instruction->formula = TD_FORMULA_MINIMUM;
        instruction->operands[1] = 2;
    } else {
        instruction->formula = TD_FORMULA_COPY;
    }
}

static td_status shape_of_clip(td_call *call) {
    for (size_t i = 1; i < call->input_count; i++) {
        const td_tensor *bound = td_input(call, i);
        if (bound && td_tensor_count(bound) != 1)
            return TD_REFUSE_SIZES(call, TD_SIZES(td_shape_sum(&bound->shape)),
                                   "`%s` must be a scalar, not %s", call->op->inputs[i].name,
                                   td_shape_text(&bound->shape).text);
    }
    return td_shape_like_input(call);
}

/* Applies the binary op that `details` names, from left to right. */
static void expand_fold(td_builder *b, const td_node *node, td_value **outputs) {
    outputs[0] = node->inputs[0];
    for (size_t i = 1; i < node->input_count; i++)
        outputs[0] = TD_OP(b, node->op->details, outputs[0], node->inputs[i]);
}

static void expand_mean(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *sum = td_widen_half(b, node->inputs[0]);
    for (size_t i = 1; i < node->input_count; i++)
        sum = TD_OP(b, "Add", sum, td_widen_half(b, node->inputs[i]));
    td_value *mean = TD_OP(b, "Div", sum, td_number(b, sum, (double)node->input_count));
    outputs[0] = td_cast(b, mean, node->inputs[0]->dtype);
}

#define OPERANDS TD_BINARY("A", "B", "C", TD_NUMBERS)
#define VARIADIC(output, dtypes)                                                                   \
    .inputs = {{"data_0", dtypes, TD_VARIADIC | TD_SAME_DTYPE | TD_KEEPS_ROWS}},                   \
    .outputs = {{output}}

static const td_op ops[] = {
    {"Add", OPERANDS, TD_FORMULA(ADD), .gradient = add_gradient, .flags = TD_OP_COMMUTATIVE},
    {"Sub", OPERANDS, TD_FORMULA(SUB), .gradient = sub_gradient},
    {"Mul", OPERANDS, TD_FORMULA(MUL), .gradient = mul_gradient, .flags = TD_OP_COMMUTATIVE},
    {"Div", OPERANDS, TD_FORMULA(DIV), .gradient = div_gradient},
    {"Mod", OPERANDS, .attrs = {{TD_INT("fmod", 0), .range = TD_FLAG}},
     TD_FORMULA(FLOORED_MOD, .refine = refine_mod), .gradient = mod_gradient},
    {"Pow", .inputs = {{"X", TD_FLOATS | TD_INDICES, TD_KEEPS_ROWS}, {"Y", TD_NUMBERS}},
     .outputs = {{"Z"}}, TD_FORMULA(POW), .gradient = pow_gradient},
    {"Maximum", OPERANDS, TD_FORMULA(MAXIMUM), .gradient = extreme_gradient,
     .flags = TD_OP_COMMUTATIVE | TD_OP_INTERNAL},
    {"Minimum", OPERANDS, TD_FORMULA(MINIMUM), .gradient = extreme_gradient,
     .flags = TD_OP_COMMUTATIVE | TD_OP_INTERNAL},
    {"Clip",
     .inputs = {{"input", TD_NUMBERS, TD_KEEPS_ROWS},
                {"min", TD_NUMBERS, TD_OPTIONAL | TD_SAME_DTYPE},
                {"max", TD_NUMBERS, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"output"}}, TD_FORMULA(CLIP, .refine = refine_clip, .shape = shape_of_clip),
     .gradient = clip_gradient},

    {"Neg", TD_UNARY("X", "Y", TD_FLOATS | TD_SIGNED), TD_FORMULA(NEG), .gradient = neg_gradient},
    {"Abs", TD_UNARY("X", "Y", TD_NUMBERS), TD_FORMULA(ABS), .gradient = abs_gradient},
    {"Reciprocal", TD_UNARY("X", "Y", TD_FLOATS), TD_FORMULA(RECIPROCAL),
     .gradient = reciprocal_gradient},
    {"Sqrt", TD_UNARY("X", "Y", TD_FLOATS), TD_FORMULA(SQRT), .gradient = sqrt_gradient},
    {"Sign", TD_UNARY("input", "output", TD_NUMBERS), TD_FORMULA(SIGN),
     .flags = TD_OP_ZERO_GRADIENT},
    {"Floor", TD_UNARY("X", "Y", TD_FLOATS), TD_FORMULA(FLOOR), .flags = TD_OP_ZERO_GRADIENT},
    {"Ceil", TD_UNARY("X", "Y", TD_FLOATS), TD_FORMULA(CEIL), .flags = TD_OP_ZERO_GRADIENT},
    {"Round", TD_UNARY("X", "Y", TD_FLOATS), TD_FORMULA(ROUND), .flags = TD_OP_ZERO_GRADIENT},

    {"Sum", VARIADIC("sum", TD_FLOATS), .expand = expand_fold, .details = "Add"},
    {"Max", VARIADIC("max", TD_NUMBERS), .expand = expand_fold, .details = "Maximum"},
    {"Min", VARIADIC("min", TD_NUMBERS), .expand = expand_fold, .details = "Minimum"},
    {"Mean", VARIADIC("mean", TD_FLOATS), .expand = expand_mean},
};
TD_REGISTER_OPS(ops);
