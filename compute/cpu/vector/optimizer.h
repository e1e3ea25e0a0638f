/* The inner loops of optimizer steps, in float32. */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/optimizers/optimizer.h"

/* Where a run of elements starts, in a parameter's states and in its gradient. */
typedef struct {
    int64_t state, gradient;
} td_update_run;

typedef struct {
    /* Updates `length` elements of each run, in order and in place. */
    void (*update)(const td_update_rule *rule, float *const *states, const float *gradient,
                   const td_update_run *runs, int64_t count, int64_t length);
    float (*sum_of_squares)(const float *x, int64_t count);
} td_optimizer_routines;

TD_DECLARE_ROUTINES(td_optimizer_routines, td_optimizer_loops);
