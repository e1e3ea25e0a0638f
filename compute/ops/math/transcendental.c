/* Exponentials, logarithms, and the circular and hyperbolic functions. */
#include "compute/ops/common/elementwise.h"

static td_value *square_plus(td_builder *b, td_value *x, double term) {
    return td_plus(b, TD_OP(b, "Mul", x, x), term);
}

static td_value *one_less_square(td_builder *b, td_value *x) {
    return TD_OP(b, "Neg", square_plus(b, x, -1));
}

static td_value *over_root(td_builder *b, td_value *dividend, td_value *x) {
    return TD_OP(b, "Div", dividend, TD_OP(b, "Sqrt", x));
}

TD_UNARY_GRADIENT(exp_gradient, TD_OP(b, "Mul", dy, y))
TD_UNARY_GRADIENT(expm1_gradient, TD_OP(b, "Mul", dy, TD_OP(b, "Exp", x)))
TD_UNARY_GRADIENT(log_gradient, td_zero_if_unselected(b, dy, TD_OP(b, "Div", dy, x)))
TD_UNARY_GRADIENT(log1p_gradient,
                  td_zero_if_unselected(b, dy, TD_OP(b, "Div", dy, td_plus(b, x, 1))))
TD_UNARY_GRADIENT(erf_gradient, TD_OP(b, "Mul", td_times(b, dy, M_2_SQRTPI),
                                      TD_OP(b, "Exp", TD_OP(b, "Neg", TD_OP(b, "Mul", x, x)))))
TD_UNARY_GRADIENT(sin_gradient, TD_OP(b, "Mul", dy, TD_OP(b, "Cos", x)))
TD_UNARY_GRADIENT(cos_gradient, TD_OP(b, "Mul", dy, TD_OP(b, "Neg", TD_OP(b, "Sin", x))))
TD_UNARY_GRADIENT(tan_gradient, TD_OP(b, "Mul", dy, square_plus(b, y, 1)))
TD_UNARY_GRADIENT(asin_gradient, over_root(b, dy, one_less_square(b, x)))
TD_UNARY_GRADIENT(acos_gradient, TD_OP(b, "Neg", over_root(b, dy, one_less_square(b, x))))
TD_UNARY_GRADIENT(atan_gradient, TD_OP(b, "Div", dy, square_plus(b, x, 1)))
TD_UNARY_GRADIENT(sinh_gradient, TD_OP(b, "Mul", dy, TD_OP(b, "Cosh", x)))
TD_UNARY_GRADIENT(cosh_gradient, TD_OP(b, "Mul", dy, TD_OP(b, "Sinh", x)))
TD_UNARY_GRADIENT(tanh_gradient, TD_OP(b, "TanhGradient", dy, y))
TD_UNARY_GRADIENT(asinh_gradient, over_root(b, dy, square_plus(b, x, 1)))
TD_UNARY_GRADIENT(acosh_gradient, over_root(b, dy, square_plus(b, x, -1)))
TD_UNARY_GRADIENT(atanh_gradient, TD_OP(b, "Div", dy, one_less_square(b, x)))

#define OPERAND TD_UNARY("input", "output", TD_FLOATS)

static const td_op ops[] = {
    {"Exp", OPERAND, TD_FORMULA(EXP), .gradient = exp_gradient},
    {"Expm1", OPERAND, TD_FORMULA(EXPM1), .gradient = expm1_gradient},
    {"Log", OPERAND, TD_FORMULA(LOG), .gradient = log_gradient},
    {"Log1p", OPERAND, TD_FORMULA(LOG1P), .gradient = log1p_gradient},
    {"Erf", OPERAND, TD_FORMULA(ERF), .gradient = erf_gradient},
    {"Sin", OPERAND, TD_FORMULA(SIN), .gradient = sin_gradient},
    {"Cos", OPERAND, TD_FORMULA(COS), .gradient = cos_gradient},
    {"Tan", OPERAND, TD_FORMULA(TAN), .gradient = tan_gradient},
    {"Asin", OPERAND, TD_FORMULA(ASIN), .gradient = asin_gradient},
    {"Acos", OPERAND, TD_FORMULA(ACOS), .gradient = acos_gradient},
    {"Atan", OPERAND, TD_FORMULA(ATAN), .gradient = atan_gradient},
    {"Sinh", OPERAND, TD_FORMULA(SINH), .gradient = sinh_gradient},
    {"Cosh", OPERAND, TD_FORMULA(COSH), .gradient = cosh_gradient},
    {"Tanh", OPERAND, TD_FORMULA(TANH), .gradient = tanh_gradient},
    {"Asinh", OPERAND, TD_FORMULA(ASINH), .gradient = asinh_gradient},
    {"Acosh", OPERAND, TD_FORMULA(ACOSH), .gradient = acosh_gradient},
    {"Atanh", OPERAND, TD_FORMULA(ATANH), .gradient = atanh_gradient},
    {"TanhGradient", TD_BINARY("dY", "Y", "dX", TD_FLOATS), TD_FORMULA(TANH_GRADIENT),
     .flags = TD_OP_INTERNAL},
};
TD_REGISTER_OPS(ops);
