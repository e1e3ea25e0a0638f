/* The numbers of compute/ops/math/philox.h, many blocks at a time. */
#pragma once

#include "compute/cpu/isa.h"

typedef struct {
    /* `count` uniform floats, from the start of a block on. */
    void (*uniform)(float *y, const int64_t *key, uint64_t block, int64_t count);
} td_draw_routines;
TD_DECLARE_ROUTINES(td_draw_routines, td_vector_draw);
