/* A running sum of one value's gradients: dense, row-sparse, or a sequence's. Halves are added in
 * float32. Terms may have their elements in different shapes, and the sum then has any of those.
 *
 * Row-sparse terms are set aside until they outweigh what they would be added to, so that each
 * costs in proportion to its rows. A sum never changes: adding makes another, and keeping a
 * reference to the old one is all that it takes to go back. NULL is the sum of nothing. One job at
 * a time. */
#pragma once

#include "compute/core/tensor.h"

typedef struct td_sum td_sum;

/* Both accept NULL. */
td_sum *td_sum_retain(td_sum *sum);
void td_sum_release(td_sum *sum);

/* Exchanges the caller's reference for one to a sum with `term` too, or fails and leaves it. */
TD_MUST_USE td_status td_sum_add(td_job *job, td_sum **sum, td_tensor *term);

/* The value of a sum that has terms. It is dense if any term is or their shapes differ, and
 * otherwise its ids ascend and are unique. `*sum` may be exchanged for an equal one that is quicker
 * to read again. */
TD_MUST_USE td_status td_sum_read(td_job *job, td_sum **sum, td_dtype dtype, td_tensor **value);

/* The dtype in which gradients and optimizer state are kept for a float dtype. */
static inline td_dtype td_summing_dtype(td_dtype dtype) {
    return td_dtype_in(dtype, TD_HALVES) ? TD_FLOAT32 : dtype;
}
