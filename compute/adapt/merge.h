/* Folds adapters into the weights that they adapt. For the job of the draft. */
#pragma once

#include "compute/draft/draft.h"

/* W + scale * B @ A, before it is computed. It borrows the tensors. */
typedef struct {
    td_tensor *weight, *a, *b;
    double scale;
    bool is_transposed;  /* the weight is [inputs, outputs] */
    bool transposes_sum; /* its product reads it the other way round, and so the result lies */
} td_merge;

/* Removes each adapter of a float weight, whose product is to read the merged weight instead. One
 * on a quantized weight stays, since rounding would erase it. Call it on a draft that has not been
 * edited, and finish the draft afterwards.
 *
 * All merged weights at once would be a second copy of the model, so this computes none. Their
 * variables hold the old weights, and `merges` gets a td_merge under each one's name. */
TD_MUST_USE td_status td_merge_adapters(td_draft *draft, td_map *merges);

/* Gives a new reference, to a tensor of the weight's dtype. */
TD_MUST_USE td_status td_merge_compute(td_job *job, const td_merge *merge, td_tensor **merged);
