/* Dynamic quantization of a run of floats (compute/ops/quantized/dynamic.h). Every variant gives
 * the same results. Any thread. */
#pragma once

#include "compute/cpu/isa.h"

/* It takes in 0. Its `high` is NaN if an element is. */
typedef struct {
    float low, high;
} td_float_range;

typedef struct {
    td_float_range (*find_range)(const float *x, int64_t length);

    /* round(x / scale) + zero, within a byte. */
    void (*quantize)(uint8_t *q, const float *x, int64_t length, float scale, uint8_t zero);
} td_quantize_routines;
TD_DECLARE_ROUTINES(td_quantize_routines, td_quantizing);

/* The scale and zero point that spread a range over the bytes. */
static inline void td_grid_for_range(td_float_range range, float *scale, uint8_t *zero) {
    *scale = range.high == range.low ? 1 : (range.high - range.low) / UINT8_MAX;
    const float steps = __builtin_rintf(-range.low / *scale);
    *zero = steps > 0 ? (uint8_t)TD_MIN(steps, UINT8_MAX) : 0;
}
