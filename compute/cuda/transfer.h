/* Copies to, from and within a device, and waiting for the job's stream. Each is called on the job.
 * td_device_module gives their contracts. */
#pragma once

#include "compute/cuda/stream.h"

td_status td_cuda_upload(td_job *job, void *to, const void *from, size_t bytes);
td_status td_cuda_download(td_job *job, void *to, const void *from, size_t bytes);
td_status td_cuda_copy(td_job *job, void *to, const void *from, size_t bytes);
td_status td_cuda_wait(td_job *job);

/* An upload on `work` or `uploads`. The caller makes `work` wait for the second. */
TD_MUST_USE td_status td_cuda_upload_on(td_job *job, cudaStream_t cuda_stream, void *to,
                                        const void *from, size_t bytes);
