/* OpenBLAS, which multiplies float64 inside the pool's tiles. It is loaded on first use, since it
 * is large and most servers never need it, and it starts no threads. Any thread. */
#pragma once

#include "protocol/status.h"

#include <stdint.h>

TD_MUST_USE td_status td_blas_load(td_error *error);

/* Row i of a matrix starts at data + i * stride; or column i, if it is transposed. */
typedef struct {
    const double *data;
    int stride;
    bool transposed;
} td_blas_matrix;

/* C = A B, or C += A B. Only after td_blas_load has succeeded. */
void td_blas_multiply(int rows, int columns, int depth, td_blas_matrix a, td_blas_matrix b,
                      double *c, int c_stride, bool accumulate);
