/* A group's transport between GPUs: each transfer is one NCCL collective, in place in a buffer on
 * the device. The GPU's kernels for the collective ops are here too, since they need it. */
#include "compute/collective/device_network.h"
#include "compute/collective/group.h"
#include "compute/core/device_tensor.h"
#include "compute/core/target.h"
#include "compute/cuda/kernels/kernel.h"
#include "compute/cuda/nccl/channel.h"

#include <assert.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>

_Static_assert(sizeof(ncclUniqueId) == sizeof(td_note), "an invitation is NCCL's id");

typedef struct {
    td_group_transport base;
    td_channel *channel;
    int rank;
} nccl_transport;

static td_channel *channel_of(const td_group_transport *transport) {
    return ((const nccl_transport *)transport)->channel;
}

static char *buffer_of(const td_transfer *transfer) {
    return ((const td_nccl_buffer *)transfer->record)->tensor->data;
}

static td_status reserve(td_job *job, td_transfer *transfer) {
    td_nccl_buffer *buffer = td_alloc_zeroed(job->account, 1, sizeof *buffer, &job->error);
    if (!buffer)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = td_device_create_bytes(job, transfer->room, &buffer->tensor);
    if (status == TD_OK)
        transfer->record = buffer;
    else
        td_free(buffer);
    return status;
}

static td_status put(td_job *job, const td_transfer *transfer, size_t offset, const void *from,
                     size_t bytes) {
    return bytes ? td_cuda_copy(job, buffer_of(transfer) + offset, from, bytes) : TD_OK;
}

static td_status get(td_job *job, const td_transfer *transfer, size_t offset, void *to,
                     size_t bytes) {
    return bytes ? td_cuda_copy(job, to, buffer_of(transfer) + offset, bytes) : TD_OK;
}

static ncclResult_t call_library(const void *context, ncclComm_t communicator,
                                 cudaStream_t cuda_stream) {
    static const ncclDataType_t types[] = {[TD_FLOAT32] = ncclFloat32,
                                           [TD_FLOAT64] = ncclFloat64,
                                           [TD_INT64] = ncclInt64,
                                           [TD_UINT64] = ncclUint64};
    static const ncclRedOp_t reductions[] = {
        [TD_SUM] = ncclSum, [TD_LEAST] = ncclMin, [TD_GREATEST] = ncclMax};
    const td_transfer *transfer = context;
    const td_terms *terms = &transfer->terms;
    char *buffer = buffer_of(transfer);
    size_t bytes = transfer->bytes,
           rank = (size_t)((const nccl_transport *)transfer->transport)->rank;
    if (terms->collective == TD_ALL_REDUCE)
        return td_nccl.AllReduce(buffer, buffer, bytes / td_dtype_size((td_dtype)terms->dtype),
                                 types[terms->dtype], reductions[terms->option], communicator,
                                 cuda_stream);
    if (terms->collective == TD_ALL_GATHER)
        return td_nccl.AllGather(buffer + (rank * bytes), buffer, bytes, ncclUint8, communicator,
                                 cuda_stream);
    return td_nccl.Broadcast(buffer, buffer, bytes, ncclUint8, (int)terms->option, communicator,
                             cuda_stream);
}

static td_status launch(td_job *job, td_transfer *transfer) {
    if (transfer->bytes == 0)
        return TD_OK;
    return td_channel_launch(job, channel_of(transfer->transport), transfer->record, call_library,
                             transfer);
}

static td_status wait_for_all(td_job *job, td_transfer *transfer) {
    return td_channel_wait(job, channel_of(transfer->transport));
}

static void release(td_transfer *transfer) {
    td_channel_discard(channel_of(transfer->transport), transfer->record);
}

static void destroy(td_group_transport *transport) {
    td_channel_close(channel_of(transport));
    td_free(transport);
}

/* cuBLAS gives the same bits only in one version, on one architecture with as many SMs. */
static td_status describe(td_job *job, td_note *traits) {
    struct cudaDeviceProp gpu;
    int major = 0, minor = 0, patch = 0;
    TD_CUDA_TRY(&job->error, cudaGetDeviceProperties, &gpu, job->stream->device);
    TD_BLAS_TRY(&job->error, cublasGetProperty, MAJOR_VERSION, &major);
    TD_BLAS_TRY(&job->error, cublasGetProperty, MINOR_VERSION, &minor);
    TD_BLAS_TRY(&job->error, cublasGetProperty, PATCH_LEVEL, &patch);
    snprintf(traits->text, sizeof traits->text,
             "a GPU (sm_%d%d, %d SMs, cuBLAS %d.%d.%d, NCCL %d%s)", gpu.major, gpu.minor,
             gpu.multiProcessorCount, major, minor, patch, td_nccl.version,
             job->stream->tf32 ? ", tf32" : "");
    return TD_OK;
}

static td_status open_transport(td_job *job, const char *host, td_note *traits) {
    nccl_transport *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (nccl_transport){.base = {.reserve = reserve,
                                      .put = put,
                                      .get = get,
                                      .launch = launch,
                                      .wait = wait_for_all,
                                      .release = release,
                                      .destroy = destroy},
                             .rank = job->group->rank};
    td_status status = td_channel_open(job, host, &made->channel);
    if (status != TD_OK) {
        td_free(made);
        return status;
    }
    job->group->device_transport = &made->base;
    return describe(job, traits);
}

static td_status invite(td_job *job, td_note *invitation) {
    ncclUniqueId id;
    TD_TRY(td_channel_invite(job, channel_of(job->group->device_transport), &id));
    memcpy(invitation, &id, sizeof id);
    return TD_OK;
}

static td_status accept_invitation(td_job *job, const td_note *invitation) {
    ncclUniqueId id;
    memcpy(&id, invitation, sizeof id);
    return td_channel_connect(job, channel_of(job->group->device_transport), id);
}

const td_device_network td_nccl_network = {.start = td_nccl_prepare_environment,
                                           .stop = td_channels_stop,
                                           .open = open_transport,
                                           .invite = invite,
                                           .accept = accept_invitation};

/* ---- Kernels ---- */

/* The CPU's collective kernels only hand their tensors to the group, which picks the transport by
 * where they are. So they serve a GPU too, and its state holds theirs. */
typedef struct {
    const td_kernel *host_kernel;
    alignas(max_align_t) char host_state[32];
} collective_state;

static td_status prepare_collective(td_call *call, void *memory) {
    collective_state *state = memory;
    td_target cpu = td_cpu_target(NULL);
    const td_kernel *kernel = NULL;
    TD_TRY(td_target_choose_kernel(&cpu, call, &kernel));
    assert(kernel->state_bytes <= sizeof state->host_state);
    state->host_kernel = kernel;
    return kernel->prepare ? kernel->prepare(call, state->host_state) : TD_OK;
}

static td_status run_collective(td_call *call) {
    const collective_state *state = call->state;
    call->state = state->host_state;
    td_status status = state->host_kernel->run(call);
    call->state = state;
    return status;
}

#define COLLECTIVE(op)                                                                             \
    TD_CUDA_KERNEL(op, TD_ALL_DTYPES, run_collective,                                              \
                   TD_PREPARE(prepare_collective, collective_state))

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("AllReduceMany", TD_ALL_DTYPES, run_collective,
                   TD_PREPARE(prepare_collective, collective_state), .traits = TD_SKIPS_NAN),
    COLLECTIVE("StartSum"),
    COLLECTIVE("AwaitSum"),
    COLLECTIVE("AllGather"),
    COLLECTIVE("Broadcast"),
};
TD_REGISTER_CUDA_KERNELS(kernels);
