/* A target is what a graph is compiled for: a back end, one of its devices, and the kernels that a
 * client asked for. It is plain data, and plans for equal targets are interchangeable.
 *
 * Ops and passes never test which back end they are on. They ask the target whether it has a kernel
 * for the node that they would emit. */
#pragma once

#include "compute/core/kernel.h"

typedef struct {
    td_backend backend;
    int device;          /* which of the back end's devices; 0 on the CPU */
    bool tf32;           /* float32 products may round their operands to TensorFloat-32 */
    const char *variant; /* the kernels to prefer, or NULL for the default ones */
} td_target;

/* The job's GPU if it has one, and otherwise the CPU. */
td_target td_job_target(const td_job *job);

static inline td_target td_cpu_target(const char *variant) {
    return (td_target){.backend = TD_CPU, .variant = variant};
}

/* Where the target's kernels read and write their operands. */
static inline td_placement td_target_placement(const td_target *target) {
    return target->backend == TD_CPU ? TD_ON_HOST : TD_ON_DEVICE;
}

/* Picks the kernel for a call whose outputs are sized, or says why there is none. A GPU that has no
 * kernel for the call falls back on the CPU's. */
TD_MUST_USE td_status td_target_choose_kernel(const td_target *target, td_call *call,
                                              const td_kernel **kernel);
