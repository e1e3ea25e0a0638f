/* The element-wise ops that QuantizeLinear and DequantizeLinear expand into:
 *
 *     Quantize(x, scale, zero; low, high) = clip(round(x / scale) + zero, low, high)
 *     Dequantize(q, scale, zero)          = (q - zero) * scale
 *
 * The operands broadcast. `scale` is float32 or float64, as the reals are, and `zero` has the dtype
 * of the integers. They stay whole until fusion, which looks for them around products. */
#pragma once

#include "compute/graph/builder/builder.h"

enum { TD_QUANTIZE_X, TD_QUANTIZE_SCALE, TD_QUANTIZE_ZERO };

/* Quantizes to the whole range of an integer dtype. `zero` may be NULL. */
td_value *td_quantize(td_builder *builder, td_value *x, td_value *scale, td_value *zero,
                      td_dtype dtype);

/* The gradient of `x` in such a Quantize, given that of its result. */
td_value *td_quantize_gradient(td_builder *builder, td_value *dy, td_value *x, td_value *scale,
                               td_value *zero, double low, double high);
