/* The transposition of a block of four-byte elements. */
#pragma once

#include "compute/cpu/isa.h"

typedef struct {
    /* to[row * to_stride + column] = from[column * from_stride + row], bit for bit. */
    void (*block)(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                  int64_t rows, int64_t columns);
} td_transposition_routines;

TD_DECLARE_ROUTINES(td_transposition_routines, td_transposition);
