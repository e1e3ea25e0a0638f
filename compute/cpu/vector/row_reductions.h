/* Vector routines that fold or normalise float32 rows. Lengths are positive unless they say so. */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/nn/normalization.h"

#define TD_REDUCE_COLUMNS 1024

/* The operands of one row of a norm's gradient. All but `dy` and `x` may be NULL. */
typedef struct {
    const void *dy, *x, *scale;
    void *dx;
    void *scale_sums, *bias_sums; /* added to */
} td_norm_gradient_row;

typedef struct {
    /* For a mean, both give the sum. The first folds a line of any length. The second folds any
     * number of rows, `stride` apart, of at most TD_REDUCE_COLUMNS elements. */
    float (*reduce_line)(td_reduction kind, const float *x, int64_t length);
    void (*reduce_rows)(td_reduction kind, float *y, const float *x, int64_t rows, int64_t columns,
                        int64_t stride);
    /* Of each column of such rows: its mean, and the sum of its squared deviations from that. */
    void (*column_moments)(float *means, float *squares, const float *x, int64_t rows,
                           int64_t columns, int64_t stride);

    /* y = factor * softmax(x). */
    void (*softmax)(float *y, const float *x, int64_t length, float factor);
    void (*log_softmax)(float *y, const float *x, int64_t length);
    void (*softmax_gradient)(float *dx, const float *dy, const float *y, int64_t length);
    float (*cross_entropy)(const float *x, int64_t length, int64_t label);

    /* `scale` and `bias` may be NULL. */
    void (*normalize)(const td_norm *norm, float *y, const float *x, const float *scale,
                      const float *bias);
    void (*normalize_gradient)(const td_norm *norm, const td_norm_gradient_row *row);
} td_row_routines;
TD_DECLARE_ROUTINES(td_row_routines, td_vector_rows);

/* How many rows make a tile. */
static inline int64_t td_row_grain(int64_t length) {
    return TD_MAX(1, 8192 / (length + TD_MAX_LANES));
}

// clang-format off
/* The tuned and the reference kernel of an op whose `run` takes both float32 and float64. After the
 * op come `run` and any other fields. */
#define TD_ROW_KERNELS(op, ...)                                                                    \
    {op, TD_HALVES | TD_ONLY(TD_FLOAT32), __VA_ARGS__, .computes_in = TD_FLOAT32},                 \
    {op, TD_FLOATS, __VA_ARGS__, .variant = TD_REFERENCE, .computes_in = TD_FLOAT64}
// clang-format on
