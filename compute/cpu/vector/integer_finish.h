/* Turns a block of an 8-bit product's raw sums into its results. Any thread. */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/quantized/integer_product.h"

/* The raw sums are of unsigned bytes a and signed bytes b, with zero points to match. Then
 *
 *     sum of (a - a_zero) (b - b_zero) = raw - b_zero * (sum of a) - a_zero * (sum of (b - b_zero))
 *
 * Arrays that have an element for each column start at the block's first. */
typedef struct {
    int64_t rows, columns;
    const int32_t
        *sums; /* each row may be read to the end of a whole vector, as may the next two */
    int64_t sum_stride;
    const int32_t *b_zeros, *b_totals;

    /* For each row, or only for the first if `rows_are_alike`. */
    const int32_t *a_zeros;
    const float *a_scales;
    bool rows_are_alike;
    const int32_t *a_sums; /* for each row; NULL if the raw sums have b's zero points taken off */

    const int32_t *bias;
    const float *scale, *shift;
    const void *residual;
    td_dtype residual_dtype;
    int64_t residual_stride;
    const td_integer_epilogue *epilogue;
    void *c;
    int64_t c_stride;
} td_integer_block;

typedef struct {
    void (*finish)(const td_integer_block *block);
} td_integer_finish_routines;
TD_DECLARE_ROUTINES(td_integer_finish_routines, td_integer_finish);
