/* The scalar loops of the element-wise formulas. A float32 formula that has no vector form goes
 * through the float64 loop, and is rounded afterwards. */
#include "compute/cpu/formulas.h"

#include <assert.h>

#define AT(type, operand, i) ((const type *)(operand).data)[(i) & (operand).mask]

#define LOOP(type, name, expression)                                                               \
    case TD_FORMULA_##name:                                                                        \
        for (size_t i = 0; i < own.count; i++) {                                                   \
            type a = AT(type, own.a, i), b = AT(type, own.b, i), c = AT(type, own.c, i);           \
            (void)b, (void)c;                                                                      \
            ((type *)own.result)[i] = (expression);                                                \
        }                                                                                          \
        break;
#define REAL_LOOP(name, expression) LOOP(real, name, expression)
#define INTEGER_LOOP(name, expression) LOOP(int64_t, name, expression)

typedef double real;

void td_formula_on_doubles(const td_formula_run *run) {
    const td_formula_run own = *run; /* a copy, so the compiler knows that no store changes it */
    const real alpha = own.alpha, beta = own.beta;
    switch (own.formula) {
        TD_REAL_FORMULAS(REAL_LOOP)
    default:
        assert(!"the formula has no real form");
    }
}

void td_formula_on_integers(const td_formula_run *run, bool is_unsigned) {
    const td_formula_run own = *run;
    switch (own.formula) {
        TD_INTEGER_FORMULAS(INTEGER_LOOP)
        TD_BIT_FORMULAS(INTEGER_LOOP)
    default:
        assert(!"the formula has no integer form");
    }
}

void td_formula_on_floats(const td_formula_run *run, td_isa isa) {
    if (td_vector_formulas(isa)->apply(run))
        return;
    double a[64], b[64], c[64];
    td_formula_run wide = *run;
    wide.a = (td_formula_operand){a, SIZE_MAX};
    wide.b = (td_formula_operand){b, SIZE_MAX};
    wide.c = (td_formula_operand){c, SIZE_MAX};
    wide.result = a;
    for (size_t first = 0; first < run->count; first += wide.count) {
        wide.count = TD_MIN(TD_COUNT_OF(a), run->count - first);
        for (size_t i = 0; i < wide.count; i++) {
            a[i] = AT(float, run->a, first + i);
            b[i] = AT(float, run->b, first + i);
            c[i] = AT(float, run->c, first + i);
        }
        td_formula_on_doubles(&wide);
        for (size_t i = 0; i < wide.count; i++)
            ((float *)run->result)[first + i] = (float)a[i];
    }
}
