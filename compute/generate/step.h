/* One step of a decoder: some new tokens from each of several sequences, computed as the rows of
 * one run. For the job of the decoder's generator. */
#pragma once

#include "compute/generate/kv_cache.h"

/* The next `count` tokens of a sequence, for which its cache has room. */
typedef struct {
    td_kv_cache *cache;
    const int64_t *tokens; /* all of the sequence's */
    int64_t count;
    bool wants_logits; /* of the last of them */
} td_piece;

/* The plans of the last step. Holding them keeps the weights that they have packed, even if they
 * are evicted. Zeroed, it holds none. */
typedef struct {
    td_plan *parts[TD_DECODER_PARTS];
} td_step_plans;

void td_step_plans_clear(td_step_plans *plans);

/* It writes past the lengths of the caches, and commits nothing. `*logits` gets a float32 row for
 * each piece that wants one, or NULL if none does. */
TD_MUST_USE td_status td_decoder_step(td_job *job, const td_decoder *decoder,
                                      const td_piece *pieces, size_t piece_count,
                                      td_step_plans *plans, td_tensor **logits);
