/* Recordings, which are CUDA graphs. td_device_module gives each function's contract. */
#pragma once

#include "compute/core/device.h"

td_status td_cuda_record(td_job *job, td_status (*queue)(void *context), void *context,
                         td_recording **recording);
td_status td_cuda_replay(td_job *job, td_recording *recording);
void td_cuda_free_recording(td_recording *recording);
