#include "compute/exec/executor/execute.h"

#include "compute/exec/eager.h"
#include "compute/exec/executor/on_device.h"
#include "protocol/base/account.h"

#include <assert.h>
#include <string.h>

static const td_place *place_of(const td_execution *run, const td_value *value) {
    return &run->schedule->places[value->id];
}

static td_placement arena_placement(const td_execution *run) {
    return td_target_placement(&run->schedule->target);
}

static td_status allocate(td_execution *run, const td_value *value) {
    if (place_of(run, value)->home != TD_ALLOCATED || run->tensors[value->id])
        return TD_OK;
    td_tensor type = {
        .dtype = value->dtype, .placement = arena_placement(run), .shape = value->shape};
    return td_tensor_create_like(run->job, &type, &run->tensors[value->id]);
}

static td_status allocate_frame(td_execution *run) {
    const td_schedule *schedule = run->schedule;
    size_t pointers = schedule->graph->value_count + schedule->most_operands;
    size_t frame = (pointers * sizeof(td_tensor *)) + (schedule->most_operands * sizeof(td_tensor));
    frame = (frame + TD_ALIGNMENT - 1) / TD_ALIGNMENT * TD_ALIGNMENT;
    size_t arena_bytes = run->job->stream ? 0 : schedule->arena_bytes;
    if (arena_bytes >= TD_SLOW_ALLOCATION)
        td_job_move_to_worker(run->job);
    char *block = td_alloc(run->job->account, frame + arena_bytes, &run->job->error);
    if (!block)
        return TD_RESOURCE_EXHAUSTED;
    run->tensors = memset(block, 0, pointers * sizeof(td_tensor *));
    run->operands = run->tensors + schedule->graph->value_count;
    run->headers = (td_tensor *)(run->tensors + pointers);
    run->arena = block + frame;
    return TD_OK;
}

static td_status begin_on_host(td_execution *run, td_tensor *const *inputs) {
    const td_schedule *schedule = run->schedule;
    const td_graph *graph = schedule->graph;
    for (size_t i = 0; i < graph->input_count; i++)
        TD_TRY(td_tensor_convert(run->job, inputs[i], graph->inputs[i]->format,
                                 graph->inputs[i]->placement, &run->tensors[graph->inputs[i]->id]));
    for (size_t id = 0; id < graph->value_count; id++)
        if (schedule->places[id].last_step == SIZE_MAX)
            TD_TRY(allocate(run, schedule->places[id].value));
    return TD_OK;
}

td_status td_execution_begin(td_job *job, const td_schedule *schedule, td_tensor *const *inputs,
                             td_profile *profile, td_execution *run) {
    *run = (td_execution){.job = job, .schedule = schedule, .profile = profile};
    TD_TRY(allocate_frame(run));
    TD_TRY(job->stream ? td_device_begin(run, inputs) : begin_on_host(run, inputs));
    if (profile) {
        profile->count = 0;
        profile->steps =
            td_arena_alloc(profile->arena, schedule->step_count, sizeof(td_step_time), &job->error);
        if (!profile->steps)
            return TD_RESOURCE_EXHAUSTED;
    }
    return TD_OK;
}

static td_tensor *own_tensor(const td_execution *run, const td_value *value) {
    return run->tensors[value->id] ? run->tensors[value->id] : value->constant;
}

/* What a kernel sees of a value. */
static td_tensor *operand(td_execution *run, const td_value *value, td_tensor *header) {
    if (!value)
        return NULL;
    td_tensor *tensor = own_tensor(run, value);
    if (tensor)
        return tensor;
    const td_value *base = place_of(run, value)->base;
    const td_tensor *memory = own_tensor(run, base);
    *header = (td_tensor){.dtype = value->dtype,
                          .format = memory ? memory->format : TD_PLAIN,
                          .placement = memory ? memory->placement : arena_placement(run),
                          .shape = value->shape,
                          .data = memory ? memory->data : run->arena + place_of(run, base)->offset,
                          .storage = memory ? memory->storage : NULL};
    return header;
}

td_status td_execution_tensor(td_execution *run, const td_value *value, td_tensor **tensor) {
    const td_place *place = place_of(run, value);
    if (place->home == TD_VIEWED && !run->tensors[value->id])
        TD_TRY(td_tensor_view(run->job, own_tensor(run, place->base), &value->shape,
                              &run->tensors[value->id]));
    *tensor = own_tensor(run, place->home == TD_COMMITTED ? place->base : value);
    return TD_OK;
}

static td_status find_spare(td_execution *run, const td_kernel *kernel, td_call *call) {
    size_t bytes = td_kernel_workspace(kernel, call);
    if (!run->spare || td_tensor_bytes(run->spare) < bytes) {
        td_tensor type = {.dtype = TD_UINT8,
                          .placement = arena_placement(run),
                          .shape = TD_SHAPE((int64_t)bytes)};
        td_tensors_release(&run->spare, 1);
        TD_TRY(td_tensor_create_like(run->job, &type, &run->spare));
    }
    call->workspace = run->spare->data;
    return TD_OK;
}

/* Allocates what the step still lacks. */
static td_status prepare_call(td_execution *run, const td_step *step, td_call *call) {
    const td_node *node = step->node;
    td_tensor **outputs = run->operands + node->input_count;
    for (size_t i = 0; i < node->input_count; i++)
        run->operands[i] = operand(run, node->inputs[i], &run->headers[i]);
    for (size_t i = 0; i < node->output_count; i++) {
        if (node->outputs[i])
            TD_TRY(allocate(run, node->outputs[i]));
        outputs[i] = operand(run, node->outputs[i], &run->headers[node->input_count + i]);
    }
    *call = (td_call){.op = node->op,
                      .attrs = node->attrs,
                      .job = run->job,
                      .error = &run->job->error,
                      .inputs = run->operands,
                      .outputs = outputs,
                      .input_count = node->input_count,
                      .output_count = node->output_count,
                      .node = node,
                      .state = step->state,
                      .workspace = run->arena + step->workspace};
    return step->is_open ? find_spare(run, step->kernel, call) : TD_OK;
}

static td_status run_kernel(td_execution *run, const td_step *step) {
    td_call call;
    TD_TRY(prepare_call(run, step, &call));
    td_status status =
        run->job->stream ? td_device_run(step->kernel, &call) : td_kernel_run(step->kernel, &call);
    if (status != TD_OK && status != run->job->stop)
        td_node_blame(step->node, call.error);
    return status;
}

static td_status run_unsized(td_execution *run, const td_node *node) {
    size_t count = td_node_operand_count(node);
    td_tensor **outputs = run->operands + count;
    for (size_t i = 0; i < count; i++) {
        run->operands[i] = NULL;
        if (node->inputs[i])
            TD_TRY(td_execution_tensor(run, node->inputs[i], &run->operands[i]));
    }
    td_eager_options options = {.variant = run->schedule->target.variant,
                                .random = node->keyed ? run->operands[count - 1] : NULL,
                                .as_written = !run->schedule->optimized};
    TD_TRY(td_node_run(run->job, node, run->operands, &options, outputs));
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            run->tensors[node->outputs[i]->id] = outputs[i];
    return TD_OK;
}

static inline void release_if_dead(td_execution *run, const td_value *value, size_t step) {
    const td_place *place = place_of(run, value);
    if (run->tensors[value->id] && place->last_step == step && place->home != TD_GIVEN)
        td_tensors_release(&run->tensors[value->id], 1);
}

static void release_dead(td_execution *run, td_value *const *values, size_t count, size_t step) {
    for (size_t i = 0; i < count; i++)
        if (values[i]) {
            release_if_dead(run, values[i], step);
            release_if_dead(run, place_of(run, values[i])->base, step);
        }
}

td_status td_execution_step(td_execution *run, size_t index) {
    const td_step *step = &run->schedule->steps[index];
    const td_node *node = step->node;
    uint64_t start = run->profile ? td_now() : 0;
    TD_TRY(step->kernel ? run_kernel(run, step) : run_unsized(run, node));
    release_dead(run, node->inputs, td_node_operand_count(node), index);
    release_dead(run, node->outputs, node->output_count, index);
    if (run->profile)
        run->profile->steps[run->profile->count++] =
            (td_step_time){node->op->name, node->name, node->fusion, start, td_now()};
    return TD_OK;
}

static td_status compute_on_host(td_execution *run) {
    for (size_t i = 0; i < run->schedule->first_commit; i++) {
        TD_TRY(td_job_poll(run->job));
        TD_TRY(td_execution_step(run, i));
    }
    return TD_OK;
}

td_status td_execution_compute(td_execution *run) {
    const td_schedule *schedule = run->schedule;
    TD_TRY(run->job->stream ? td_device_compute(run) : compute_on_host(run));
    td_call call; /* The commit cannot allocate. */
    for (size_t i = schedule->first_commit; i < schedule->step_count; i++)
        if (schedule->steps[i].is_open)
            TD_TRY(prepare_call(run, &schedule->steps[i], &call));
    return TD_OK;
}

td_status td_execution_outputs(td_execution *run, td_tensor **outputs) {
    const td_graph *graph = run->schedule->graph;
    for (size_t i = 0; i < graph->output_count; i++) {
        td_tensor *tensor = NULL;
        td_status status =
            graph->outputs[i] ? td_execution_tensor(run, graph->outputs[i], &tensor) : TD_OK;
        if (status != TD_OK) {
            td_tensors_release(outputs, i);
            return status;
        }
        outputs[i] = td_tensor_retain(tensor);
    }
    return TD_OK;
}

td_status td_execution_claim(td_execution *run, const td_value *target,
                             const td_variable *variable) {
    td_tensor **bound = &run->tensors[target->id];
    if (*bound == variable->value && (*bound)->references == 2 &&
        (*bound)->storage->references == 1)
        return TD_OK;
    td_tensor *copy = NULL;
    TD_TRY(td_tensor_copy(run->job, *bound, &copy));
    td_tensor_release(*bound);
    *bound = copy;
    return TD_OK;
}

td_status td_execution_commit(td_execution *run) {
    td_job *job = run->job;
    const td_schedule *schedule = run->schedule;
    bool was_committing = job->committing;
    job->committing = true;
    td_status status = TD_OK;
    for (size_t i = schedule->first_commit; i < schedule->step_count && status == TD_OK; i++)
        status = td_execution_step(run, i);
    job->committing = was_committing;
    if (status == TD_OK)
        return TD_OK;
    assert(job->stream && "an in-place kernel cannot fail on the CPU");
    TD_TRY(job->stream->module->check_health(&job->error));
    td_error_prepend(&job->error, "the run's variables may be partly updated: ");
    return TD_DATA_LOSS;
}

void td_execution_end(td_execution *run) {
    if (run->tensors && run->job->stream)
        td_device_end(run);
    if (run->tensors)
        td_tensors_release(run->tensors, run->schedule->graph->value_count);
    td_tensors_release(&run->spare, 1);
    td_free(run->tensors);
    run->tensors = NULL;
}

td_status td_execute(td_job *job, const td_schedule *schedule, td_tensor *const *inputs,
                     td_tensor **outputs) {
    td_execution run;
    td_status status = td_execution_begin(job, schedule, inputs, NULL, &run);
    if (status == TD_OK)
        status = td_execution_compute(&run);
    if (status == TD_OK && job->stream)
        status = td_device_verdict(job);
    if (status == TD_OK)
        status = td_execution_outputs(&run, outputs);
    td_execution_end(&run);
    return status;
}
