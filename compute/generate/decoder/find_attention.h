/* Finds each attention over a cache in a traced step graph, and puts a CachedAttention in its
 * place.
 *
 *     Product(Softmax(masks(Product(q, Concat(past, k)))), Concat(past, v))
 *         ->  CachedAttention(rows, q, k, v)
 *
 * Keys and values that are side values are an encoder's, and are written into blocks of their own
 * when a generation starts. Call it within td_build. What it cannot follow fails with
 * TD_UNSUPPORTED. */
#pragma once

#include "compute/generate/decoder/mask_rule.h"
#include "compute/generate/decoder/trace.h"

/* Where the keys or values lie in a side value, as the first probe has it. */
typedef struct {
    size_t slot;
    int64_t count; /* of its elements */
    int64_t offset, head_stride, key_stride, width_stride;
} td_encoder_operand;

typedef struct {
    td_cached_layer layer;
    int64_t length; /* in the first probe */
    td_encoder_operand keys, values;
} td_encoder_layer;

/* The lists lie in the builder's arena. */
typedef struct {
    int64_t block_floats, encoder_block_floats;
    td_mask_rule *masks; /* each differs from the others */
    size_t mask_count;
    td_encoder_layer *encoder_layers;
    size_t encoder_layer_count;
} td_cache_layout;

/* The logits must be the graph's output. It leaves the replacements for the caller's next tidy. */
void td_find_attention(td_trace *trace, td_cache_layout *layout);
