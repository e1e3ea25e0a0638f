/* The vector forms of element-wise formulas, against the C library in double. */
#include "compute/cpu/formulas.h"
#include "fenced.h"

#include <float.h>
#include <string.h>

static td_formula_run run_of(td_formula formula, const void *a, const void *b, const void *c,
                             void *result, size_t count) {
    return (td_formula_run){.formula = formula,
                            .alpha = 1,
                            .beta = 0.25,
                            .a = {a, SIZE_MAX},
                            .b = {b, SIZE_MAX},
                            .c = {c, SIZE_MAX},
                            .result = result,
                            .count = count};
}

static void expect_as_in_double(td_isa isa, const td_formula_run *run) {
    td_formula_on_floats(run, isa);
    for (size_t i = 0; i < run->count; i++) {
        double a = ((const float *)run->a.data)[i & run->a.mask];
        double b = ((const float *)run->b.data)[i & run->b.mask];
        double c = ((const float *)run->c.data)[i & run->c.mask], y;
        td_formula_run wide = run_of(run->formula, &a, &b, &c, &y, 1);
        td_formula_on_doubles(&wide);
        EXPECT_NEAR(((float *)run->result)[i], y, 1e-6, 3e-6, "formula %d of %g, %g and %g, on %s",
                    run->formula, a, b, c, td_isa_name(isa));
    }
}

Test(formulas, each_is_right_at_every_length_and_stays_within_its_operands) {
    float *ends[] = {fence(), fence(), fence(), fence()};
    EACH_ISA(isa) EACH_LENGTH(length) {
        for (td_formula formula = 0; formula <= TD_FORMULA_WHERE; formula++) {
            bool repeats = (length + formula) % 2;
            td_formula_run run =
                run_of(formula, noise(ends[0], length, 4), noise(ends[1], repeats ? 1 : length, 4),
                       noise(ends[2], length, 4), ends[3] - length, (size_t)length);
            run.b.mask = repeats ? 0 : SIZE_MAX;
            expect_as_in_double(isa, &run);
        }
    }
}

Test(formulas, nan_and_the_infinities_come_out_as_in_double) {
    const float x[] = {NAN, INFINITY, -INFINITY, 0, -0.0F, 1, -1, FLT_MAX, -FLT_MAX, FLT_TRUE_MIN};
    float y[TD_COUNT_OF(x)];
    EACH_ISA(isa) for (td_formula formula = 0; formula <= TD_FORMULA_WHERE; formula++) {
        /* Where the plain formula multiplies 0 by an infinity, these give the limit instead. */
        if (formula >= TD_FORMULA_GELU && formula <= TD_FORMULA_GELU_TANH_GRADIENT)
            continue;
        for (size_t other = 0; other < TD_COUNT_OF(x); other++) {
            td_formula_run run = run_of(formula, x, &x[other], x, y, TD_COUNT_OF(x));
            run.b.mask = 0;
            expect_as_in_double(isa, &run);
        }
    }
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double softplus(double x) {
    return x > 40 ? x : log1p(exp(x));
}

static double gelu(double x) {
    return x * erfc(-x / sqrt(2)) / 2;
}

static double gelu_tanh(double x) {
    return x * (1 + tanh(sqrt(2 / M_PI) * (x + (0.044715 * x * x * x)))) / 2;
}

Test(formulas, functions_keep_their_accuracy_over_all_floats) {
    const struct {
        td_formula formula;
        double (*exact)(double);
        double relative, absolute;
    } functions[] = {
        {TD_FORMULA_EXP, exp, 2.4e-7, FLT_TRUE_MIN},
        {TD_FORMULA_EXPM1, expm1, 6e-7, 0},
        {TD_FORMULA_LOG, log, 2.4e-7, 0},
        {TD_FORMULA_LOG1P, log1p, 3e-7, 0},
        {TD_FORMULA_SIN, sin, 0, 2e-7},
        {TD_FORMULA_COS, cos, 0, 2e-7},
        {TD_FORMULA_TANH, tanh, 3e-7, 0},
        {TD_FORMULA_ERF, erf, 3e-7, FLT_TRUE_MIN},
        {TD_FORMULA_SIGMOID, sigmoid, 3e-7, FLT_TRUE_MIN},
        {TD_FORMULA_SOFTPLUS, softplus, 4e-7, FLT_TRUE_MIN},
        {TD_FORMULA_GELU, gelu, 2e-7, 5e-7},
        {TD_FORMULA_GELU_TANH, gelu_tanh, 2e-7, 5e-7},
        {TD_FORMULA_ROUND, rint, 0, 0},
        {TD_FORMULA_FLOOR, floor, 0, 0},
    };
    enum { COUNT = 1 << 16 };
    static float x[COUNT], y[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        memcpy(&x[i], &(uint32_t){i * 65537}, sizeof *x);
    EACH_ISA(isa) for (size_t f = 0; f < TD_COUNT_OF(functions); f++) {
        td_formula_run run = run_of(functions[f].formula, x, x, x, y, COUNT);
        td_formula_on_floats(&run, isa);
        for (size_t i = 0; i < COUNT; i++)
            EXPECT_NEAR(y[i], functions[f].exact(x[i]), functions[f].relative,
                        functions[f].absolute, "function %zu of %.9g, on %s", f, x[i],
                        td_isa_name(isa));
    }
}
