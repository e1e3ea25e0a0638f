/* Master weights. Updates of a half-precision parameter `w` go to the float32 variable `w@master`,
 * and `w` is that, rounded. So updates that are too small for a half still add up. */
#pragma once

#include "compute/core/tensor.h"

#define TD_MASTER_SLOT "master"

bool td_is_master_name(const char *name);

/* A new reference to the master copy for `weights`. It keeps the elements of `saved`, which may be
 * NULL, wherever those round to the weights. */
TD_MUST_USE td_status td_master_copy(td_job *job, td_tensor *weights, td_tensor *saved,
                                     td_tensor **master);
