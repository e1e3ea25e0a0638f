#include "compute/exec/executor/execute.h"

#include "compute/core/digest_memo.h"
#include "compute/exec/executor/on_device.h"
#include "protocol/base/account.h"

#include <assert.h>
#include <string.h>

static td_status begin_on_host(td_execution *run, td_tensor *const *inputs) {
    const td_schedule *schedule = run->schedule;
    const td_graph *graph = schedule->graph;
    for (size_t i = 0; i < graph->input_count; i++)
        TD_TRY(td_tensor_convert(run->job, inputs[i], graph->inputs[i]->format,
                                 graph->inputs[i]->placement, &run->tensors[graph->inputs[i]->id]));
    return td_allocate_results(run->job, schedule, run->tensors);
}

static td_status compute_on_host(td_execution *run) {
    for (size_t i = 0; i < run->schedule->first_commit; i++) {
        TD_TRY(td_job_poll(run->job));
        TD_TRY(td_step_run(run, i));
    }
    return TD_OK;
}

static const td_executor host_executor = {
    .placement = TD_ON_HOST,
    .begin = begin_on_host,
    .compute = compute_on_host,
    .run_kernel = td_kernel_run,
};

/* One block holds the run's lists and, on the host, its arena too. */
static td_status allocate_frame(td_execution *run) {
    const td_schedule *schedule = run->schedule;
    size_t pointers = schedule->graph->value_count + schedule->most_operands;
    size_t frame = (pointers * sizeof(td_tensor *)) + (schedule->most_operands * sizeof(td_tensor));
    frame = (frame + TD_ALIGNMENT - 1) / TD_ALIGNMENT * TD_ALIGNMENT;
    size_t arena_bytes = run->executor->placement == TD_ON_HOST ? schedule->arena_bytes : 0;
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

/* Makes room ahead, since the commit cannot allocate. */
static td_status reserve_steps(td_profile *profile, size_t count, td_error *error) {
    profile->reserved += count;
    if (profile->reserved <= profile->capacity)
        return TD_OK;
    size_t capacity = TD_MAX(profile->reserved, 2 * profile->capacity);
    td_step_time *steps = td_arena_alloc(profile->arena, capacity, sizeof *steps, error);
    if (!steps)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < profile->count; i++)
        steps[i] = profile->steps[i];
    profile->steps = steps;
    profile->capacity = capacity;
    return TD_OK;
}

td_status td_execution_begin(td_job *job, const td_schedule *schedule, td_node_runner *run_node,
                             td_tensor *const *inputs, td_profile *profile, td_execution *run) {
    bool is_on_host = td_target_placement(&schedule->target) == TD_ON_HOST;
    *run = (td_execution){.job = job,
                          .schedule = schedule,
                          .executor = is_on_host ? &host_executor : &td_device_executor,
                          .run_node = run_node,
                          .profile = profile};
    TD_TRY(allocate_frame(run));
    TD_TRY(run->executor->begin(run, inputs));
    return profile ? reserve_steps(profile, schedule->step_count, &job->error) : TD_OK;
}

td_status td_execution_compute(td_execution *run) {
    const td_schedule *schedule = run->schedule;
    TD_TRY(run->executor->compute(run));
    /* The commit cannot allocate. */
    for (size_t i = schedule->first_commit; i < schedule->step_count; i++)
        if (schedule->steps[i].sizes_workspace)
            TD_TRY(td_step_reserve(run, i));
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
        (*bound)->storage->references == 1) {
        td_digest_forget((*bound)->storage);
        return TD_OK;
    }
    td_tensor *copy = NULL;
    TD_TRY(td_tensor_copy(run->job, *bound, &copy));
    td_tensor_release(*bound);
    *bound = copy;
    return TD_OK;
}

td_status td_execution_deliver(td_execution *run, td_tensor **results, td_tensor **updated) {
    return run->executor->deliver ? run->executor->deliver(run, results, updated) : TD_OK;
}

td_status td_execution_commit(td_execution *run) {
    td_job *job = run->job;
    const td_schedule *schedule = run->schedule;
    bool was_committing = job->committing;
    job->committing = true;
    td_status status = TD_OK;
    for (size_t i = schedule->first_commit; i < schedule->step_count && status == TD_OK; i++)
        status = td_step_run(run, i);
    job->committing = was_committing;
    if (status == TD_OK)
        return TD_OK;
    assert(run->executor->explain_failed_commit && "an in-place kernel cannot fail on the CPU");
    return run->executor->explain_failed_commit(job);
}

void td_execution_end(td_execution *run) {
    if (!run->tensors)
        return;
    if (run->executor->end)
        run->executor->end(run);
    td_tensors_release(run->tensors, run->schedule->graph->value_count);
    td_tensors_release(&run->workspace, 1);
    td_free(run->tensors);
    run->tensors = NULL;
}

td_status td_execute(td_job *job, const td_schedule *schedule, td_node_runner *run_node,
                     td_tensor *const *inputs, td_profile *profile, td_tensor **outputs) {
    td_execution run;
    td_status status = td_execution_begin(job, schedule, run_node, inputs, profile, &run);
    if (status == TD_OK)
        status = td_execution_compute(&run);
    if (status == TD_OK && run.executor->check)
        status = run.executor->check(job);
    if (status == TD_OK)
        status = td_execution_outputs(&run, outputs);
    td_execution_end(&run);
    return status;
}
