/* Whenever a run needs another plan than the last one did, the next run's input shapes are guessed
 * by continuing their growth. Once a guess has come true, the following one is trusted, and its
 * plan is compiled by a second job. A wrong guess costs only the time and memory of that plan. */
#include "compute/exec/models/forecast.h"

#include "protocol/base/account.h"

#include <string.h>

struct td_forecast {
    td_job planning; /* first, so that its callbacks can find the rest */
    td_job *waiting;
    atomic_bool done;
    td_plan_spec spec;
    uint64_t hash; /* of its plan's key */
    bool is_cached;
    td_tensor inputs[]; /* types alone; the spec's arguments follow them */
};

static bool can_grow(td_argument argument) {
    return argument.tensor && argument.tensor->kind == TD_DENSE && !argument.as_constant;
}

/* Continues a shape's growth. False if it shrank, or changed its rank. */
static bool extrapolate(const td_shape *before, td_shape *shape) {
    if (before->rank != shape->rank)
        return false;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t *size = &shape->sizes[axis], step = *size - before->sizes[axis];
        if (step < 0 || __builtin_add_overflow(*size, step, size))
            return false;
    }
    return true;
}

static td_forecast *guess_next(td_job *job, const td_plan_spec *spec, const td_shape *before) {
    const td_loaded_graph *graph = &spec->model->loaded.graph;
    size_t argument_bytes = td_argument_count(graph) * sizeof(td_argument);
    td_error ignored;
    td_forecast *next = td_alloc(
        job->account, sizeof *next + (graph->ir.input_count * sizeof(td_tensor)) + argument_bytes,
        &ignored);
    if (!next)
        return NULL;
    *next = (td_forecast){.waiting = job, .spec = *spec};
    next->spec.arguments = (td_argument *)(next->inputs + graph->ir.input_count);
    memcpy(next->spec.arguments, spec->arguments, argument_bytes);
    for (size_t i = 0; i < graph->ir.input_count; i++) {
        if (!can_grow(spec->arguments[i]))
            continue;
        const td_tensor *now = spec->arguments[i].tensor;
        td_tensor *type = &next->inputs[i];
        next->spec.arguments[i].tensor = type;
        *type = (td_tensor){.dtype = now->dtype, .shape = now->shape};
        if (!extrapolate(&before[i], &type->shape) ||
            td_shape_check(&type->shape, &ignored) != TD_OK) {
            td_free(next);
            return NULL;
        }
    }
    if (td_spec_peek(job, &next->spec, &next->hash, &next->is_cached) == TD_OK)
        return next;
    td_free(next);
    return NULL;
}

/* A guess is acted on only if the one before it came true, for the same tenant. */
static td_forecast *follow(td_trend *trend, td_job *job, const td_plan_spec *spec, uint64_t hash) {
    td_forecast *next = guess_next(job, spec, trend->shapes);
    uintptr_t tenant = (uintptr_t)td_account_tenant(job->account);
    bool is_trusted = (hash ^ tenant) == trend->guessed_hash;
    trend->guessed_hash = next ? next->hash ^ tenant : 0;
    for (size_t i = 0; i < spec->model->loaded.graph.ir.input_count; i++)
        if (spec->arguments[i].tensor)
            trend->shapes[i] = spec->arguments[i].tensor->shape;
    if (is_trusted)
        return next;
    td_free(next);
    return NULL;
}

static td_status plan(td_job *job) {
    td_forecast *forecast = (td_forecast *)job;
    td_plan *made = NULL;
    TD_TRY(td_spec_plan(job, &forecast->spec, &forecast->hash, &made));
    td_plan_release(made);
    return TD_OK;
}

static void planned(td_job *job, td_status status) {
    (void)status; /* The run that needs the plan will meet the same fault, and report it. */
    td_forecast *forecast = (td_forecast *)job;
    td_job_signal(forecast->waiting, &forecast->done);
}

/* Planning for a GPU or a group uses the session's stream or group, which serve one job at a time.
 * And it pays only if a worker is idle. */
static bool can_plan_aside(const td_job *job) {
    return job->fiber && td_job_target(job).backend == TD_CPU && !job->group &&
           td_pool_threads(job->pool) > 1 && td_pool_backlog(job->pool) == 0;
}

td_forecast *td_forecast_begin(td_job *job, const td_plan_spec *spec, uint64_t hash) {
    td_trend *trend = spec->model->trend;
    if (hash == trend->last_hash || !can_plan_aside(job) || atomic_exchange(&trend->in_use, true))
        return NULL;
    td_forecast *next = follow(trend, job, spec, hash);
    trend->last_hash = hash;
    trend->in_use = false;
    if (!next || next->is_cached) {
        td_free(next);
        return NULL;
    }
    td_job_init(&next->planning, job->pool, job->account);
    td_job_submit(&next->planning, plan, planned);
    return next;
}

void td_forecast_end(td_forecast *forecast) {
    if (!forecast)
        return;
    td_job *job = forecast->waiting;
    while (!forecast->done && job->stop == TD_OK)
        td_job_park(job);
    if (!forecast->done)
        td_job_stop(&forecast->planning, TD_CANCELLED);
    td_job_await(job, &forecast->done);
    td_free(forecast);
}
