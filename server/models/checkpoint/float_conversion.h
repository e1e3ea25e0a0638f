/* Converts stored weights from one floating-point dtype to another, as PyTorch's load_state_dict
 * does, except that no finite value may become infinite. */
#pragma once

#include "compute/runtime/job.h"
#include "protocol/graph_desc.h"

/* `stored` is dense, and both dtypes are floats. The elements of `converted` are `*block`, which
 * the caller frees with td_free, whatever the status. An overflow is TD_INVALID_ARGUMENT. */
TD_MUST_USE td_status td_convert_floats(td_job *job, const td_variable_desc *stored, td_dtype dtype,
                                        td_literal *converted, void **block);
