/* One element-wise formula over a run of elements, in each dtype that formulas work in. Any thread.
 */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/common/formulas.h"

typedef struct {
    const void *data;
    size_t mask; /* element i is at `i & mask`: SIZE_MAX for a run, 0 for a repeated element */
} td_formula_operand;

typedef struct {
    td_formula formula;
    double alpha, beta;
    td_formula_operand a, b, c; /* all valid, whether or not the formula has them */
    void *result;               /* may be one of the runs */
    size_t count;
} td_formula_run;

void td_formula_on_floats(const td_formula_run *run, td_isa isa);
void td_formula_on_doubles(const td_formula_run *run);
void td_formula_on_integers(const td_formula_run *run, bool is_unsigned);

typedef struct {
    /* Returns false, and does nothing, if the formula has no vector form. */
    bool (*apply)(const td_formula_run *run);
    /* Repeats one element. It may write up to TD_MAX_LANES more past the end. */
    void (*fill)(float *to, float value, size_t count);
} td_formula_routines;
TD_DECLARE_ROUTINES(td_formula_routines, td_vector_formulas);
