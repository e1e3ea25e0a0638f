/* The vector forms of the element-wise formulas that models use most. */
#include "compute/cpu/formulas.h"
#include "compute/cpu/vector/functions.h"

TD_INLINE td_vec truth(td_ivec mask) {
    return td_vec_keep(mask, td_vec_splat(1));
}

TD_INLINE td_vec saturate(td_vec x) {
    return td_vec_min(td_vec_splat(1), td_vec_max(td_vec_zero(), x));
}

/* Floats from 2^23 up have no fraction, so adding that rounds. */
TD_INLINE td_vec nearest(td_vec x) {
    td_vec a = td_vec_abs(x);
    return td_vec_signed_like(td_vec_select(a < 0x1p23F, (a + 0x1p23F) - 0x1p23F, a), x);
}

TD_INLINE td_vec floor_of(td_vec x) {
    return nearest(x) - truth(nearest(x) > x);
}

/* Steps that are too many for TD_ROUNDER are out of bounds anyway. A NaN gives the lower bound. */
TD_INLINE td_vec quantize(td_vec steps, td_vec zero, float low, float high) {
    td_vec q = ((steps + TD_ROUNDER) - TD_ROUNDER) + zero;
    return td_vec_min(td_vec_max(q, td_vec_splat(low)), td_vec_splat(high));
}

TD_INLINE td_vec exp_less_one(td_vec x) {
    td_vec near = x * TD_POLYNOMIAL(x, 0.00138145592F, 0.0083687352F, 0.041668389F, 0.166665211F,
                                    0.49999994F, 1);
    return td_vec_select(td_vec_abs(x) < 0.346F, near, td_vec_exp(x) - 1);
}

/* The second term makes up for what rounding 1 + x lost. */
TD_INLINE td_vec log_one_plus(td_vec x) {
    td_vec sum = x + 1, lost = (x - (sum - 1)) / sum;
    td_vec y = td_vec_log(sum) + td_vec_keep(~td_vec_is_nan(lost), lost);
    return td_vec_select(x == 0, x, y);
}

TD_INLINE td_vec softplus(td_vec x) {
    return td_vec_max(td_vec_zero(), x) + log_one_plus(td_vec_exp(-td_vec_abs(x)));
}

/* The sine, or a quarter turn ahead of it the cosine, to an absolute 2e-7. Pi / 2 is in three
 * parts, whose multiples are exact only up to a bound; past it, the C library takes over. */
TD_INLINE td_vec sine(td_vec x, bool ahead) {
    td_vec rounded = ((x * (float)M_1_PI) + (ahead ? 0.5F : 0)) + TD_ROUNDER;
    td_vec quarters = ((rounded - TD_ROUNDER) * 2) - (float)ahead;
    td_vec r =
        x - (quarters * 1.5703125F) - (quarters * 4.83751297e-4F) - (quarters * 7.54978995e-8F);
    td_vec y = r * TD_POLYNOMIAL(r * r, 2.60536081e-06F, -0.000198094232F, 0.00833306368F,
                                 -0.166666597F, 1);
    y = (td_vec)((td_uvec)y ^ ((td_uvec)rounded << 31));
    td_ivec is_far = td_vec_abs(x) > 8192;
    if (td_vec_any(is_far))
        for (int lane = 0; lane < TD_LANES; lane++)
            y[lane] = !is_far[lane] ? y[lane] : ahead ? cosf(x[lane]) : sinf(x[lane]);
    return y;
}

// clang-format off
#define VECTOR_FORMULAS(X)                                                                         \
    X(COPY, a)                                                                                     \
    X(ADD, a + b)                                                                                  \
    X(SUB, a - b)                                                                                  \
    X(MUL, a * b)                                                                                  \
    X(DIV, a / b)                                                                                  \
    X(MAXIMUM, td_vec_larger(a, b))                                                                \
    X(MINIMUM, td_vec_smaller(a, b))                                                               \
    X(CLIP, td_vec_smaller(td_vec_larger(a, b), c))                                                \
    X(NEG, -a)                                                                                     \
    X(ABS, td_vec_abs(a))                                                                          \
    X(SIGN, td_vec_select(td_vec_is_nan(a), a, truth(a > 0) - truth(a < 0)))                       \
    X(FLOOR, floor_of(a))                                                                          \
    X(CEIL, -floor_of(-a))                                                                         \
    X(ROUND, nearest(a))                                                                           \
    X(QUANTIZE, quantize(a / b, c, alpha, beta))                                                   \
    X(DEQUANTIZE, (a - c) * b)                                                                     \
    X(RECIPROCAL, 1 / a)                                                                           \
    X(SQRT, td_vec_sqrt(a))                                                                        \
    X(EXP, td_vec_exp(a))                                                                          \
    X(EXPM1, exp_less_one(a))                                                                      \
    X(LOG, td_vec_log(a))                                                                          \
    X(LOG1P, log_one_plus(a))                                                                      \
    X(SIN, sine(a, false))                                                                         \
    X(COS, sine(a, true))                                                                          \
    X(ERF, td_vec_erf(a))                                                                          \
    X(TANH, td_vec_tanh(a))                                                                        \
    X(RELU, td_vec_max(td_vec_zero(), a))                                                          \
    X(LEAKY_RELU, td_vec_select(a < 0, a * alpha, a))                                              \
    X(PRELU, td_vec_select(a < 0, a * b, a))                                                       \
    X(ELU, td_vec_select(a < 0, exp_less_one(a) * alpha, a))                                       \
    X(CELU, td_vec_select(a < 0, exp_less_one(a / alpha) * alpha, a))                              \
    X(SIGMOID, td_vec_sigmoid(a))                                                                  \
    X(SWISH, a * td_vec_sigmoid(a * alpha))                                                        \
    X(HARD_SIGMOID, saturate(a * alpha + beta))                                                    \
    X(HARD_SWISH, a * saturate(a * (1.0F / 6) + 0.5F))                                             \
    X(SOFTPLUS, softplus(a))                                                                       \
    X(GELU, td_vec_gelu(a))                                                                        \
    X(GELU_TANH, td_vec_gelu_tanh(a))                                                              \
    X(RELU_GRADIENT, td_vec_keep(b > 0, a))                                                        \
    X(SIGMOID_GRADIENT, a * b * (1 - b))                                                           \
    X(TANH_GRADIENT, a * (1 - b * b))                                                              \
    X(GELU_GRADIENT, a * td_vec_gelu_slope(b))                                                     \
    X(GELU_TANH_GRADIENT, a * td_vec_gelu_tanh_slope(b))                                           \
    X(EQUAL, truth(a == b))                                                                        \
    X(LESS, truth(a < b))                                                                          \
    X(LESS_OR_EQUAL, truth(a <= b))                                                                \
    X(GREATER, truth(a > b))                                                                       \
    X(GREATER_OR_EQUAL, truth(a >= b))                                                             \
    X(IS_NAN, truth(td_vec_is_nan(a)))                                                             \
    X(IS_INF, truth(a == -INFINITY) * (float)!!alpha + truth(a == INFINITY) * (float)!!beta)       \
    X(NOT, truth(a == 0))                                                                          \
    X(AND, truth((a != 0) & (b != 0)))                                                             \
    X(OR, truth((a != 0) | (b != 0)))                                                              \
    X(XOR, truth((a != 0) ^ (b != 0)))                                                             \
    X(WHERE, td_vec_select(a != 0, b, c))

/* Powers that are common, and need no logarithm. */
#define POWERS(X)                                                                                  \
    X(SQUARE, a * a)                                                                               \
    X(CUBE, a * a * a)                                                                             \
    X(ROOT, td_vec_select(a == -INFINITY, -a, td_vec_sqrt(a) + 0))
// clang-format on

/* Takes whole vectors, and a repeated element as one vector of copies. */
typedef void loop_function(const td_formula_run *run);

#define LOAD(operand) td_vec_load((const float *)(operand).data + (i & (operand).mask))
#define DEFINE_LOOP(name, expression)                                                              \
    static void loop_##name(const td_formula_run *run) {                                           \
        const td_formula_run own = *run;                                                           \
        const float alpha = (float)own.alpha, beta = (float)own.beta;                              \
        for (size_t i = 0; i < own.count; i += TD_LANES) {                                         \
            td_vec a = LOAD(own.a), b = LOAD(own.b), c = LOAD(own.c);                              \
            (void)b, (void)c, (void)alpha, (void)beta;                                             \
            td_vec_store((float *)own.result + i, (expression));                                   \
        }                                                                                          \
    }
VECTOR_FORMULAS(DEFINE_LOOP)
POWERS(DEFINE_LOOP)

#define LIST_LOOP(name, expression) [TD_FORMULA_##name] = loop_##name,
static loop_function *const loops[TD_FORMULA_COUNT] = {VECTOR_FORMULAS(LIST_LOOP)};

/* With one scale and zero point, into bytes. */
static void quantize_per_tensor(const td_formula_run *run) {
    const td_formula_run own = *run;
    const float scale = *(const float *)own.b.data, inverse = 1 / scale;
    const float zero = *(const float *)own.c.data;
    const td_vec low = td_vec_splat((float)own.alpha), high = td_vec_splat((float)own.beta);
    for (size_t i = 0; i < own.count; i += TD_LANES) {
        td_vec q = td_vec_rounded_quotient(LOAD(own.a), scale, inverse) + zero;
        td_vec_store((float *)own.result + i, td_vec_min(td_vec_max(q, low), high));
    }
}

static loop_function *choose_loop(const td_formula_run *run) {
    if (run->formula == TD_FORMULA_QUANTIZE && !run->b.mask && !run->c.mask &&
        run->beta <= UINT8_MAX)
        return quantize_per_tensor;
    if (run->formula != TD_FORMULA_POW || run->b.mask)
        return loops[run->formula];
    float exponent = *(const float *)run->b.data;
    return exponent == 1      ? loop_COPY
           : exponent == 2    ? loop_SQUARE
           : exponent == 3    ? loop_CUBE
           : exponent == 0.5F ? loop_ROOT
           : exponent == -1   ? loop_RECIPROCAL
                              : NULL;
}

static bool apply(const td_formula_run *run) {
    loop_function *loop = choose_loop(run);
    if (!loop)
        return false;
    td_formula_run part = *run;
    td_formula_operand *operands[] = {&part.a, &part.b, &part.c};
    float buffers[TD_COUNT_OF(operands)][TD_LANES], tail[TD_LANES];
    for (size_t i = 0; i < TD_COUNT_OF(operands); i++) {
        if (operands[i]->mask)
            continue;
        td_vec_store(buffers[i], td_vec_splat(*(const float *)operands[i]->data));
        operands[i]->data = buffers[i];
    }
    int rest = (int)(run->count % TD_LANES);
    size_t whole = run->count - (size_t)rest;
    part.count = whole;
    if (whole > 0)
        loop(&part);
    if (rest == 0)
        return true;

    for (size_t i = 0; i < TD_COUNT_OF(operands); i++) {
        if (!operands[i]->mask)
            continue;
        td_vec_store(buffers[i], td_vec_load_part((const float *)operands[i]->data + whole, rest));
        operands[i]->data = buffers[i];
    }
    part.result = tail;
    part.count = TD_LANES;
    loop(&part);
    td_vec_store_part((float *)run->result + whole, td_vec_load(tail), rest);
    return true;
}

static void fill(float *to, float value, size_t count) {
    for (size_t i = 0; i < count; i += TD_LANES)
        td_vec_store(to + i, td_vec_splat(value));
}

const td_formula_routines TD_VARIANT(td_vector_formulas) = {apply, fill};
