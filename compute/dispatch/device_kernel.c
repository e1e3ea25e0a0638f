#include "compute/dispatch/device_kernel.h"

#include "compute/core/device_tensor.h"

#include <assert.h>

static unsigned flags_of(const td_op *op, size_t count, size_t position) {
    return op->inputs[td_slot_of(op->inputs, count, position)].flags;
}

bool td_device_reads(const td_node *node, size_t position) {
    return position < node->input_count &&
           !(flags_of(node->op, node->input_count, position) & (TD_SIZING | TD_SHAPE_ONLY));
}

static td_status queue_kernel(const td_kernel *kernel, td_call *call) {
    for (size_t i = 0; i < call->input_count; i++)
        assert(!call->inputs[i] || !td_device_reads(call->node, i) ||
               call->inputs[i]->placement == TD_ON_DEVICE);
    return td_kernel_run(kernel, call);
}

static td_status allocate_and_queue(const td_kernel *kernel, td_call *call, td_tensor *const *types,
                                    td_arena *arena, td_tensor **workspace) {
    for (size_t i = 0; i < call->output_count; i++)
        if (types[i]) {
            types[i]->placement = TD_ON_DEVICE;
            TD_TRY(td_tensor_create_like(call->job, types[i], &call->outputs[i]));
        }
    TD_TRY(td_kernel_prepare(kernel, call, arena));
    TD_TRY(td_device_create_bytes(call->job, td_kernel_workspace(kernel, call), workspace));
    call->workspace = (*workspace)->data;
    TD_TRY(queue_kernel(kernel, call));
    const td_node *culprit = NULL;
    return call->job->stream->module->take_operand_error(call->job, call->error, &culprit);
}

static td_status run_on_host(const td_kernel *kernel, const td_call *sized, td_tensor **results) {
    td_job *job = sized->job;
    td_call call = *sized;
    td_tensor **inputs =
        td_alloc_zeroed(job->account, call.input_count, sizeof(td_tensor *), call.error);
    td_status status = inputs ? TD_OK : TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < call.input_count && status == TD_OK; i++) {
        td_tensor *input = call.inputs[i];
        inputs[i] = input;
        if (input && input->placement == TD_ON_DEVICE &&
            !(flags_of(call.op, call.input_count, i) & TD_SHAPE_ONLY))
            status = td_tensor_download(job, input, &inputs[i]);
    }
    call.inputs = inputs;
    if (status == TD_OK)
        status = td_kernel_run_allocating(kernel, &call, results);
    for (size_t i = 0; inputs && i < call.input_count; i++)
        if (inputs[i] != sized->inputs[i])
            td_tensor_release(inputs[i]);
    td_free(inputs);
    return status;
}

td_status td_device_run_allocating(const td_kernel *kernel, const td_call *sized,
                                   td_tensor **results) {
    if (kernel->backend == TD_CPU)
        return run_on_host(kernel, sized, results);
    td_call call = *sized;
    td_tensor *workspace = NULL;
    call.outputs = results;
    td_state_arena local;
    td_state_arena_init(&local, call.job->account);
    td_status status = allocate_and_queue(kernel, &call, sized->outputs, &local.arena, &workspace);
    td_arena_clear(&local.arena);
    td_tensor_release(workspace);
    if (status != TD_OK)
        td_tensors_release(results, call.output_count);
    return status;
}

/* `types` has room for a tensor and two pointers for each output. */
static td_status fall_back(const td_kernel *kernel, const td_call *call, td_tensor *types) {
    td_call sized = *call;
    sized.outputs = (td_tensor **)(types + call->output_count);
    td_tensor **results = sized.outputs + call->output_count;
    for (size_t i = 0; i < call->output_count; i++)
        if (call->outputs[i]) {
            types[i] =
                (td_tensor){.dtype = call->outputs[i]->dtype, .shape = call->outputs[i]->shape};
            sized.outputs[i] = &types[i];
        }
    td_status status = run_on_host(kernel, &sized, results);
    for (size_t i = 0; i < call->output_count && status == TD_OK; i++)
        if (call->outputs[i] && results[i])
            status = call->job->stream->module->upload(
                call->job, call->outputs[i]->data, results[i]->data, td_tensor_bytes(results[i]));
    td_tensors_release(results, call->output_count);
    return status;
}

/* Integers that were uploaded have a known range, which spares kernels a check of indices. A commit
 * writes over such a variable in place, and then the range is stale. */
static void forget_ranges(const td_call *call) {
    for (size_t i = 0; i < call->output_count; i++) {
        const td_storage *storage = call->outputs[i] ? call->outputs[i]->storage : NULL;
        if (storage && storage->on_device)
            storage->on_device->range.is_known = false;
    }
}

td_status td_device_run(const td_kernel *kernel, td_call *call) {
    forget_ranges(call);
    if (kernel->backend != TD_CPU)
        return queue_kernel(kernel, call);
    td_tensor *types = td_alloc_zeroed(call->job->account, call->output_count,
                                       sizeof(td_tensor) + (2 * sizeof(td_tensor *)), call->error);
    td_status status = types ? fall_back(kernel, call, types) : TD_RESOURCE_EXHAUSTED;
    td_free(types);
    return status;
}
