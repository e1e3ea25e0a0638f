/* The inner loops of CachedAttention (compute/ops/nn/cached_attention.h), for each instruction set.
 */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/nn/cached_attention.h"

/* Keys are attended to in segments, which start at multiples of this. */
#define TD_SEGMENT_KEYS 128
#define TD_MOST_QUERIES 24

/* One head of one token. It sees the keys [first, end), and `bias` is as in a td_key_mask. */
typedef struct {
    const float *q, *bias;
    int64_t first, end;
} td_query;

/* Queries that read the same head of one cache. */
typedef struct {
    const td_cached_layer *layer;
    float *const *blocks;
    int64_t head_offset;
    int count;
    td_query queries[TD_MOST_QUERIES];
} td_query_group;

/* A query's result over some keys: their greatest score, the sum of their weights relative to that,
 * and the weighted sum of their values, in whole panels. */
typedef struct {
    _Alignas(TD_ALIGNMENT) float greatest;
    float sum;
    _Alignas(TD_ALIGNMENT) float mixed[];
} td_partial_attention;

static inline size_t td_partial_attention_bytes(const td_cached_layer *layer) {
    return sizeof(td_partial_attention) +
           ((size_t)td_round_up(layer->value_width, TD_PANEL_WIDTH) * sizeof(float));
}

/* The keys and values that a thread is likely to read next. It has at least one block. */
typedef struct {
    float *const *blocks;
    int64_t block_count, head_offset;
} td_next_segment;

typedef struct {
    /* Gives each query its result over one segment. One that sees none of it gets a sum of 0.
     * `next` may be NULL. */
    void (*attend)(const td_query_group *group, int64_t segment, const td_next_segment *next,
                   td_partial_attention *const *results);

    /* Extends a result by that of the next segment. */
    void (*merge)(td_partial_attention *total, const td_partial_attention *next, int64_t width);
} td_cached_attention_routines;

TD_DECLARE_ROUTINES(td_cached_attention_routines, td_cached_attention_loops);
