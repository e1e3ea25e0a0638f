#include "compute/core/target.h"

#include "compute/core/device.h"

#include <assert.h>
#include <string.h>

td_target td_job_target(const td_job *job) {
    if (!job->stream)
        return td_cpu_target(NULL);
    return (td_target){
        .backend = TD_CUDA, .device = job->stream->device, .tf32 = job->stream->tf32};
}

static bool is_variant(const td_kernel *kernel, const char *variant) {
    return kernel->variant && variant && strcmp(kernel->variant, variant) == 0;
}

/* The kernel of that variant, else the default one, else the reference; NULL if there is none. If
 * `call` is not NULL, only the kernels that support it count. */
static const td_kernel *find_by_dtype(const td_op *op, td_backend backend, td_dtype dtype,
                                      const char *variant, td_call *call) {
    size_t count = 0;
    const td_kernel *const *kernels = td_kernel_list(op, &count);
    const td_kernel *usual = NULL, *reference = NULL;
    for (size_t i = 0; i < count; i++) {
        const td_kernel *kernel = kernels[i];
        if (kernel->backend != backend || !td_dtype_in(dtype, kernel->dtypes) ||
            (call && kernel->supports && !kernel->supports(call)))
            continue;
        if (variant ? is_variant(kernel, variant) : !kernel->variant)
            return kernel;
        if (!usual && !kernel->variant)
            usual = kernel;
        if (!reference && is_variant(kernel, TD_REFERENCE))
            reference = kernel;
    }
    return usual ? usual : reference;
}

static const td_kernel *find_kernel(td_backend backend, const char *variant, td_call *call) {
    return find_by_dtype(call->op, backend, td_kernel_dtype(call), variant, call);
}

static bool inputs_can_move(const td_call *call) {
    for (size_t i = 0; i < call->input_count; i++)
        if (call->inputs[i] && !td_tensor_is_movable(call->inputs[i]))
            return false;
    return true;
}

TD_COLD static td_status explain_missing_kernel(const td_call *call) {
    td_dtype dtype = td_kernel_dtype(call);
    const char *slot = call->op->inputs[call->op->dtype_slot].name;
    if (dtype == TD_NO_DTYPE)
        return TD_FAIL(call->error, TD_INVALID_TYPE, "slot %s gives the dtype, but is empty",
                       slot ? slot : call->op->outputs[0].name);
    return TD_FAIL(call->error, TD_UNSUPPORTED, "there is no kernel for %s", td_dtype_name(dtype));
}

td_status td_target_choose_kernel(const td_target *target, td_call *call,
                                  const td_kernel **kernel) {
    *kernel = td_kernel_dtype(call) ? find_kernel(TD_CPU, target->variant, call) : NULL;
    if (!*kernel)
        return explain_missing_kernel(call);
    /* Variants are the CPU's, so a client that names one gets it on any target. */
    if (target->backend == TD_CPU || is_variant(*kernel, target->variant) || !inputs_can_move(call))
        return TD_OK;
    const td_kernel *on_device = find_kernel(target->backend, NULL, call);
    if (on_device)
        *kernel = on_device;
    return TD_OK;
}

static bool is_own(const td_target *target, const td_kernel *kernel) {
    bool wants_reference = target->variant && strcmp(target->variant, TD_REFERENCE) == 0;
    return kernel && !wants_reference && !is_variant(kernel, TD_REFERENCE);
}

static const td_kernel *kernel_named(td_backend backend, const char *name, td_dtype dtype,
                                     const char *variant) {
    const td_op *op = td_op_find(name);
    assert(op && "a rule asked for a kernel of what is no op");
    return find_by_dtype(op, backend, dtype, variant, NULL);
}

const td_kernel *td_target_own_kernel(const td_target *target, const char *op, td_dtype dtype) {
    const td_kernel *kernel = kernel_named(target->backend, op, dtype, target->variant);
    return is_own(target, kernel) ? kernel : NULL;
}

bool td_target_has_kernel_or_fallback(const td_target *target, const char *op, td_dtype dtype) {
    td_target cpu = td_cpu_target(target->variant);
    return td_target_has_kernel(target, op, dtype) || td_target_has_kernel(&cpu, op, dtype);
}

bool td_target_supports(const td_target *target, td_call *call) {
    return is_own(target, find_kernel(target->backend, target->variant, call));
}

bool td_target_has_trait(const td_target *target, const char *op, td_dtype dtype,
                         td_kernel_trait trait) {
    const td_kernel *kernel = kernel_named(target->backend, op, dtype, NULL);
    return kernel && (kernel->traits & trait);
}
