#include "compute/cuda/errors.h"

static _Atomic cudaError_t fatal_fault = cudaSuccess;

static bool is_fatal(cudaError_t result) {
    switch (result) {
    case cudaErrorAssert:
    case cudaErrorContained:
    case cudaErrorECCUncorrectable:
    case cudaErrorExternalDevice:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress:
    case cudaErrorMpsClientTerminated:
    case cudaErrorNvlinkUncorrectable:
    case cudaErrorTensorMemoryLeak:
        return true;
    default:
        return false;
    }
}

td_status td_cuda_check_health(td_error *error) {
    cudaError_t fault = fatal_fault;
    if (fault == cudaSuccess)
        return TD_OK;
    return TD_FAIL(error, TD_UNAVAILABLE,
                   "a GPU has had a fatal fault (%s): restart the server to use one again",
                   cudaGetErrorString(fault));
}

td_status td_cuda_check(td_error *error, const char *call, cudaError_t result) {
    if (result == cudaSuccess)
        return TD_OK;
    cudaGetLastError(); /* Clear it, or cuBLAS would report it in this thread's next job. */
    if (is_fatal(result))
        fatal_fault = result;
    TD_TRY(td_cuda_check_health(error));
    td_status status = TD_INTERNAL;
    if (result == cudaErrorMemoryAllocation)
        status = TD_RESOURCE_EXHAUSTED;
    if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorDevicesUnavailable ||
        result == cudaErrorUnsupportedPtxVersion || result == cudaErrorNotSupported)
        status = TD_UNAVAILABLE;
    return TD_FAIL(error, status, "the GPU: %s: %s", call, cudaGetErrorString(result));
}

td_status td_blas_check(td_error *error, const char *call, cublasStatus_t result) {
    if (result == CUBLAS_STATUS_SUCCESS)
        return TD_OK;
    TD_TRY(td_cuda_check(error, call, cudaGetLastError()));
    return TD_FAIL(error,
                   result == CUBLAS_STATUS_ALLOC_FAILED ? TD_RESOURCE_EXHAUSTED : TD_INTERNAL,
                   "the GPU: %s: %s", call, cublasGetStatusString(result));
}
