/* The internal ops LayerNorm and RmsNorm, which normalise rows: the axes from `axis` on. Their
 * optional Scale and Bias have one element for each of a row's.
 *
 * LayerNormGradient and RmsNormGradient give the gradients of Scale and Bias as [parts, row]
 * partial sums, each over td_norm_part_rows rows, for a reduction to finish. */
#pragma once

#include "compute/ops/math/reduce.h"

typedef struct {
    int64_t rows, length;
    double epsilon;
    bool centered; /* the mean is taken away first */
} td_norm;

/* Of a call to any of the four. */
td_norm td_norm_of(const td_call *call);

static inline int64_t td_norm_part_rows(int64_t length) {
    length = TD_MAX(length, 1);
    return TD_MAX(8192 / length, TD_MIN(32, TD_MAX_ROW / length));
}

/* Whether a value that broadcasts to `x` is absent, or can be its Scale or Bias. */
bool td_fits_row(const td_value *value, const td_value *x, int axis);

/* Normalises each channel of each channels-last image, which must have pixels. It emits the
 * internal op ChannelMoments(X) -> Mean, Variance, and element-wise ops that can fuse with what
 * follows. */
td_value *td_normalize_channels(td_builder *builder, td_value *x, double epsilon);
