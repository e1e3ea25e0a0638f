/* What the module's host files share: devices, streams, and the checking of calls. */
#pragma once

#include "compute/core/device.h"
#include "compute/core/kernel.h"
#include "compute/cuda/launch.h"

#include <cublas_v2.h>

#define TD_MOST_DEVICES 64
#define TD_STAGING_BUFFERS 4
#define TD_STAGING_BYTES ((size_t)1 << 20)
#define TD_PINNED_BYTES (TD_STAGING_BUFFERS * TD_STAGING_BYTES)
#define TD_LANDINGS 16

/* Pinned memory that transfers pass through, filled from its start and then recycled whole. */
typedef struct {
    char *memory;
    size_t used;
    cudaStream_t lane; /* that its transfers are on */
    cudaEvent_t drained;
    /* Downloads, whose bytes have yet to be taken from here. */
    struct {
        void *to;
        const void *from;
        size_t bytes;
    } landings[TD_LANDINGS];
    size_t landing_count;
} td_staging;

typedef struct td_cuda_stream {
    td_stream base;
    cudaMemPool_t pool; /* the device's */
    cudaStream_t work;
    cudaStream_t uploads; /* of large new tensors, which need not wait for `work` */
    /* Capturing here leaves `work` open to other threads, which free its tensors. */
    cudaStream_t captures;
    cudaStream_t lane; /* where kernels go now: `work` or `captures` */
    atomic_bool has_lanes;
    cudaEvent_t mark;
    cublasHandle_t blas; /* lent to it while a kernel is being queued */
    td_refusal *refusal; /* in pinned memory, which kernels write directly */
    size_t queued;       /* calls since it was last idle */
    td_staging staging[TD_STAGING_BUFFERS];
    size_t filling;
    struct td_cuda_stream *next_closed;
} td_cuda_stream;

static inline td_cuda_stream *td_cuda_stream_of(const td_job *job) {
    return (td_cuda_stream *)job->stream;
}

/* Turn a call's result into a status, and take note of a fatal one. Any thread. */
TD_MUST_USE td_status td_cuda_check(td_error *error, const char *call, cudaError_t result);
TD_MUST_USE td_status td_blas_check(td_error *error, const char *call, cublasStatus_t result);
td_status td_cuda_check_health(td_error *error);
#define TD_CUDA_TRY(error, call, ...) TD_TRY(td_cuda_check(error, #call, call(__VA_ARGS__)))
#define TD_BLAS_TRY(error, call, ...) TD_TRY(td_blas_check(error, #call, call(__VA_ARGS__)))

/* Comes before queueing anything, and again after whatever may have moved the job to another
 * thread. */
TD_MUST_USE td_status td_cuda_enter(td_job *job);

/* module.c. Readies the device of the job's stream, unless that has been done. It blocks. */
extern const td_device_module td_cuda_module;
TD_MUST_USE td_status td_cuda_start_device(td_job *job, cudaMemPool_t *pool);

/* stream.c. The first two leave alone what is already there. */
TD_MUST_USE td_status td_cuda_create_lane(cudaStream_t *lane, td_error *error);
TD_MUST_USE td_status td_cuda_create_event(cudaEvent_t *event, td_error *error);
td_status td_cuda_open(td_job *job, int device);
void td_cuda_close(td_stream *base);
/* Lets the current device's pool know which frees are complete. */
TD_MUST_USE td_status td_cuda_observe_streams(int device, td_error *error);

/* blas.c */
TD_MUST_USE td_status td_blas_start(td_job *job, cudaMemPool_t pool);
cublasHandle_t td_blas_borrow(int device);
void td_blas_return(int device, cublasHandle_t handle);

/* memory.c */
TD_MUST_USE td_status td_cuda_create_pool(int device, cudaMemPool_t *pool, td_error *error);
td_status td_cuda_allocate(td_job *job, size_t bytes, const void *contents,
                           td_device_block **block);
void td_cuda_free(td_device_block *block);

/* transfer.c */
TD_MUST_USE td_status td_cuda_upload_on(td_job *job, cudaStream_t lane, void *to, const void *from,
                                        size_t bytes);
td_status td_cuda_upload(td_job *job, void *to, const void *from, size_t bytes);
td_status td_cuda_download(td_job *job, void *to, const void *from, size_t bytes);
td_status td_cuda_copy(td_job *job, void *to, const void *from, size_t bytes);
td_status td_cuda_wait(td_job *job);
/* Returns once the event has come, even if the job is stopped meanwhile. */
TD_MUST_USE td_status td_cuda_await_event(td_job *job, cudaEvent_t event);

/* refusal.c */
td_status td_cuda_verdict(td_job *job, td_error *error, const td_node **culprit);

/* recording.c */
td_status td_cuda_record(td_job *job, td_status (*queue)(void *context), void *context,
                         td_recording **recording);
td_status td_cuda_replay(td_job *job, td_recording *recording);
void td_cuda_forget(td_recording *recording);
