/* The inner loops of compute/cpu/gemm.h, for each instruction set. */
#pragma once

#include "compute/cpu/gemm.h"

typedef struct {
    /* The sums that the microkernel keeps in registers. Blocks are best cut at multiples. */
    int strip_rows, strip_columns;

    void (*run_block)(const td_gemm_block *block);
    void (*apply_epilogue)(const td_epilogue *epilogue, float *c, int64_t row_stride, int64_t rows,
                           int64_t columns);
    void (*pack)(float *panels, const float *b, int64_t row_stride, int64_t column_stride,
                 int64_t depth, int64_t columns);

    /* to[i * to_stride + j] = from[i * row_stride + j * column_stride] */
    void (*gather)(float *to, int64_t to_stride, const float *from, int64_t row_stride,
                   int64_t column_stride, int64_t rows, int64_t columns);

    /* Adds to sums[j] the dot product of `x` and row j of `y`, for `count` rows. */
    void (*add_dots)(float *sums, const float *x, const float *y, int64_t y_stride, int64_t count,
                     int64_t depth);
} td_gemm_routines;

TD_DECLARE_ROUTINES(td_gemm_routines, td_gemm_loops);
