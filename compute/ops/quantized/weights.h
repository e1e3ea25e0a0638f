/* Narrow weights: constants that are stored in fewer bits than the floats that they stand for.
 *
 * A graph says what such a weight means with a node that widens it: a Cast of halves, or
 *
 *     DequantizeWeights(x, scale, zero_point?; axis, block_size) = (x - zero_point) * scale
 *
 * in float32. Its operands are those of DequantizeLinear, and are checked. `axis` is not negative.
 * If `block_size` is 0, there is one scale, or a vector of them along the axis.
 *
 * That node is never folded, and its result is never kept. Passes fuse it into what reads it, and
 * where they cannot, it runs as a step of its own. */
#pragma once

#include "compute/graph/builder/builder.h"

enum { TD_WEIGHT_CODES, TD_WEIGHT_SCALE, TD_WEIGHT_ZERO_POINT };

/* Which elements of a tensor share a scale and a zero point. */
typedef struct {
    int axis;
    int64_t block_size;
} td_granularity;

/* That of a node with DequantizeLinear's inputs and attributes, whose shapes it checks. */
td_granularity td_checked_granularity(td_builder *builder, const td_node *node);

/* A scale or zero point in `dtype`, and in a shape that broadcasts against `x`. Accepts NULL. */
td_value *td_spread_parameter(td_builder *builder, td_value *parameter, const td_shape *x,
                              td_granularity granularity, td_dtype dtype);

/* Expands a DequantizeLinear into a DequantizeWeights. NULL if its input is no narrow weight. */
td_value *td_try_dequantize_weights(td_builder *builder, const td_node *node, td_dtype dtype);
