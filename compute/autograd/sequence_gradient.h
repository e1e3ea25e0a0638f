/* The gradient of a sequence. It is an array with the gradients of a run of the sequence's items,
 * so that reading one item of a long sequence has a short gradient:
 *
 *     [start] [gradient of item start] [gradient of item start + 1] ...
 *
 * Its first item is an empty tensor of the shape [start, 0]. The items outside the run have no
 * gradient, and neither has one whose gradient has no elements. Halves have theirs in float32. For
 * one job. */
#pragma once

#include "compute/core/tensor.h"

/* From the gradients of `count` items of that dtype, each dense or row-sparse, or else NULL. */
TD_MUST_USE td_status td_sequence_gradient(td_job *job, td_dtype dtype, size_t start,
                                           td_tensor *const *items, size_t count,
                                           td_tensor **gradient);

/* Borrowed; NULL if that item has none. */
td_tensor *td_gradient_of_item(const td_tensor *gradient, size_t position);

/* The gradient of the first `length` items alone, in constant time. */
TD_MUST_USE td_status td_gradient_of_first_items(td_job *job, td_tensor *gradient, size_t length,
                                                 td_tensor **shorter);

/* The sum of one or more gradients of a sequence. */
TD_MUST_USE td_status td_add_sequence_gradients(td_job *job, td_tensor *const *terms, size_t count,
                                                td_tensor **sum);

/* How many items a gradient's run has. */
static inline size_t td_items_with_gradients(const td_tensor *gradient) {
    return gradient->item_count - 1;
}
