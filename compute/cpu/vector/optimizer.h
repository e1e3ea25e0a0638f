/* The inner loops of optimizer steps, in float32. */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/optimizer.h"

typedef struct {
    /* Updates `count` elements of each of the rule's states in place. */
    void (*update)(const td_update_rule *rule, float *const *states, const float *gradient,
                   int64_t count);
    float (*sum_of_squares)(const float *x, int64_t count);
} td_optimizer_routines;

TD_DECLARE_ROUTINES(td_optimizer_routines, td_optimizer_loops);
