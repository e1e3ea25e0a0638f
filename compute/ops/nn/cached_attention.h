/* CachedAttention, the internal op through which generation reads and extends a cache in place:
 *
 *     CachedAttention(rows, Q, K?, V?) -> Y
 *
 * Each row is one token of some sequence. `rows` holds the bytes of a td_token_row for each, which
 * says where that sequence's cache is and how long. So a plan depends only on the number of rows.
 * Q, K and V have as many rows, each with the token's heads side by side from some column on.
 *
 * With K and V, it first writes them into the cache at each row's position. A row then attends to
 * the keys up to its own. Without them it attends to an encoder's keys, which it only reads. The
 * rows of one sequence are adjacent, and in the order of their positions.
 *
 * A row's result has the same bits whatever the other rows are. */
#pragma once

#include "compute/core/rounding.h"
#include "compute/graph/builder/builder.h"

enum { TD_CACHED_ROWS, TD_CACHED_Q, TD_CACHED_K, TD_CACHED_V };

/* A cache is a list of blocks, each with the keys and values of so many tokens for all layers. */
#define TD_BLOCK_TOKENS TD_PANEL_WIDTH

/* Which keys one token sees in a layer. */
typedef struct {
    int64_t first;       /* those before this one are hidden */
    const float *bias;   /* added to the scores of the keys from `first` on; or NULL */
    int64_t head_stride; /* of the bias; 0 if the heads share it */
} td_key_mask;

typedef struct {
    float *const *blocks, *const *encoder_blocks;
    int64_t position, encoder_length;
    const td_key_mask *masks;
} td_token_row;

/* The op's attributes. */
typedef struct {
    int64_t heads, key_heads, key_width, value_width;
    int64_t block_offset; /* where the layer's floats start in each block */
    int64_t mask;         /* its index in a row's `masks` */
    int64_t columns[3];   /* where the heads start in a row of Q, K and V */

    /* A score is scale * q . k or, unless `cap` is 0, cap * tanh of that. */
    double scale, cap;
} td_cached_layer;

td_cached_layer td_cached_layer_of(const td_attr *attrs);

/* `inputs` has four values, of which the last two may be NULL. */
td_value *td_emit_cached_attention(td_builder *builder, const td_cached_layer *layer,
                                   td_value *const *inputs);

/* In a block, each key head has its keys as [key_width, TD_BLOCK_TOKENS], and then its values in
 * panels of [TD_BLOCK_TOKENS, TD_PANEL_WIDTH]. So both are the B of a product, already packed. */
static inline int64_t td_floats_per_cached_head(const td_cached_layer *layer) {
    return TD_BLOCK_TOKENS * (layer->key_width + td_round_up(layer->value_width, TD_PANEL_WIDTH));
}

static inline int64_t td_cached_head_offset(const td_cached_layer *layer, int64_t head) {
    return layer->block_offset + (head * td_floats_per_cached_head(layer));
}

/* One head of one token, whose elements are `step` apart. */
typedef struct {
    const float *data;
    int64_t step;
} td_head_vector;

/* Writes one head's key and value at a position. Those before it must have been written. */
void td_cache_write(const td_cached_layer *layer, float *const *blocks, int64_t position,
                    int64_t head, td_head_vector key, td_head_vector value);
