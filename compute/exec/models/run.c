/* One run of a model: plan, compute, gate, commit. */
#include "compute/exec/executor/execute.h"
#include "compute/exec/executor/on_device.h"
#include "compute/exec/models/forecast.h"
#include "compute/exec/models/model_state.h"

typedef struct {
    td_job *job;
    const td_loaded_graph *graph;
    td_plan_order order;
    uint64_t key;
    td_variable **targets; /* by argument */
    td_tensor **inputs;    /* of the plan */
    td_tensor **updated;   /* a reference to the new value for each update */
    td_plan *plan;
    td_execution execution;
} running;

static td_status allocate_lists(running *r, const td_run *run) {
    size_t count = td_argument_count(r->graph);
    size_t pointers = (3 * count) + r->graph->ir.update_count + run->fetch_count;
    td_argument *block = td_alloc_zeroed(
        r->job->account, 1, (count * sizeof *block) + (pointers * sizeof(void *)), &r->job->error);
    if (!(r->order.arguments = block))
        return TD_RESOURCE_EXHAUSTED;
    r->targets = (td_variable **)(block + count);
    r->inputs = (td_tensor **)(r->targets + count);
    r->updated = r->inputs + (2 * count);
    r->order.fetches = (const td_value **)(r->updated + r->graph->ir.update_count);
    return TD_OK;
}

static td_status find_plan(td_job *job, const td_model *model, const td_run *run, running *r) {
    const td_loaded_graph *graph = &model->loaded.graph;
    *r = (running){.job = job,
                   .graph = graph,
                   .order = {.model = model,
                             .fetch_count = run->fetch_count,
                             .skip_updates = run->skip_updates,
                             .zeros = run->zeros,
                             .zero_count = run->zero_count}};
    TD_TRY(allocate_lists(r, run));
    TD_TRY(td_model_bind(model, run, r->order.arguments, r->targets, &job->error));
    for (size_t i = 0; i < run->fetch_count; i++)
        if (!(r->order.fetches[i] = td_map_get(&graph->names, run->fetches[i])))
            return TD_FAIL(&job->error, TD_NOT_FOUND, "the graph has no value '%s'",
                           run->fetches[i]);
    r->key = td_plan_key(&r->order);
    return td_plan_cache_get(job, graph->root->plans, r->key, td_model_emit, &r->order, &r->plan);
}

td_status td_model_plan(td_job *job, td_model *model, const td_run *run, td_plan **plan) {
    running r;
    td_status status = find_plan(job, model, run, &r);
    *plan = r.plan;
    td_free(r.order.arguments);
    return status;
}

static td_status begin(running *r, td_profile *profile) {
    size_t count = 0;
    td_status status = TD_OK;
    for (size_t i = 0; i < td_argument_count(r->graph) && status == TD_OK; i++)
        status = td_argument_bind(r->job, r->order.arguments[i], r->inputs, &count);
    if (status == TD_OK)
        status = td_execution_begin(r->job, &r->plan->schedule, r->inputs, profile, &r->execution);
    td_tensors_release(r->inputs, count);
    return status;
}

static td_variable *target_of(const running *r, size_t update) {
    return r->targets[r->graph->ir.updates[update].target->id];
}

/* Gets in hand all the memory that the commit needs. Claims come last, when every other reference
 * that this run takes to a variable's old value has been taken. */
static td_status prepare_updates(running *r) {
    const td_schedule *schedule = &r->plan->schedule;
    for (int claiming = 0; claiming <= 1; claiming++)
        for (size_t i = 0; i < schedule->graph->update_count; i++) {
            const td_update *update = &schedule->graph->updates[i];
            if ((schedule->places[update->value->id].home == TD_COMMITTED) != claiming)
                continue;
            if (claiming)
                TD_TRY(td_execution_claim(&r->execution, update->target, target_of(r, i)));
            td_tensor *value = NULL;
            TD_TRY(td_execution_tensor(&r->execution, update->value, &value));
            r->updated[i] = td_tensor_retain(value);
            TD_TRY(
                td_check_update(update->variable, target_of(r, i)->value, value, &r->job->error));
        }
    return TD_OK;
}

static td_status compute(td_job *job, const td_model *model, td_run *run, running *r) {
    TD_TRY(find_plan(job, model, run, r));
    TD_TRY(begin(r, run->profile));
    td_forecast *forecast = td_forecast_begin(job, &r->order, r->key);
    td_status status = td_execution_compute(&r->execution);
    td_forecast_end(forecast);
    TD_TRY(status);
    TD_TRY(td_execution_outputs(&r->execution, run->results));
    TD_TRY(prepare_updates(r));
    if (job->stream)
        TD_TRY(td_device_deliver(&r->execution, run->results, r->updated));
    return td_job_poll(job);
}

td_status td_model_run(td_job *job, td_model *model, td_run *run) {
    for (size_t i = 0; i < run->fetch_count; i++)
        run->results[i] = NULL;
    running r;
    td_status status = compute(job, model, run, &r);
    if (run->gate) {
        td_status verdict = run->gate(job, run, status);
        status = status == TD_OK ? verdict : status;
    }
    if (status == TD_OK)
        status = td_execution_commit(&r.execution);
    if (status == TD_OK) {
        for (size_t i = 0; i < r.plan->schedule.graph->update_count; i++)
            td_variable_set(target_of(&r, i), r.updated[i]);
    } else {
        td_tensors_release(run->results, run->fetch_count);
    }
    td_tensors_release(r.updated, r.updated ? r.graph->ir.update_count : 0);
    td_execution_end(&r.execution);
    td_plan_release(r.plan);
    td_free(r.order.arguments);
    return status;
}
