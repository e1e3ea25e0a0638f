/* Converts between the plain layout and the panel layouts that tensor.h defines. */
#pragma once

#include "compute/core/tensor.h"

/* The number of elements that a shape takes in a panel layout, with the padding. */
int64_t td_panels_count(const td_shape *shape, td_layout layout);

/* Both are float32 and of one shape; one is plain and the other is not. */
TD_MUST_USE td_status td_panels_convert(td_job *job, const td_tensor *from, td_tensor *to);
