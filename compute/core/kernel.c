/* Calls a kernel's hooks, and does around them what is the same for all kernels.
 *
 * For a kernel with `computes_in`, each float operand of another dtype gets a stand-in: a tensor of
 * that dtype in the workspace. Inputs are cast into their stand-ins before the run, and outputs are
 * cast from theirs after it. The workspace then holds, in this order, the stand-ins' headers and
 * the new list of operands, the stand-ins' elements, and the kernel's own workspace. */
#include "compute/core/kernel.h"

#include "compute/core/target.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static bool checking_inputs;

__attribute__((constructor)) static void read_environment(void) {
    const char *setting = getenv("TENSORD_CHECK_KERNELS");
    checking_inputs = setting && strcmp(setting, "1") == 0;
}

void td_kernel_check_inputs(bool enabled) {
    checking_inputs = enabled;
}

static size_t operand_count(const td_call *call) {
    return call->input_count + call->output_count;
}

/* Inputs, and then outputs. */
static td_tensor *operand(const td_call *call, size_t index) {
    return index < call->input_count ? call->inputs[index]
                                     : call->outputs[index - call->input_count];
}

static bool is_converted(const td_kernel *kernel, const td_call *call, size_t index) {
    const td_tensor *tensor = operand(call, index);
    return tensor && tensor->dtype != kernel->computes_in && tensor->kind != TD_ARRAY &&
           td_dtype_in(tensor->dtype, TD_FLOATS);
}

static bool converts(const td_kernel *kernel, const td_call *call) {
    for (size_t i = 0; kernel->computes_in && i < operand_count(call); i++)
        if (is_converted(kernel, call, i))
            return true;
    return false;
}

static size_t aligned(size_t bytes) {
    return (bytes + TD_ALIGNMENT - 1) / TD_ALIGNMENT * TD_ALIGNMENT;
}

static size_t converted_bytes(const td_kernel *kernel, const td_tensor *tensor) {
    return aligned((size_t)td_tensor_count(tensor) * td_dtype_size(kernel->computes_in));
}

/* The workspace of a call that converts starts with a stand-in and a pointer for each operand. */
static size_t stand_in_bytes(const td_call *call) {
    return aligned(operand_count(call) * (sizeof(td_tensor) + sizeof(td_tensor *)));
}

static bool has_nothing_to_do(const td_call *call) {
    for (size_t i = 0; i < call->output_count; i++)
        if (call->outputs[i] && td_tensor_count(call->outputs[i]) > 0)
            return false;
    return call->output_count > 0 && !(call->op->flags & TD_OP_EFFECT);
}

td_status td_kernel_prepare(const td_kernel *kernel, td_call *call, td_arena *arena) {
    if (!kernel->prepare || has_nothing_to_do(call))
        return TD_OK;
    void *state = td_arena_alloc(arena, 1, kernel->state_bytes, call->error);
    if (!state)
        return TD_RESOURCE_EXHAUSTED;
    call->state = state;
    call->state_arena = arena;
    td_status status = kernel->prepare(call, state);
    call->state_arena = NULL;
    return status;
}

/* `workspace` and `run` must take what they need from the state, so they are not shown the
 * attributes. Returns those, for the caller to put back. */
static const td_attr *hide_attrs(td_call *call) {
    const td_attr *attrs = call->attrs;
    call->attrs = NULL;
    return attrs;
}

size_t td_kernel_workspace(const td_kernel *kernel, td_call *call) {
    if ((!kernel->workspace && !kernel->computes_in) || has_nothing_to_do(call))
        return 0;
    const td_attr *attrs = hide_attrs(call);
    size_t bytes = kernel->workspace ? kernel->workspace(call) : 0;
    call->attrs = attrs;
    bytes = TD_MIN(bytes, TD_MAX_WORKSPACE);
    if (!converts(kernel, call))
        return bytes;
    /* The kernel sized its share for the operands' own dtype, which may be the narrowest. */
    bytes *= td_dtype_size(kernel->computes_in) / td_dtype_size(TD_FLOAT16);
    bytes += stand_in_bytes(call);
    for (size_t i = 0; i < operand_count(call); i++)
        if (is_converted(kernel, call, i))
            bytes = TD_MIN(bytes + converted_bytes(kernel, operand(call, i)), TD_MAX_WORKSPACE);
    return bytes;
}

/* The kernel of Cast needs neither a state nor a workspace, so it is simply run. */
static td_status convert(td_job *job, td_tensor *to, td_tensor *from) {
    if (!from->data)
        return TD_OK;
    td_call call = {.op = td_op_find("Cast"),
                    .job = job,
                    .error = &job->error,
                    .inputs = &from,
                    .outputs = &to,
                    .input_count = 1,
                    .output_count = 1};
    td_target cpu = td_cpu_target(NULL);
    const td_kernel *cast = NULL;
    TD_TRY(td_target_choose_kernel(&cpu, &call, &cast));
    assert(!cast->prepare && !cast->workspace);
    return cast->run(&call);
}

TD_OUT_OF_LINE static td_status run_converted(const td_kernel *kernel, td_call *call) {
    td_tensor *stand_ins = call->workspace;
    assert(stand_ins);
    td_tensor **operands = (td_tensor **)(stand_ins + operand_count(call));
    char *free_space = (char *)call->workspace + stand_in_bytes(call);
    for (size_t i = 0; i < operand_count(call); i++) {
        td_tensor *real = operand(call, i);
        operands[i] = real;
        if (!is_converted(kernel, call, i))
            continue;
        operands[i] = &stand_ins[i];
        stand_ins[i] = (td_tensor){.kind = real->kind,
                                   .dtype = kernel->computes_in,
                                   .shape = real->shape,
                                   .data = free_space,
                                   .rows = real->rows,
                                   .height = real->height,
                                   .lod = i < call->input_count ? real->lod : NULL,
                                   .levels = real->levels};
        free_space += converted_bytes(kernel, real);
        if (i < call->input_count)
            TD_TRY(convert(call->job, operands[i], real));
    }
    td_call converted = *call;
    converted.inputs = operands;
    converted.outputs = operands + call->input_count;
    converted.workspace = free_space;
    td_status status = kernel->run(&converted);
    call->inputs_read = converted.inputs_read;
    for (size_t i = call->input_count; i < operand_count(call); i++) {
        if (!is_converted(kernel, call, i))
            continue;
        if (status == TD_OK)
            status = convert(call->job, operand(call, i), operands[i]);
        if (operands[i]->lod)
            td_tensor_share_offsets(operand(call, i), operands[i], operands[i]->levels);
        td_tensor_release(operands[i]->lod);
    }
    return status;
}

TD_COLD static td_status check_inputs_read(const td_call *call) {
    for (size_t i = 0; i < TD_MIN(call->input_count, 64); i++) {
        const td_slot *slot = &call->op->inputs[td_slot_of(call->op->inputs, call->input_count, i)];
        if (call->inputs[i] && !((call->inputs_read >> i) & 1) &&
            !(slot->flags & (TD_SHAPE_ONLY | TD_SIZING)))
            return TD_FAIL(call->error, TD_INTERNAL, "the kernel never read its input %s",
                           slot->name);
    }
    return TD_OK;
}

td_status td_kernel_run(const td_kernel *kernel, td_call *call) {
    if (has_nothing_to_do(call))
        return TD_OK;
    call->inputs_read = 0;
    const td_attr *attrs = hide_attrs(call);
    td_status status = converts(kernel, call) ? run_converted(kernel, call) : kernel->run(call);
    call->attrs = attrs;
    TD_TRY(status);
    return checking_inputs ? check_inputs_read(call) : TD_OK;
}

static td_status allocate_and_run(const td_kernel *kernel, td_call *call, td_tensor *const *types,
                                  td_arena *arena) {
    for (size_t i = 0; i < call->output_count; i++)
        if (types[i])
            TD_TRY(td_tensor_create_like(call->job, types[i], &call->outputs[i]));
    if (!call->state)
        TD_TRY(td_kernel_prepare(kernel, call, arena));
    /* An empty workspace is not NULL, since C forbids adding even an offset of 0 to NULL. */
    alignas(TD_ALIGNMENT) static char no_workspace;
    size_t bytes = td_kernel_workspace(kernel, call);
    void *allocated = bytes ? td_alloc(call->job->account, bytes, call->error) : NULL;
    if (bytes && !allocated)
        return TD_RESOURCE_EXHAUSTED;
    call->workspace = bytes ? allocated : &no_workspace;
    td_status status = td_kernel_run(kernel, call);
    td_free(allocated);
    return status;
}

td_status td_kernel_run_allocating(const td_kernel *kernel, const td_call *sized,
                                   td_tensor **results) {
    td_call call = *sized;
    call.outputs = results;
    call.building = false;
    for (size_t i = 0; i < call.output_count; i++)
        results[i] = NULL;
    td_state_arena local;
    td_state_arena_init(&local, call.job->account);
    td_status status = allocate_and_run(kernel, &call, sized->outputs, &local.arena);
    td_arena_clear(&local.arena);
    if (status != TD_OK)
        td_tensors_release(results, call.output_count);
    return status;
}
