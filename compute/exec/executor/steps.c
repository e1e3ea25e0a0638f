#include "compute/exec/executor/steps.h"

#include "compute/dispatch/dispatch.h"

static const td_home *home_of(const td_execution *run, const td_value *value) {
    return &run->schedule->homes[value->id];
}

static td_status allocate(td_job *job, const td_value *value, td_placement placement,
                          td_tensor **tensor) {
    td_tensor type = {.dtype = value->dtype, .placement = placement, .shape = value->shape};
    return td_tensor_create_like(job, &type, tensor);
}

td_status td_allocate_results(td_job *job, const td_schedule *schedule, td_tensor **tensors) {
    for (size_t id = 0; id < schedule->graph->value_count; id++) {
        const td_home *home = &schedule->homes[id];
        if (home->last_step == TD_END_OF_RUN && home->kind == TD_ALLOCATED)
            TD_TRY(
                allocate(job, home->value, td_target_placement(&schedule->target), &tensors[id]));
    }
    return TD_OK;
}

static td_tensor *own_tensor(const td_execution *run, const td_value *value) {
    return run->tensors[value->id] ? run->tensors[value->id] : value->constant;
}

/* What a kernel sees of a value: its own tensor, or else `header`, filled in to describe the memory
 * of its base or its part of the arena. */
static td_tensor *operand(td_execution *run, const td_value *value, td_tensor *header) {
    if (!value)
        return NULL;
    td_tensor *tensor = own_tensor(run, value);
    if (tensor)
        return tensor;
    const td_value *base = home_of(run, value)->base;
    const td_tensor *memory = own_tensor(run, base);
    *header = (td_tensor){.dtype = value->dtype, .shape = value->shape};
    if (memory) {
        header->format = memory->format;
        header->placement = memory->placement;
        header->data = memory->data;
        header->storage = memory->storage;
    } else {
        header->placement = run->executor->placement;
        header->data = run->arena + home_of(run, base)->offset;
    }
    return header;
}

td_status td_execution_tensor(td_execution *run, const td_value *value, td_tensor **tensor) {
    const td_home *home = home_of(run, value);
    if (home->kind == TD_VIEWED && !run->tensors[value->id])
        TD_TRY(td_tensor_view(run->job, own_tensor(run, home->base), &value->shape,
                              &run->tensors[value->id]));
    *tensor = own_tensor(run, home->kind == TD_COMMITTED ? home->base : value);
    return TD_OK;
}

static td_status size_workspace(td_execution *run, const td_kernel *kernel, td_call *call) {
    size_t bytes = td_kernel_workspace(kernel, call);
    if (!run->workspace || td_tensor_bytes(run->workspace) < bytes) {
        td_tensor type = {.dtype = TD_UINT8,
                          .placement = run->executor->placement,
                          .shape = TD_SHAPE((int64_t)bytes)};
        td_tensors_release(&run->workspace, 1);
        TD_TRY(td_tensor_create_like(run->job, &type, &run->workspace));
    }
    call->workspace = run->workspace->data;
    return TD_OK;
}

/* Allocates the outputs and the workspace that the step still lacks. */
static td_status set_up_call(td_execution *run, const td_step *step, td_call *call) {
    const td_node *node = step->node;
    td_tensor **outputs = run->operands + node->input_count;
    for (size_t i = 0; i < node->input_count; i++)
        run->operands[i] = operand(run, node->inputs[i], &run->headers[i]);
    for (size_t i = 0; i < node->output_count; i++) {
        const td_value *output = node->outputs[i];
        if (output && home_of(run, output)->kind == TD_ALLOCATED && !run->tensors[output->id])
            TD_TRY(allocate(run->job, output, run->executor->placement, &run->tensors[output->id]));
        outputs[i] = operand(run, output, &run->headers[node->input_count + i]);
    }
    *call = td_call_of(run->job, node, run->operands, outputs);
    call->state = step->state;
    call->workspace = run->arena + step->workspace;
    return step->sizes_workspace ? size_workspace(run, step->kernel, call) : TD_OK;
}

td_status td_step_reserve(td_execution *run, size_t index) {
    td_call call;
    return set_up_call(run, &run->schedule->steps[index], &call);
}

static td_status run_kernel(td_execution *run, const td_step *step) {
    td_call call;
    TD_TRY(set_up_call(run, step, &call));
    td_status status = run->executor->run_kernel(step->kernel, &call);
    if (status != TD_OK && status != run->job->stop)
        td_node_blame(step->node, call.error);
    return status;
}

static td_status run_dynamic(td_execution *run, const td_node *node) {
    size_t count = td_node_operand_count(node);
    td_tensor **outputs = run->operands + count;
    for (size_t i = 0; i < count; i++) {
        run->operands[i] = NULL;
        if (node->inputs[i])
            TD_TRY(td_execution_tensor(run, node->inputs[i], &run->operands[i]));
    }
    td_eager_options options = {.variant = run->schedule->target.variant,
                                .random = node->keyed ? run->operands[count - 1] : NULL,
                                .as_written = !run->schedule->optimized,
                                .in_cached_plan = run->schedule->is_cached,
                                .profile = run->profile};
    TD_TRY(run->run_node(run->job, node, run->operands, &options, outputs));
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            run->tensors[node->outputs[i]->id] = outputs[i];
    return TD_OK;
}

static inline void release_if_dead(td_execution *run, const td_value *value, size_t step) {
    const td_home *home = home_of(run, value);
    if (run->tensors[value->id] && home->last_step == step && home->kind != TD_GIVEN)
        td_tensors_release(&run->tensors[value->id], 1);
}

static void release_dead(td_execution *run, td_value *const *values, size_t count, size_t step) {
    for (size_t i = 0; i < count; i++)
        if (values[i]) {
            release_if_dead(run, values[i], step);
            release_if_dead(run, home_of(run, values[i])->base, step);
        }
}

td_status td_step_run(td_execution *run, size_t index) {
    const td_step *step = &run->schedule->steps[index];
    const td_node *node = step->node;
    td_profile *profile = run->profile;
    size_t place = profile ? profile->count++ : 0;
    uint64_t start = profile ? td_now() : 0;
    TD_TRY(step->kernel ? run_kernel(run, step) : run_dynamic(run, node));
    release_dead(run, node->inputs, td_node_operand_count(node), index);
    release_dead(run, node->outputs, node->output_count, index);
    if (profile)
        profile->steps[place] =
            (td_step_time){node->op->name, node->name, node->fusion, start, td_now()};
    return TD_OK;
}
