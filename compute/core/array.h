/* Arrays that grow at either end in constant time, amortized. Like any tensor, the shorter array
 * stays as it was: the two share one list of items, of which each sees its own part. Any thread. */
#pragma once

#include "compute/core/tensor.h"

typedef enum { TD_AT_FRONT, TD_AT_BACK } td_array_end;

/* An array of the items of `array` and `item`, which is dense and of their dtype. */
TD_MUST_USE td_status td_array_extend(td_job *job, const td_tensor *array, td_array_end end,
                                      td_tensor *item, td_tensor **longer);

/* An array of the first `count` items of `array`, in constant time. It keeps them all alive. */
TD_MUST_USE td_status td_array_prefix(td_job *job, td_tensor *array, size_t count,
                                      td_tensor **prefix);

/* For td_tensor_release: lets go of the items of an array that has `shared_items`. */
void td_array_release_shared(const td_tensor *array);
