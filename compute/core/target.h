/* A target is what a graph is compiled for: a back end, one of its devices, and the kernels that a
 * client asked for. It is plain data, and plans for equal targets are interchangeable.
 *
 * Ops and passes never test which back end they are on. They ask the target whether it has a kernel
 * for the node that they would emit, so registering a kernel is all it takes to have it used. Any
 * thread may ask. */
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

/* The target's own kernel for an op and dtype, or NULL. Neither a reference kernel nor the CPU's
 * standing in for a GPU's counts, and a target that asks for the reference kernels has none. The
 * kernel may still decline a call. */
const td_kernel *td_target_own_kernel(const td_target *target, const char *op, td_dtype dtype);

static inline bool td_target_has_kernel(const td_target *target, const char *op, td_dtype dtype) {
    return td_target_own_kernel(target, op, dtype) != NULL;
}

/* The same, but the CPU's kernel counts too. It is for an op that is worth a trip to the host. */
bool td_target_has_kernel_or_fallback(const td_target *target, const char *op, td_dtype dtype);

/* Whether one of the target's own kernels takes this very call, whose outputs are sized. Ops and
 * passes ask through td_would_support (compute/ops/common/kernel_query.h). */
bool td_target_supports(const td_target *target, td_call *call);

/* Whether the back end's default kernel for an op and dtype has the trait, whatever the variant. */
bool td_target_has_trait(const td_target *target, const char *op, td_dtype dtype,
                         td_kernel_trait trait);
