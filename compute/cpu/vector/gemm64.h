/* The product of two blocks of float64 matrices. It allocates nothing. Any thread. */
#pragma once

#include "compute/cpu/isa.h"

#define TD_GEMM64_MAX_COLUMNS 192

/* C = A B, or C += A B. Strides count elements, and the columns of C are adjacent. */
typedef struct {
    int64_t rows, columns, depth; /* each at least 1 */
    const double *a, *b;
    double *c;
    int64_t a_row_stride, a_depth_stride;
    int64_t b_depth_stride, b_column_stride;
    int64_t c_row_stride;
    bool accumulate;
} td_gemm64_block;

typedef struct {
    /* `scratch` is a tile's, of TD_SCRATCH_BYTES. */
    void (*multiply)(const td_gemm64_block *block, void *scratch);
} td_gemm64_routines;

TD_DECLARE_ROUTINES(td_gemm64_routines, td_gemm64);
