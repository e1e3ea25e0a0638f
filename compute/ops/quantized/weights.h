/* Narrow weights: constants that are stored in fewer bits than the floats that they stand for.
 *
 * A graph says what such a weight means with a node that widens it to float32. That is a Cast of
 * halves, or one of two internal ops, both of which give (x - zero_point) * scale:
 *
 *   DequantizeWeights(x, scale, zero_point?; axis, block_size)
 *       has the operands of DequantizeLinear. `axis` is not negative. If `block_size` is 0,
 *       there is one scale, or a vector of them along the axis.
 *
 *   DequantizeBlocks(x, scale, zero_point?; bits, block_size, depth, may_round)
 *       gives a [rows, depth] matrix, from bytes that hold codes of `bits` bits, lowest first.
 *       The scales are [rows, blocks]. The zero points are like those, or are packed like the
 *       codes, or else are the middle of the codes' range. With `may_round`, a product that
 *       reads the result may round its other operand to int8.
 *
 * Such a node is never folded, and its result is never kept. Passes fuse it into what reads it
 * (narrow.h), and where they cannot, it runs as a step of its own. */
#pragma once

#include "compute/graph/builder/builder.h"

enum { TD_WEIGHT_CODES, TD_WEIGHT_SCALE, TD_WEIGHT_ZERO_POINT, TD_WEIGHT_INPUTS };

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

/* The attributes of those two ops, and of those that they fuse into. All are 0 for halves. */
typedef struct {
    td_granularity granularity;
    int bits; /* 0 unless the codes are packed into bytes */
    int64_t depth;
    bool may_round;
} td_encoding;

// clang-format off
#define TD_ENCODING_ATTRS                                                                          \
    {TD_INT("axis", 0)}, {TD_INT("block_size", 0)}, {TD_INT("bits", 0)}, {TD_INT("depth", 0)},     \
    {TD_INT("may_round", 0)}
#define TD_ENCODED_AS(encoding)                                                                    \
    TD_INT("axis", (encoding).granularity.axis),                                                   \
    TD_INT("block_size", (encoding).granularity.block_size), TD_INT("bits", (encoding).bits),      \
    TD_INT("depth", (encoding).depth), TD_INT("may_round", (encoding).may_round)
// clang-format on

td_encoding td_encoding_of(const td_attr *attrs);

/* The shape of the floats that codes stand for. */
td_shape td_widened_shape(const td_encoding *encoding, const td_shape *codes);

typedef struct {
    td_value *inputs[TD_WEIGHT_INPUTS]; /* halves have only the first */
    td_encoding encoding;
} td_weight;

/* Emits the op that widens codes, whose operands' shapes must be right. */
td_value *td_dequantize(td_builder *builder, const td_weight *weight);

/* Whether the target has kernels that read such weights. On any other they are widened once. */
bool td_keeps_weights_narrow(const td_builder *builder);

/* Whether the value is a constant of halves, with two axes or more. */
bool td_is_half_weight(const td_value *value);

/* Whether the node, which may be NULL, widens a weight. If so, sets `*weight`. */
bool td_node_widens(const td_node *node, td_weight *weight);

/* Whether the value is such a weight, or one of halves that is not widened, perhaps rearranged. */
bool td_is_narrow_weight(const td_value *value);
