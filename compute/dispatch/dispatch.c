#include "compute/dispatch/dispatch.h"

#include "compute/core/schema.h"
#include "compute/dispatch/device_kernel.h"

#define OUTPUTS_ON_STACK 8

/* `types` and `type_list` have room for each output. */
static td_status size_and_run(const td_target *target, td_call *call, td_tensor *types,
                              td_tensor **type_list) {
    const td_node *node = call->node;
    td_tensor **results = call->outputs;
    for (size_t i = 0; i < node->output_count; i++) {
        types[i] = (td_tensor){0};
        type_list[i] = node->outputs[i] ? &types[i] : NULL;
    }
    td_call sized = *call;
    sized.outputs = type_list;
    TD_TRY(td_call_size_outputs(&sized));
    if (node->op->flags & TD_OP_VIEW)
        return td_tensor_view(call->job, call->inputs[0], &types[0].shape, results);
    const td_kernel *kernel = NULL;
    TD_TRY(td_target_choose_kernel(target, &sized, &kernel));
    if (td_target_placement(target) == TD_ON_DEVICE)
        return td_device_run_allocating(kernel, &sized, results);
    return td_kernel_run_allocating(kernel, &sized, results);
}

static td_status run_kernel(const td_target *target, td_call *call) {
    size_t count = call->output_count;
    if (count <= OUTPUTS_ON_STACK) {
        td_tensor types[OUTPUTS_ON_STACK], *type_list[OUTPUTS_ON_STACK];
        return size_and_run(target, call, types, type_list);
    }
    td_tensor *types = td_alloc_zeroed(call->job->account, count,
                                       sizeof(td_tensor) + sizeof(td_tensor *), call->error);
    if (!types)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = size_and_run(target, call, types, (td_tensor **)(types + count));
    td_free(types);
    return status;
}

/* For an op that has a `run` in place of kernels. */
static td_status run_op(td_call *call) {
    const td_node *node = call->node;
    TD_TRY(node->op->run(call));
    for (size_t i = 0; i < node->output_count; i++) {
        if (node->outputs[i] && !call->outputs[i])
            return TD_REFUSE(call, "there is no output %zu with these inputs and attributes", i);
        if (!node->outputs[i])
            td_tensors_release(&call->outputs[i], 1);
    }
    return TD_OK;
}

static td_status check_and_run(const td_target *target, td_call *call) {
    TD_TRY(td_call_check_inputs(call));
    return call->op->run ? run_op(call) : run_kernel(target, call);
}

bool td_operand_goes_to_device(const td_target *target, const td_node *node, size_t position) {
    return td_target_placement(target) == TD_ON_DEVICE && !node->op->run &&
           !(node->op->flags & (TD_OP_VIEW | TD_OP_FORWARDS)) && td_device_reads(node, position);
}

/* Whether an input must be unpacked or moved first. A kernel or a view takes one that is on a GPU
 * as it is, unless the host must read it to size the outputs. */
static inline bool needs_conversion(const td_target *target, const td_call *call, size_t position) {
    const td_tensor *input = call->inputs[position];
    if (!input)
        return false;
    if (input->format != TD_PLAIN)
        return true;
    if (input->placement == TD_ON_HOST)
        return td_operand_goes_to_device(target, call->node, position);
    const td_slot *slots = call->op->inputs;
    return call->op->run ||
           (slots[td_slot_of(slots, call->input_count, position)].flags & TD_SIZING);
}

/* Captures stay packed: a subgraph's plan knows what to do with them. */
TD_OUT_OF_LINE static td_status convert_and_run(const td_target *target, td_call *call) {
    size_t count = call->input_count + call->capture_count;
    td_tensor **inputs =
        td_alloc_zeroed(call->job->account, count, sizeof(td_tensor *), call->error);
    if (!inputs)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = TD_OK;
    for (size_t i = 0; i < count && status == TD_OK; i++) {
        if (i >= call->input_count || !needs_conversion(target, call, i))
            inputs[i] = td_tensor_retain(call->inputs[i]);
        else if (td_operand_goes_to_device(target, call->node, i))
            status =
                td_tensor_convert(call->job, call->inputs[i], TD_PLAIN, TD_ON_DEVICE, &inputs[i]);
        else
            status = td_tensor_to_host(call->job, call->inputs[i], &inputs[i]);
    }
    td_call converted = *call;
    converted.inputs = inputs;
    if (status == TD_OK)
        status = check_and_run(target, &converted);
    td_tensors_release(inputs, count);
    td_free(inputs);
    return status;
}

static bool has_ragged_input(const td_call *call) {
    for (size_t i = 0; i < call->input_count; i++)
        if (call->inputs[i] && call->inputs[i]->kind == TD_RAGGED)
            return true;
    return false;
}

td_status td_pass_offsets_on(td_call *call) {
    td_tensor *output = td_output(call, 0);
    if (!has_ragged_input(call) || !output || output->kind == TD_ARRAY ||
        output->kind == TD_ROW_SPARSE)
        return TD_OK;
    const td_tensor *source = td_call_kept_rows(call, &output->shape);
    if (!source && !call->op->offsets)
        return TD_OK;
    /* Others may hold the output, so the offsets go on a view of it. */
    TD_TRY(td_tensor_view(call->job, output, &output->shape, &call->outputs[0]));
    td_tensor_release(output);
    if (call->op->offsets)
        call->op->offsets(call);
    else
        td_tensor_share_offsets(call->outputs[0], source, source->levels);
    return TD_OK;
}

TD_COLD static void blame(const td_call *call) {
    td_node_blame(call->node, call->error);
    for (size_t i = 0; i < call->input_count; i++)
        td_describe_input(i, call->inputs[i], call->error);
}

td_status td_dispatch(td_job *job, const td_target *target, const td_node *node,
                      td_tensor *const *operands, td_tensor *random, td_tensor **outputs) {
    td_call call = td_call_of(job, node, operands, outputs);
    call.random = random;
    bool converts = false;
    for (size_t i = 0; i < node->input_count; i++)
        converts |= needs_conversion(target, &call, i);
    td_status status = converts ? convert_and_run(target, &call) : check_and_run(target, &call);
    if (status != TD_OK && status != job->stop)
        blame(&call);
    if (status == TD_OK)
        status = td_pass_offsets_on(&call);
    if (status != TD_OK)
        td_tensors_release(outputs, node->output_count);
    return status;
}
