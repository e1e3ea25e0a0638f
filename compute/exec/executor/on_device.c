/* On a GPU the arena is on the device, and steps are queued on the stream, not awaited. The host
 * waits only when it must see something: before a step that it computes itself, and at the end.
 *
 * A queued kernel cannot return a fault such as an index out of range. It notes it on the stream,
 * and the executor asks for the verdict at those same points. A plan that keeps being run is
 * replayed from recordings (recordings.c). */
#include "compute/exec/executor/on_device.h"

#include "compute/core/device_tensor.h"
#include "compute/dispatch/device_kernel.h"
#include "compute/exec/executor/recordings.h"

/* A result this small is about to be sent, and a variable this small is a counter that the host
 * reads, such as a trainer's step. */
#define SMALL_RESULT ((size_t)64 << 10)
#define SMALL_VARIABLE 16

static td_status begin(td_execution *run, td_tensor *const *inputs) {
    const td_graph *graph = run->schedule->graph;
    for (size_t i = 0; i < graph->input_count; i++)
        TD_TRY(td_tensor_unpack(run->job, inputs[i], &run->tensors[graph->inputs[i]->id]));
    TD_TRY(td_recorder_begin(run));
    if (!run->recorder) {
        TD_TRY(td_allocate_results(run->job, run->schedule, run->tensors));
        TD_TRY(td_device_create_bytes(run->job, run->schedule->arena_bytes, &run->device_arena));
    }
    run->arena = run->device_arena->data;
    return TD_OK;
}

/* Fails, blaming its node, if a kernel has refused an operand. It waits only if one may have. */
static td_status check(td_job *job) {
    const td_node *culprit = NULL;
    td_status status = job->stream->module->take_operand_error(job, &job->error, &culprit);
    if (culprit)
        td_node_blame(culprit, &job->error);
    return status;
}

/* Inputs, and what dynamic steps produce, go to the device when a kernel needs them. */
static td_status bring_operands(td_execution *run, const td_node *node) {
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *value = node->inputs[i];
        if (!value || !td_device_reads(node, i))
            continue;
        if (!run->tensors[value->id])
            value = run->schedule->homes[value->id].base;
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
    /* A kernel that refused an operand has left garbage, on which the host must not compute. An
     * effect goes ahead all the same, since other replicas may be waiting for it. */
    if (td_step_is_on_device(step))
        TD_TRY(bring_operands(run, step->node));
    else if (!(step->node->op->flags & TD_OP_EFFECT))
        TD_TRY(check(run->job));
    TD_TRY(td_step_run(run, index));
    if (run->profile) {
        TD_TRY(run->job->stream->module->wait(run->job));
        run->profile->steps[run->profile->count - 1].end = td_now();
    }
    return TD_OK;
}

static td_status compute(td_execution *run) {
    const td_schedule *schedule = run->schedule;
    for (size_t next = 0; next < schedule->first_commit;) {
        size_t replayed = 0;
        TD_TRY(td_job_poll(run->job));
        if (run->recorder)
            TD_TRY(td_recorder_replay(run, next, &replayed));
        if (replayed == 0)
            TD_TRY(run_step(run, next));
        next += TD_MAX(replayed, 1);
    }
    for (size_t i = schedule->first_commit; i < schedule->step_count; i++)
        TD_TRY(bring_operands(run, schedule->steps[i].node));
    return TD_OK;
}

/* Exchanges a tensor that could not outlive the run as it is. A small one starts on its way to the
 * host. One that a recording will overwrite, or that another stream owns, is copied. */
static td_status deliver_one(td_job *job, td_tensor **tensor, size_t small, bool *downloading) {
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

/* All the downloads share one wait. */
static td_status deliver(td_execution *run, td_tensor **results, td_tensor **updated) {
    td_job *job = run->job;
    const td_graph *graph = run->schedule->graph;
    td_status status = TD_OK;
    bool downloading = false;
    for (size_t i = 0; i < graph->output_count && status == TD_OK; i++)
        status = deliver_one(job, &results[i], SMALL_RESULT, &downloading);
    for (size_t i = 0; i < graph->update_count && status == TD_OK; i++)
        if (run->schedule->homes[graph->updates[i].value->id].kind != TD_COMMITTED)
            status = deliver_one(job, &updated[i], SMALL_VARIABLE, &downloading);
    if (downloading)
        TD_TRY(job->stream->module->wait(job));
    return status == TD_OK ? check(job) : status;
}

static td_status explain_failed_commit(td_job *job) {
    TD_TRY(job->stream->module->check_health(&job->error));
    td_error_prepend(&job->error, "the run's variables may be partly updated: ");
    return TD_DATA_LOSS;
}

static void end(td_execution *run) {
    const td_schedule *schedule = run->schedule;
    td_stream *stream = run->job->stream;
    /* When the plan is freed, each constant goes after the work that is queued on its own stream.
     * If that is another stream, this one's kernels must be done with the constant by then. */
    if (schedule->has_constants_of_other_streams ||
        (schedule->constants_stream && schedule->constants_stream != stream))
        stream->module->wait(run->job);
    /* A run that failed for another reason must leave no refusal for the next. */
    const td_node *culprit = NULL;
    td_error ignored;
    stream->module->take_operand_error(run->job, &ignored, &culprit);
    td_tensors_release(&run->device_arena, 1);
}

const td_executor td_device_executor = {
    .placement = TD_ON_DEVICE,
    .begin = begin,
    .compute = compute,
    .run_kernel = td_device_run,
    .check = check,
    .deliver = deliver,
    .explain_failed_commit = explain_failed_commit,
    .end = end,
};
