#include "compute/exec/executor/on_device.h"

#include "compute/core/device_tensor.h"
#include "compute/exec/executor/capture.h"

#include <assert.h>
#include <string.h>

/* A result this small is about to be sent, and a variable this small is a counter that the host
 * reads, such as a trainer's step. */
#define SMALL_RESULT ((size_t)64 << 10)
#define SMALL_VARIABLE 16

static unsigned flags_of(const td_op *op, size_t count, size_t position) {
    return op->inputs[td_slot_of(op->inputs, count, position)].flags;
}

bool td_device_reads(const td_node *node, size_t position) {
    return position < node->input_count &&
           !(flags_of(node->op, node->input_count, position) & (TD_SIZING | TD_SHAPE_ONLY));
}

td_status td_device_take_operands(td_job *job, const td_node *node, td_tensor *const *operands,
                                  td_tensor **moved) {
    bool computes = !node->op->run && !(node->op->flags & (TD_OP_VIEW | TD_OP_FORWARDS));
    for (size_t i = 0; i < td_node_operand_count(node); i++)
        if (operands[i] && computes && td_device_reads(node, i))
            TD_TRY(td_tensor_convert(job, operands[i], TD_PLAIN, TD_ON_DEVICE, &moved[i]));
        else
            moved[i] = td_tensor_retain(operands[i]);
    return TD_OK;
}

/* ---- One kernel ---- */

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
        td_tensor *input = inputs[i] = call.inputs[i];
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

/* A commit writes over a variable, which may have come from the host. */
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

/* ---- A schedule ---- */

td_status td_device_create_memory(td_job *job, const td_schedule *schedule, td_tensor **tensors,
                                  td_tensor **arena) {
    for (size_t id = 0; id < schedule->graph->value_count; id++) {
        const td_place *place = &schedule->places[id];
        td_tensor type = {
            .dtype = place->value->dtype, .placement = TD_ON_DEVICE, .shape = place->value->shape};
        if (place->home == TD_ALLOCATED && place->last_step == SIZE_MAX)
            TD_TRY(td_tensor_create_like(job, &type, &tensors[id]));
    }
    return td_device_create_bytes(job, schedule->arena_bytes, arena);
}

td_status td_device_begin(td_execution *run, td_tensor *const *inputs) {
    const td_graph *graph = run->schedule->graph;
    for (size_t i = 0; i < graph->input_count; i++)
        TD_TRY(td_tensor_unpack(run->job, inputs[i], &run->tensors[graph->inputs[i]->id]));
    TD_TRY(td_capture_begin(run));
    if (!run->capture)
        TD_TRY(td_device_create_memory(run->job, run->schedule, run->tensors, &run->device_arena));
    run->arena = run->device_arena->data;
    return TD_OK;
}

td_status td_device_verdict(td_job *job) {
    const td_node *culprit = NULL;
    td_status status = job->stream->module->take_operand_error(job, &job->error, &culprit);
    if (culprit)
        td_node_blame(culprit, &job->error);
    return status;
}

/* Inputs, and what steps without a kernel produce, go to the device when a kernel needs them. */
static td_status bring_operands(td_execution *run, const td_node *node) {
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *value = node->inputs[i];
        if (!value || !td_device_reads(node, i))
            continue;
        if (!run->tensors[value->id])
            value = run->schedule->places[value->id].base;
        td_tensor *held = run->tensors[value->id], *moved = NULL;
        if (!held || held->placement == TD_ON_DEVICE)
            continue;
        TD_TRY(td_tensor_convert(run->job, held, TD_PLAIN, TD_ON_DEVICE, &moved));
        td_tensor_release(held);
        run->tensors[value->id] = moved;
    }
    return TD_OK;
}

static td_status run_step(td_execution *run, size_t index) {
    const td_step *step = &run->schedule->steps[index];
    /* The host must not compute on what a refusal has spoilt, but others wait for a collective. */
    if (td_step_is_on_device(step))
        TD_TRY(bring_operands(run, step->node));
    else if (!(step->node->op->flags & TD_OP_EFFECT))
        TD_TRY(td_device_verdict(run->job));
    TD_TRY(td_execution_step(run, index));
    if (run->profile) {
        TD_TRY(run->job->stream->module->wait(run->job));
        run->profile->steps[run->profile->count - 1].end = td_now();
    }
    return TD_OK;
}

td_status td_device_compute(td_execution *run) {
    const td_schedule *schedule = run->schedule;
    for (size_t next = 0; next < schedule->first_commit;) {
        size_t replayed = 0;
        TD_TRY(td_job_poll(run->job));
        if (run->capture)
            TD_TRY(td_capture_replay(run, next, &replayed));
        if (replayed == 0)
            TD_TRY(run_step(run, next));
        next += TD_MAX(replayed, 1);
    }
    for (size_t i = schedule->first_commit; i < schedule->step_count; i++)
        TD_TRY(bring_operands(run, schedule->steps[i].node));
    return TD_OK;
}

static td_status deliver(td_job *job, td_tensor **tensor, size_t small, bool *downloading) {
    td_tensor *source = *tensor, *own = NULL;
    if (!source || source->placement != TD_ON_DEVICE)
        return TD_OK;
    const td_device_block *block = source->storage->on_device;
    td_status status = TD_OK;
    if (td_tensor_bytes(source) <= small) {
        *downloading = true;
        status = td_tensor_begin_download(job, source, &own);
    } else if (block->reused || block->stream != job->stream) {
        status = td_tensor_copy(job, source, &own);
        if (own)
            td_tensor_share_offsets(own, source, source->levels);
    }
    if (own) {
        *tensor = own;
        td_tensor_release(source);
    }
    return status;
}

td_status td_device_deliver(td_execution *run, td_tensor **results, td_tensor **updated) {
    td_job *job = run->job;
    const td_graph *graph = run->schedule->graph;
    td_status status = TD_OK;
    bool downloading = false;
    for (size_t i = 0; i < graph->output_count && status == TD_OK; i++)
        status = deliver(job, &results[i], SMALL_RESULT, &downloading);
    for (size_t i = 0; i < graph->update_count && status == TD_OK; i++)
        if (run->schedule->places[graph->updates[i].value->id].home != TD_COMMITTED)
            status = deliver(job, &updated[i], SMALL_VARIABLE, &downloading);
    if (downloading)
        TD_TRY(job->stream->module->wait(job));
    return status == TD_OK ? td_device_verdict(job) : status;
}

void td_device_end(td_execution *run) {
    td_stream *stream = run->job->stream;
    /* Another stream frees its constants in its own order, which knows nothing of this one's. */
    if (run->schedule->stream != stream)
        stream->module->wait(run->job);
    /* A run that failed for another reason must leave no refusal for the next. */
    const td_node *culprit = NULL;
    td_error unheard;
    stream->module->take_operand_error(run->job, &unheard, &culprit);
    td_tensors_release(&run->device_arena, 1);
}
