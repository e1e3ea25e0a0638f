/* The CUDA module's entry: the table through which the engine reaches it (compute/core/device.h).
 *
 * Its files, of which each calls only those before it:
 *
 *   errors         statuses from CUDA's results, and fatal faults
 *   cleanup        deferred frees, and the thread that notices when the GPUs are idle
 *   stream         a session's CUDA streams, and waiting for an event
 *   blas, context  what all sessions share on a GPU
 *   stream_pool    opening and closing streams, and giving idle memory back
 *   transfer       copies to and from the host
 *   memory         allocating and freeing tensors
 *   recording      CUDA graphs
 *   operand_error  how a kernel reports a bad operand
 *   kernels/       the host half of each kernel; launch.h joins it to the half in kernels/device/
 *   nccl/          a group's collectives between GPUs */
#include "compute/collective/device_network.h"
#include "compute/cuda/cleanup.h"
#include "compute/cuda/memory.h"
#include "compute/cuda/operand_error.h"
#include "compute/cuda/recording.h"
#include "compute/cuda/stream.h"
#include "compute/cuda/stream_pool.h"
#include "compute/cuda/transfer.h"

extern const td_device_module td_cuda_module;
TD_DECLARE_TABLE(td_cuda_tables);
/* Its address is NULL in a build without nccl/. */
extern const td_device_network td_nccl_network __attribute__((weak));

static void trim(void) {
    td_cuda_trim_memory_pools();
    td_cuda_trim_closed_streams();
}

static td_status start(int *count, td_error *error) {
    cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaErrorNoDevice || (result == cudaSuccess && *count == 0))
        return TD_FAIL(error, TD_UNAVAILABLE, "the NVIDIA driver finds no GPU");
    if (result != cudaSuccess)
        return TD_FAIL(error, TD_UNAVAILABLE, "the NVIDIA driver cannot be used: %s",
                       cudaGetErrorString(result));
    *count = TD_MIN(*count, TD_MOST_DEVICES);
    if (td_cuda_module.network)
        td_cuda_module.network->start();
    return td_cleanup_start(trim, error);
}

static void stop(void) {
    if (td_cuda_module.network)
        td_cuda_module.network->stop();
    td_cleanup_stop();
}

static td_status open_stream(td_job *job, int device) {
    return td_cuda_open(&td_cuda_module, job, device);
}

const td_device_module td_cuda_module = {
    .version = TD_VERSION,
    .kernels = td_cuda_tables_begin,
    .kernels_end = td_cuda_tables_end,
    .network = &td_nccl_network,
    .stream_bytes = TD_PINNED_BYTES,
    .start = start,
    .stop = stop,
    .open = open_stream,
    .close = td_cuda_close,
    .check_health = td_cuda_check_health,
    .allocate = td_cuda_allocate,
    .free = td_cuda_free,
    .upload = td_cuda_upload,
    .download = td_cuda_download,
    .copy = td_cuda_copy,
    .wait = td_cuda_wait,
    .take_operand_error = td_cuda_take_operand_error,
    .record = td_cuda_record,
    .replay = td_cuda_replay,
    .free_recording = td_cuda_free_recording,
};
