/* A mask rule says how a layer's td_key_mask follows, at any position, from the side values that
 * the graph applies to its scores. It is plain data. */
#pragma once

#include "compute/ops/nn/cached_attention.h"

/* Adding this to a score, or anything less, leaves its key no weight. */
#define TD_HIDING_BIAS (-1e4F)

#define TD_MOST_MASK_TERMS 4

/* A side value with an element for each key, in one row or in one for each head. */
typedef struct {
    size_t slot;
    int64_t heads;
    /* It is added times `number`; or else `number` is added where it is true, or where it is false.
     */
    enum { TD_ADDS, TD_HIDES_IF_TRUE, TD_HIDES_IF_FALSE } kind;
    float number;
} td_mask_term;

typedef struct {
    bool is_encoders;
    int64_t kept;   /* the terms cover at most so many keys before the token's own; 0 for all */
    int64_t window; /* the most keys that the token sees, with its own; 0 for all */
    td_mask_term terms[TD_MOST_MASK_TERMS];
    size_t term_count;
} td_mask_rule;

bool td_mask_rules_equal(const td_mask_rule *a, const td_mask_rule *b);

/* The mask of a token that has `key_count` keys in its cache, from the side graph's slots. If that
 * needs a bias, `*bias` gets the memory, for td_free. */
TD_MUST_USE td_status td_mask_rule_apply(td_job *job, const td_mask_rule *rule,
                                         td_tensor *const *slots, int64_t key_count,
                                         td_key_mask *mask, float **bias);
