/* Each device's cuBLAS handles. One takes megabytes there, and destroying it would stall the whole
 * device, so a few are made at the start and lent to whichever product is being queued. */
#pragma once

#include "compute/cuda/errors.h"
#include "compute/runtime/job.h"

/* Creates and warms the handles of the job's device, before any is borrowed. It blocks. */
TD_MUST_USE td_status td_blas_start(td_job *job, cudaMemPool_t pool);

/* Any thread. The borrower sets the handle's stream and workspace, and may not park or poll until
 * it has returned it. So nobody waits for a handle for longer than it takes to queue a product. */
cublasHandle_t td_blas_borrow(int device);
void td_blas_return(int device, cublasHandle_t handle);
