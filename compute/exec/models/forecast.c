#include "compute/exec/models/forecast.h"

#include "protocol/base/account.h"

#include <string.h>

struct td_forecast {
    td_job planning; /* first, so that its callbacks can find the rest */
    td_job *waiting;
    atomic_bool done;
    td_plan_order order;
    uint64_t key;
    td_tensor inputs[]; /* types alone; the order's arguments follow them */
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

static td_forecast *guess_next(td_job *job, const td_plan_order *order, const td_shape *before) {
    const td_loaded_graph *graph = &order->model->loaded.graph;
    size_t argument_bytes = td_argument_count(graph) * sizeof(td_argument);
    td_error ignored;
    td_forecast *next = td_alloc(
        job->account, sizeof *next + (graph->ir.input_count * sizeof(td_tensor)) + argument_bytes,
        &ignored);
    if (!next)
        return NULL;
    *next = (td_forecast){.waiting = job, .order = *order};
    next->order.arguments =
        memcpy(next->inputs + graph->ir.input_count, order->arguments, argument_bytes);
    for (size_t i = 0; i < graph->ir.input_count; i++) {
        if (!can_grow(order->arguments[i]))
            continue;
        const td_tensor *now = order->arguments[i].tensor;
        td_tensor *type = next->order.arguments[i].tensor = &next->inputs[i];
        *type = (td_tensor){.dtype = now->dtype, .shape = now->shape};
        if (!extrapolate(&before[i], &type->shape) ||
            td_shape_check(&type->shape, &ignored) != TD_OK) {
            td_free(next);
            return NULL;
        }
    }
    next->key = td_plan_key(&next->order);
    return next;
}

/* A guess is acted on only if the one before it came true, for the same tenant. */
static td_forecast *follow(td_trend *trend, td_job *job, const td_plan_order *order, uint64_t key) {
    td_forecast *next = guess_next(job, order, trend->shapes);
    uintptr_t tenant = (uintptr_t)td_account_tenant(job->account);
    bool is_trusted = (key ^ tenant) == trend->guessed_key;
    trend->guessed_key = next ? next->key ^ tenant : 0;
    for (size_t i = 0; i < order->model->loaded.graph.ir.input_count; i++)
        if (order->arguments[i].tensor)
            trend->shapes[i] = order->arguments[i].tensor->shape;
    if (is_trusted)
        return next;
    td_free(next);
    return NULL;
}

static td_status plan(td_job *job) {
    td_forecast *forecast = (td_forecast *)job;
    td_plan *made = NULL;
    TD_TRY(td_plan_cache_get(job, forecast->order.model->loaded.plans, forecast->key, td_model_emit,
                             &forecast->order, &made));
    td_plan_release(made);
    return TD_OK;
}

static void planned(td_job *job, td_status status) {
    (void)status; /* The run that needs the plan will meet the same fault, and report it. */
    td_forecast *forecast = (td_forecast *)job;
    td_job_signal(forecast->waiting, &forecast->done);
}

/* Planning may use a session's stream and group, which serve one job at a time. */
static bool can_plan_aside(const td_job *job) {
    return job->fiber && !job->stream && !job->group && td_pool_threads(job->pool) > 1 &&
           td_pool_backlog(job->pool) == 0;
}

td_forecast *td_forecast_begin(td_job *job, const td_plan_order *order, uint64_t key) {
    td_trend *trend = order->model->trend;
    if (key == trend->last_key || !can_plan_aside(job) || job->group ||
        atomic_exchange(&trend->in_use, true))
        return NULL;
    td_forecast *next = follow(trend, job, order, key);
    trend->last_key = key;
    trend->in_use = false;
    if (!next || td_plan_cache_holds(job, order->model->loaded.plans, next->key)) {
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
