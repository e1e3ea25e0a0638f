/* From the tensors of a narrow weight (compute/ops/quantized/weights.h) to the td_narrow that a
 * product reads. It is called on a job's thread, and borrows the tensors. */
#pragma once

#include "compute/core/kernel.h"
#include "compute/cpu/narrow.h"
#include "compute/ops/quantized/weights.h"

/* How a weight is read as a B. Its scales are for blocks along the depth, or else for whole columns
 * or the whole weight. */
typedef struct {
    int column_axis;
    int bits;           /* as in td_encoding */
    int64_t block_size; /* or 0 */
} td_narrow_layout;

/* The format for one of the weight's tensors; `which` is TD_WEIGHT_CODES, for example. */
td_format td_narrow_format(const td_narrow_layout *layout, int which, const td_tensor *tensor);

/* The workspace for those that are not in that format. It is a multiple of TD_ALIGNMENT. */
size_t td_narrow_workspace(const td_narrow_layout *layout,
                           const td_tensor *const tensors[TD_WEIGHT_INPUTS]);

TD_MUST_USE td_status td_narrow_of(td_job *job, const td_narrow_layout *layout,
                                   const td_tensor *const tensors[TD_WEIGHT_INPUTS],
                                   void *workspace, td_narrow *narrow);
