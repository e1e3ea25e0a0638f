/* Opens and closes streams, and gives back the memory that they have finished with. */
#pragma once

#include "compute/core/device.h"

/* See td_device_module. Opening may park the job. */
td_status td_cuda_open(const td_device_module *module, td_job *job, int device);
void td_cuda_close(td_stream *base);

/* These two may block, and change the thread's current device. Any thread but the event loop's. */

/* Gives the device memory that no stream is using back to the driver. */
void td_cuda_trim_memory_pools(void);
/* Frees the pinned memory of closed streams, which waits for the whole device. */
void td_cuda_trim_closed_streams(void);
