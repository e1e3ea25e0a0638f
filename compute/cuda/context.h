/* What the module keeps on each GPU for all sessions: the loaded kernels, a memory pool and cuBLAS
 * handles. A GPU is left alone until a session first uses it, since a CUDA context takes hundreds
 * of megabytes there. None of this is ever destroyed. */
#pragma once

#include "compute/cuda/errors.h"
#include "compute/runtime/job.h"

/* Readies the current device, that of the job's stream, unless that has been done. It blocks, and
 * only one thread at a time may call it for a device. */
TD_MUST_USE td_status td_cuda_start_context(td_job *job);

/* NULL until the device has been started. Any thread. */
cudaMemPool_t td_cuda_memory_pool(int device);
