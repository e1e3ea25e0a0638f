/* The rotation of one head by RotatePairs (compute/ops/nn/rotary.c), for each instruction set. */
#pragma once

#include "compute/cpu/isa.h"

/* Writes the first 2 * `pairs` elements of `y`. */
typedef void td_rotate_function(float *y, const float *x, const float *cosines, const float *sines,
                                int64_t pairs);

typedef struct {
    td_rotate_function *halves, *neighbours;
} td_rotary_routines;

TD_DECLARE_ROUTINES(td_rotary_routines, td_rotary);
