/* Weighted sums of rows, which all interpolation comes down to. */
#pragma once

#include "compute/cpu/isa.h"

/* to = a * a_weight + b * b_weight, over `count` elements. `to` may be `a`. */
typedef void td_mix_function(void *to, const void *a, double a_weight, const void *b,
                             double b_weight, int64_t count);

typedef struct {
    td_mix_function *mix; /* of floats */
} td_blend_routines;

TD_DECLARE_ROUTINES(td_blend_routines, td_blend);
