/* IntegerProduct and IntegerConvolve, the internal ops that every product and convolution of 8-bit
 * operands becomes, whether the graph is dynamic, QDQ or QOperator. Both see their result as rows
 * by columns: those of a matrix, or the pixels and channels of channels-last images.
 *
 * They are emitted as bare int32 sums, and have a gradient only in that form. Fusion then adds the
 * stages of this epilogue, each of which is optional:
 *
 *     sum = (X - x_zero) (W - w_zero) + bias                exact
 *     y   = float32(sum) * (x_scale * scale) + shift
 *     y   = dequantize(quantize(y))                         a static graph's rounding
 *     y   = activation(y + residual)                        the residual may be quantized too
 *     Y   = quantize(y)
 *
 * `x_zero` and `x_scale` have one element for each of some equal runs of the rows, such as images.
 * `w_zero` has one in all or one for each column, and the others have one for each column,
 * except that `residual` may be like Y. */
#pragma once

#include "compute/ops/common/epilogue.h"
#include "compute/ops/vision/window.h"

/* No sum of this many products of centred bytes can overflow. */
#define TD_MAX_INTEGER_DEPTH 32768

#define TD_BYTES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))

enum {
    TD_INTEGER_X,
    TD_INTEGER_W,
    TD_INTEGER_X_ZERO,
    TD_INTEGER_W_ZERO,
    TD_INTEGER_BIAS,
    TD_INTEGER_X_SCALE,
    TD_INTEGER_SCALE,
    TD_INTEGER_SHIFT,
    TD_INTEGER_RESIDUAL,
    TD_INTEGER_INPUTS
};

/* The reals (q - zero) * scale, for the integers q from `low` to `high`. */
typedef struct {
    float scale, zero, low, high;
} td_grid;

typedef struct {
    td_dtype dtype;      /* of Y: int32 if nothing follows the bias, else float32, int8 or uint8 */
    td_grid rounding;    /* none if its scale is 0 */
    float rounded_scale; /* the size of that grid's steps as they are read back */
    td_grid residual;    /* if that is bytes */
    td_activation activation;
    td_grid output; /* if Y is bytes */
} td_integer_epilogue;

typedef struct {
    td_value *inputs[TD_INTEGER_INPUTS];
    td_shape shape; /* of Y */
    td_integer_epilogue epilogue;

    /* A convolution has a window, and W is [columns, channels of a group, kernel...]. Otherwise W
     * is [depth, columns] or, if `columns_first`, the transpose. */
    bool has_window, columns_first;
    td_window window;
    int64_t groups;
} td_integer_product;

/* All but the inputs, from the attributes of either op. */
td_integer_product td_integer_product_read(const td_attr *attrs);
td_integer_product td_integer_product_of(const td_node *node);

int64_t td_integer_product_columns(const td_integer_product *product);

/* Whether the target has a kernel for such operands. `depth` is the length of each sum. */
bool td_can_multiply_bytes(const td_builder *builder, int64_t depth);

td_value *td_emit_integer_product(td_builder *builder, const td_integer_product *product);
