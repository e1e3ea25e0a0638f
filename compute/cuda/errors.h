/* Turns the results of CUDA and cuBLAS calls into statuses. After a fatal fault, such as a kernel's
 * illegal address, only a new process can use a GPU again. So the module remembers one, and every
 * later failure asks for a restart. Any thread. */
#pragma once

#include "protocol/base/status.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

/* `call` names the function, for the message. */
TD_MUST_USE td_status td_cuda_check(td_error *error, const char *call, cudaError_t result);
TD_MUST_USE td_status td_blas_check(td_error *error, const char *call, cublasStatus_t result);

/* Makes the call, and returns from the calling function if it fails. */
#define TD_CUDA_TRY(error, call, ...) TD_TRY(td_cuda_check(error, #call, call(__VA_ARGS__)))
#define TD_BLAS_TRY(error, call, ...) TD_TRY(td_blas_check(error, #call, call(__VA_ARGS__)))

/* Fails once any GPU has had a fatal fault. It makes no call to the driver. */
td_status td_cuda_check_health(td_error *error);
