/* The product of 8-bit integers, which lies under the quantized products and convolutions:
 *
 *     sums[rows, columns] = (A - its zero points) (B - its zero points) + bias
 *
 * The sums are exact in int32, and so equal on every processor. They are stored as they are, or go
 * through the float epilogue of compute/ops/quantized/integer_product.h. No row affects another.
 * Nothing here allocates. */
#pragma once

#include "compute/core/byte_panels.h"
#include "compute/cpu/isa.h"
#include "compute/ops/quantized/integer_product.h"

/* `count` elements that each serve an equal run of the rows or the columns; none if it is 0. */
typedef struct {
    const void *data;
    int64_t count;
} td_spread;

typedef struct {
    int64_t rows;

    /* A is a row-major matrix; or, with a window, the patches of channels-last images. Each of the
     * `groups` of its channels then makes an equal part of the columns. */
    const void *a;
    td_dtype a_dtype;
    td_spread a_zero_points; /* with a window, one for all the images or for each */
    const td_window *window;
    int64_t groups; /* 1 without a window */

    td_byte_panels b;        /* from 1 to TD_MAX_INTEGER_DEPTH deep */
    td_dtype b_dtype;        /* before it was packed */
    td_spread b_zero_points; /* one for all the columns, or for each */

    const int32_t *bias;        /* [columns], or NULL */
    td_spread row_scales;       /* float32 */
    const float *scale, *shift; /* [columns], or NULL */
    const void *residual;       /* like C, or NULL */
    td_dtype residual_dtype;
    bool repeats_residual; /* it is one row, for all those of C */
    td_integer_epilogue epilogue;

    void *c;              /* of the epilogue's dtype */
    int64_t c_row_stride; /* and the residual's */
} td_integer_gemm;

/* On the pool. */
TD_MUST_USE td_status td_integer_gemm_run(td_job *job, const td_integer_gemm *gemm);

/* Columns [first, end) on the calling thread, such as inside a tile. It uses up to
 * TD_INTEGER_SCRATCH_BYTES of `scratch`, which is aligned. */
void td_integer_gemm_run_serial(td_isa isa, const td_integer_gemm *gemm, int64_t first, int64_t end,
                                void *scratch);
#define TD_INTEGER_SCRATCH_BYTES ((size_t)5 << 18)
