/* Arrays that grow at their end in constant time, amortized. Like any tensor, the shorter array
 * stays as it was: the two share one list of items, of which each sees its own length. Any thread.
 */
#pragma once

#include "compute/core/tensor.h"

/* An array of the items of `array` and then `item`, which is dense and of their dtype. */
TD_MUST_USE td_status td_array_append(td_job *job, const td_tensor *array, td_tensor *item,
                                      td_tensor **longer);

/* For td_tensor_release: lets go of the items of an array that has `shared_items`. */
void td_array_release_shared(const td_tensor *array);
