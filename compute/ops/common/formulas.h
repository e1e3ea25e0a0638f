/* The formula of each element-wise op, written once in the C that CUDA also compiles.
 *
 * A back end expands a list where the operands `a`, `b` and `c` are in scope. Real formulas also
 * see the parameters `alpha` and `beta`, and all five have the type `real`, which the back end
 * defines. Integer operands of any width are int64_t, the result is wrapped to its own width, and
 * `is_unsigned` says that they hold the bits of a uint64. A bool is 0 or 1 in both. */
#pragma once

#include "compute/core/portable.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

/* These keep a NaN of either operand. */
#define TD_LARGER(x, y) ((x) > (y) || isnan(x) ? (x) : (y))
#define TD_SMALLER(x, y) ((x) < (y) || isnan(x) ? (x) : (y))
#define TD_SATURATE(x) ((x) < 0 ? (real)0 : (x) > 1 ? (real)1 : (x))
#define TD_LOGISTIC(x) (1 / (1 + exp(-(x))))
#define TD_NORMAL_BELOW(x) (erfc(-(x) * (real)0.70710678118654752) / 2)
#define TD_NORMAL_DENSITY(x) (exp(-(x) * (x) / 2) * (real)0.39894228040143268)
/* The tanh form of Gelu is x times the logistic of x * TD_GELU_RATE(x, 1). */
#define TD_GELU_RATE(x, n) ((real)1.5957691216057308 * (1 + (real)((n)*0.044715) * (x) * (x)))
#define TD_GELU_GATE(x) TD_LOGISTIC((x)*TD_GELU_RATE(x, 1))

// clang-format off
#define TD_REAL_FORMULAS(X)                                                                        \
    X(COPY, a)                                                                                     \
    X(ADD, a + b)                                                                                  \
    X(SUB, a - b)                                                                                  \
    X(MUL, a * b)                                                                                  \
    X(DIV, a / b)                                                                                  \
    X(POW, pow(a, b))                                                                              \
    X(TRUNCATED_MOD, fmod(a, b))                                                                   \
    X(FLOORED_MOD, fmod(a, b) == 0 ? copysign((real)0, b)                                          \
                                   : fmod(a, b) + ((a < 0) != (b < 0) ? b : 0))                    \
    X(MAXIMUM, TD_LARGER(a, b))                                                                    \
    X(MINIMUM, TD_SMALLER(a, b))                                                                   \
    X(CLIP, TD_SMALLER(TD_LARGER(a, b), c))                                                        \
    X(CLAMP, TD_SMALLER(TD_LARGER(a, alpha), beta))                                                \
    X(NEG, -a)                                                                                     \
    X(ABS, fabs(a))                                                                                \
    X(SIGN, isnan(a) ? a : (real)((a > 0) - (a < 0)))                                              \
    X(FLOOR, floor(a))                                                                             \
    X(CEIL, ceil(a))                                                                               \
    X(ROUND, rint(a))                                                                              \
    X(QUANTIZE, fmin(fmax(rint(a / b) + c, alpha), beta))                                          \
    X(DEQUANTIZE, (a - c) * b)                                                                     \
    X(RECIPROCAL, 1 / a)                                                                           \
    X(SQRT, sqrt(a))                                                                               \
    X(EXP, exp(a))                                                                                 \
    X(EXPM1, expm1(a))                                                                             \
    X(LOG, log(a))                                                                                 \
    X(LOG1P, log1p(a))                                                                             \
    X(ERF, erf(a))                                                                                 \
    X(SIN, sin(a))                                                                                 \
    X(COS, cos(a))                                                                                 \
    X(TAN, tan(a))                                                                                 \
    X(ASIN, asin(a))                                                                               \
    X(ACOS, acos(a))                                                                               \
    X(ATAN, atan(a))                                                                               \
    X(SINH, sinh(a))                                                                               \
    X(COSH, cosh(a))                                                                               \
    X(TANH, tanh(a))                                                                               \
    X(ASINH, asinh(a))                                                                             \
    X(ACOSH, acosh(a))                                                                             \
    X(ATANH, atanh(a))                                                                             \
    X(RELU, a < 0 ? 0 : a)                                                                         \
    X(LEAKY_RELU, a < 0 ? alpha * a : a)                                                           \
    X(PRELU, a < 0 ? b * a : a)                                                                    \
    X(ELU, a < 0 ? alpha * expm1(a) : a)                                                           \
    X(CELU, a < 0 ? alpha * expm1(a / alpha) : a)                                                  \
    X(SIGMOID, TD_LOGISTIC(a))                                                                     \
    X(SWISH, a * TD_LOGISTIC(alpha * a))                                                           \
    X(HARD_SIGMOID, TD_SATURATE(alpha * a + beta))                                                 \
    X(HARD_SWISH, a * TD_SATURATE(a / 6 + (real)0.5))                                              \
    X(SOFTPLUS, (a > 0 ? a : 0) + log1p(exp(-fabs(a))))                                            \
    X(GELU, a * TD_NORMAL_BELOW(a))                                                                \
    X(GELU_TANH, a * TD_GELU_GATE(a))                                                              \
    /* `a` is the output's gradient; `b` is the output for the first three, else the input. */     \
    X(RELU_GRADIENT, b > 0 ? a : 0)                                                                \
    X(SIGMOID_GRADIENT, a * b * (1 - b))                                                           \
    X(TANH_GRADIENT, a * (1 - b * b))                                                              \
    X(GELU_GRADIENT, a * (TD_NORMAL_BELOW(b) + b * TD_NORMAL_DENSITY(b)))                          \
    X(GELU_TANH_GRADIENT,                                                                          \
      a * TD_GELU_GATE(b) * (1 + (1 - TD_GELU_GATE(b)) * b * TD_GELU_RATE(b, 3)))                  \
    X(EQUAL, a == b)                                                                               \
    X(LESS, a < b)                                                                                 \
    X(LESS_OR_EQUAL, a <= b)                                                                       \
    X(GREATER, a > b)                                                                              \
    X(GREATER_OR_EQUAL, a >= b)                                                                    \
    X(IS_NAN, isnan(a) != 0)                                                                       \
    X(IS_INF, isinf(a) && (a < 0 ? alpha : beta) != 0)                                             \
    X(NOT, a == 0)                                                                                 \
    X(AND, a != 0 && b != 0)                                                                       \
    X(OR, a != 0 || b != 0)                                                                        \
    X(XOR, (a != 0) != (b != 0))                                                                   \
    X(WHERE, a != 0 ? b : c)

#define TD_WRAPPING(x, operator, y) ((int64_t)((uint64_t)(x) operator (uint64_t)(y)))
#define TD_NEGATIVE(x) (!is_unsigned && (x) < 0)
#define TD_BELOW(x, y) (is_unsigned ? (uint64_t)(x) < (uint64_t)(y) : (x) < (y))

/* The integer forms of formulas above. */
#define TD_INTEGER_FORMULAS(X)                                                                     \
    X(COPY, a)                                                                                     \
    X(ADD, TD_WRAPPING(a, +, b))                                                                   \
    X(SUB, TD_WRAPPING(a, -, b))                                                                   \
    X(MUL, TD_WRAPPING(a, *, b))                                                                   \
    X(DIV, td_integer_quotient(a, b, is_unsigned))                                                 \
    X(POW, td_integer_power(a, b, is_unsigned))                                                    \
    X(TRUNCATED_MOD, td_integer_remainder(a, b, is_unsigned))                                      \
    X(FLOORED_MOD, td_integer_modulus(a, b, is_unsigned))                                          \
    X(MAXIMUM, TD_BELOW(a, b) ? b : a)                                                             \
    X(MINIMUM, TD_BELOW(a, b) ? a : b)                                                             \
    X(CLIP, TD_BELOW(c, a) || TD_BELOW(c, b) ? c : TD_BELOW(a, b) ? b : a)                         \
    X(NEG, TD_WRAPPING(0, -, a))                                                                   \
    X(ABS, TD_NEGATIVE(a) ? TD_WRAPPING(0, -, a) : a)                                              \
    X(SIGN, TD_NEGATIVE(a) ? -1 : a != 0)                                                          \
    X(RELU, a < 0 ? 0 : a)                                                                         \
    X(PRELU, TD_NEGATIVE(a) ? TD_WRAPPING(a, *, b) : a)                                            \
    X(EQUAL, a == b)                                                                               \
    X(LESS, TD_BELOW(a, b))                                                                        \
    X(LESS_OR_EQUAL, !TD_BELOW(b, a))                                                              \
    X(GREATER, TD_BELOW(b, a))                                                                     \
    X(GREATER_OR_EQUAL, !TD_BELOW(a, b))                                                           \
    X(NOT, !a)                                                                                     \
    X(AND, a & b)                                                                                  \
    X(OR, a | b)                                                                                   \
    X(XOR, a ^ b)                                                                                  \
    X(WHERE, a ? b : c)

/* Those that have no real form. */
#define TD_BIT_FORMULAS(X)                                                                         \
    X(COMPLEMENT, ~a)                                                                              \
    X(SHIFT_LEFT, (uint64_t)b < 64 ? TD_WRAPPING(a, <<, b) : 0)                                    \
    X(SHIFT_RIGHT, (uint64_t)b >= 64 ? -(int64_t)TD_NEGATIVE(a)                                    \
                                     : is_unsigned ? TD_WRAPPING(a, >>, b) : a >> b)

typedef enum {
#define TD_ENUMERATE(name, expression) TD_FORMULA_##name,
    TD_REAL_FORMULAS(TD_ENUMERATE)
    TD_BIT_FORMULAS(TD_ENUMERATE)
#undef TD_ENUMERATE
    TD_FORMULA_COUNT
} td_formula;
// clang-format on

/* Each of these gives some result for any operands, also those that td_integer_fault refuses. */

TD_PORTABLE int64_t td_integer_quotient(int64_t a, int64_t b, bool is_unsigned) {
    if (b == 0)
        return 0;
    if (is_unsigned)
        return TD_WRAPPING(a, /, b);
    return b == -1 ? TD_WRAPPING(0, -, a) : a / b;
}

TD_PORTABLE int64_t td_integer_remainder(int64_t a, int64_t b, bool is_unsigned) {
    return TD_WRAPPING(a, -, TD_WRAPPING(td_integer_quotient(a, b, is_unsigned), *, b));
}

/* With the sign of `b`. */
TD_PORTABLE int64_t td_integer_modulus(int64_t a, int64_t b, bool is_unsigned) {
    int64_t rest = td_integer_remainder(a, b, is_unsigned);
    return rest != 0 && TD_NEGATIVE(rest) != TD_NEGATIVE(b) ? TD_WRAPPING(rest, +, b) : rest;
}

/* A negative power is truncated, like a quotient. */
TD_PORTABLE int64_t td_integer_power(int64_t a, int64_t b, bool is_unsigned) {
    if (TD_NEGATIVE(b) && a != 1 && a != -1)
        return 0;
    uint64_t power = 1, square = (uint64_t)a;
    for (uint64_t bits = (uint64_t)b; bits; bits >>= 1, square *= square)
        power *= bits & 1 ? square : 1;
    return (int64_t)power;
}

typedef enum { TD_NO_FAULT, TD_DIVISION_BY_ZERO, TD_QUOTIENT_OVERFLOWS } td_arithmetic_fault;

TD_PORTABLE bool td_formula_divides(td_formula formula) {
    return formula == TD_FORMULA_DIV || formula == TD_FORMULA_POW ||
           formula == TD_FORMULA_TRUNCATED_MOD || formula == TD_FORMULA_FLOORED_MOD;
}

/* Why a formula that divides must fail. `lowest` is the least value of the result's dtype. */
TD_PORTABLE td_arithmetic_fault td_integer_fault(td_formula formula, int64_t a, int64_t b,
                                                 int64_t lowest) {
    bool divides_by_zero = formula == TD_FORMULA_POW ? a == 0 && b < 0 && lowest < 0 : b == 0;
    if (divides_by_zero)
        return TD_DIVISION_BY_ZERO;
    bool overflows = formula == TD_FORMULA_DIV && lowest < 0 && a == lowest && b == -1;
    return overflows ? TD_QUOTIENT_OVERFLOWS : TD_NO_FAULT;
}
