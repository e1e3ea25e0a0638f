/* Device memory for tensors. td_device_module gives each function's contract. */
#pragma once

#include "compute/core/device.h"

td_status td_cuda_allocate(td_job *job, size_t bytes, const void *contents,
                           td_device_block **block);
void td_cuda_free(td_device_block *block);
