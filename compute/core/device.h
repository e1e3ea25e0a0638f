/* What the engine asks of a GPU back end, which is a module that is loaded at start-up.
 *
 * A job with a stream queues its work there, and waits only for what the host must see. Running one
 * of the module's kernels only queues it, and only a collective's parks. The elements of a tensor
 * that is TD_ON_DEVICE are valid for whatever is queued later on the same stream.
 *
 * Functions that take a job are called on it, one job at a time for each stream, and may park it.
 * The others make no call to the GPU's driver, so any thread may call them, the event loop's too.
 */
#pragma once

#include "compute/core/op.h"

typedef struct td_device_module td_device_module;
typedef struct td_recording td_recording;

/* The start of a back end's own stream. Its address stays valid after it is closed. */
typedef struct td_stream {
    const td_device_module *module;
    int device;
    bool tf32;           /* float32 products may round their operands to TensorFloat-32 */
    td_account *account; /* a reference; charged for the stream while it is open */
} td_stream;

/* Bounds of integers that came from the host, until a kernel overwrites them. */
typedef struct {
    bool is_known;
    int64_t least, most;
} td_integer_range;

/* The start of a back end's own record of one allocation. */
typedef struct td_device_block {
    td_stream *stream;
    void *address; /* aligned to 256 bytes */
    bool reused;   /* a recording writes it again on each run */
    td_integer_range range;
} td_device_block;

struct td_device_module {
    const char *version; /* TD_VERSION */
    const td_table *kernels, *kernels_end;
    const struct td_device_network *network; /* for groups, or NULL */
    size_t stream_bytes;                     /* of host memory, that an open stream holds */

    /* Counts the devices, and fails if there is none. */
    td_status (*start)(int *count, td_error *error);
    void (*stop)(void);

    td_status (*open)(td_job *job, int device); /* sets the job's stream */
    void (*close)(td_stream *stream);
    /* Fails, asking for a restart, once any device has had a fatal fault. */
    td_status (*check_health)(td_error *error);

    /* `contents`, in host memory, may be NULL. The caller does the accounting. */
    td_status (*allocate)(td_job *job, size_t bytes, const void *contents, td_device_block **block);
    /* Takes effect after all that has been queued on the block's own stream. */
    void (*free)(td_device_block *block);

    /* Each queues a copy. `upload` is done with `from` when it returns. `download` is done with
     * `to` only after `wait`, which must follow whatever the status. */
    td_status (*upload)(td_job *job, void *to, const void *from, size_t bytes);
    td_status (*download)(td_job *job, void *to, const void *from, size_t bytes);
    td_status (*copy)(td_job *job, void *to, const void *from, size_t bytes);
    /* Returns when the stream is idle, even if the job is stopped meanwhile. */
    td_status (*wait)(td_job *job);
    /* Fails with the first bad operand that a kernel has found since the last call, and sets
     * `*culprit` to the `node` of that kernel's call. It waits for the stream if a kernel that
     * checks its operands has been queued, or if the host is far ahead of the GPU. */
    td_status (*take_operand_error)(td_job *job, td_error *error, const td_node **culprit);

    /* Records the kernels that `queue` runs, rather than running them. It may do nothing else: no
     * allocation, copy or wait, and it may not yield. A recording is for this stream only. */
    td_status (*record)(td_job *job, td_status (*queue)(void *context), void *context,
                        td_recording **recording);
    td_status (*replay)(td_job *job, td_recording *recording);
    void (*free_recording)(td_recording *recording);
};

/* The symbol under which a module exports its td_device_module. */
#define TD_DEVICE_MODULE_SYMBOL "td_cuda_module"

/* Loads the CUDA module if the host has a driver, before any job runs. Whatever is missing, the
 * engine goes on without GPUs. TENSORD_CUDA_MODULE names another module to load in its place. */
void td_devices_start(void);
/* After the last job. */
void td_devices_stop(void);
int td_device_count(void);

#define TD_NO_DEVICE (-1)
/* Turns "cpu" into TD_NO_DEVICE and "cuda:N" into N, or says what is missing for that device. */
TD_MUST_USE td_status td_device_find(const char *name, int *device, td_error *error);

typedef struct {
    char text[24];
} td_device_string;
td_device_string td_device_name(int device);

/* Gives the job a stream, which the caller comes to own, at the cost of the job's account. */
TD_MUST_USE td_status td_stream_open(td_job *job, int device, bool tf32);
/* Accepts NULL. Tensors may outlive their stream. */
void td_stream_close(td_stream *stream);

/* Differs between streams that cannot share plans, and is 0 on the CPU. */
static inline uint64_t td_stream_key(const td_stream *stream) {
    return stream ? 1 + (2 * (uint64_t)stream->device) + stream->tf32 : 0;
}
