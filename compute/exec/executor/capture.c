#include "compute/exec/executor/capture.h"

#include "compute/core/device.h"

/* Capturing costs as much as several runs, and text comes at many lengths that never recur. */
#define RUNS_BEFORE_CAPTURE 2
#define MOVES_BEFORE_STAGING 2
#define FEWEST_RECORDED_STEPS 3

typedef struct {
    const void *address; /* on the device, in the last run; NULL if it was on the host */
    int moves;
    bool staged;
    bool committed; /* it is written in place, so a staged copy would not do */
} input;

typedef struct {
    td_recording *recording;
    size_t count;
    bool tried;
} segment;

struct td_capture {
    const td_schedule *schedule;
    const td_device_module *module;
    int runs;
    td_tensor *arena;  /* NULL while it has no memory */
    td_tensor **fixed; /* by value id */
    input *inputs;     /* by value id; the graph's inputs are numbered first */
    segment *segments; /* by their first step */
};

static _Atomic uint64_t capture_count, failed_capture_count, replay_count;

td_capture_statistics td_capture_totals(void) {
    return (td_capture_statistics){capture_count, failed_capture_count, replay_count};
}

void td_captures_allow(td_builder *builder, td_schedule *schedule, td_account *account) {
    for (size_t i = 0; i < schedule->step_count; i++)
        if (!schedule->steps[i].kernel)
            return;
    if (schedule->first_commit < FEWEST_RECORDED_STEPS)
        return;
    schedule->captures = td_build_alloc(builder, 1, sizeof(td_captures));
    schedule->captures->account = account;
}

static void let_go(td_capture *capture) {
    if (!capture->arena)
        return;
    for (size_t i = 0; i < capture->schedule->first_commit; i++) {
        if (capture->segments[i].recording)
            capture->module->free_recording(capture->segments[i].recording);
        capture->segments[i] = (segment){0};
    }
    td_tensors_release(capture->fixed, capture->schedule->graph->value_count);
    td_tensors_release(&capture->arena, 1);
}

void td_captures_clear(td_captures *captures) {
    for (size_t i = 0; captures && i < TD_CAPTURES_PER_PLAN; i++)
        if (captures->slots[i].capture) {
            let_go(captures->slots[i].capture);
            td_free(captures->slots[i].capture);
        }
}

static td_capture *create(td_job *job, const td_schedule *schedule) {
    const td_graph *graph = schedule->graph;
    size_t bytes = sizeof(td_capture) + (graph->value_count * sizeof(td_tensor *)) +
                   (graph->input_count * sizeof(input)) +
                   (schedule->first_commit * sizeof(segment));
    td_capture *made = td_alloc_zeroed(schedule->captures->account, 1, bytes, &job->error);
    if (!made)
        return NULL;
    *made = (td_capture){schedule, job->stream->module, .fixed = (td_tensor **)(made + 1)};
    made->inputs = (input *)(made->fixed + graph->value_count);
    made->segments = (segment *)(made->inputs + graph->input_count);
    for (size_t i = 0; i < graph->update_count; i++) {
        const td_place *place = &schedule->places[graph->updates[i].value->id];
        if (place->home == TD_COMMITTED)
            made->inputs[place->base->id].committed = true;
    }
    return made;
}

static td_capture *find(td_job *job, const td_schedule *schedule) {
    td_captures *captures = schedule->captures;
    for (size_t i = 0; captures && i < TD_CAPTURES_PER_PLAN; i++) {
        td_stream *owner = NULL;
        if (!atomic_compare_exchange_strong(&captures->slots[i].stream, &owner, job->stream) &&
            owner != job->stream)
            continue;
        if (!captures->slots[i].capture)
            captures->slots[i].capture = create(job, schedule);
        return captures->slots[i].capture;
    }
    return NULL;
}

/* Whether each input is staged or where it was. Any change ends the recordings. */
static bool note_inputs(td_capture *capture, td_tensor *const *tensors) {
    const td_graph *graph = capture->schedule->graph;
    bool steady = true;
    for (size_t id = 0; id < graph->input_count; id++) {
        input *seen = &capture->inputs[id];
        if (seen->staged || graph->inputs[id]->use_count == 0)
            continue;
        bool on_host = tensors[id]->placement != TD_ON_DEVICE;
        const void *address = on_host ? NULL : tensors[id]->data;
        if (!on_host && address == seen->address)
            continue;
        seen->moves += seen->moves < MOVES_BEFORE_STAGING && (on_host || seen->address);
        seen->address = address;
        seen->staged = seen->moves == MOVES_BEFORE_STAGING && !seen->committed;
        steady &= seen->staged;
        let_go(capture);
    }
    return steady;
}

static td_status create_memory(td_job *job, td_capture *capture) {
    const td_graph *graph = capture->schedule->graph;
    for (size_t id = 0; id < graph->input_count; id++) {
        const td_value *value = graph->inputs[id];
        td_tensor type = {.dtype = value->dtype, .placement = TD_ON_DEVICE, .shape = value->shape};
        if (capture->inputs[id].staged)
            TD_TRY(td_tensor_create_like(job, &type, &capture->fixed[id]));
    }
    TD_TRY(td_device_create_memory(job, capture->schedule, capture->fixed, &capture->arena));
    for (size_t id = 0; id < graph->value_count; id++)
        if (capture->fixed[id] && capture->fixed[id]->storage->on_device)
            capture->fixed[id]->storage->on_device->reused = true;
    return TD_OK;
}

/* Without room for it, the plan still runs step by step, on the job's own account. */
static bool has_memory(td_job *job, td_capture *capture) {
    if (capture->arena)
        return true;
    td_account *own = job->account;
    job->account = capture->schedule->captures->account;
    td_status status = create_memory(job, capture);
    job->account = own;
    if (status != TD_OK)
        td_tensors_release(capture->fixed, capture->schedule->graph->value_count);
    return status == TD_OK;
}

td_status td_capture_begin(td_execution *run) {
    td_job *job = run->job;
    td_capture *capture = run->profile ? NULL : find(job, run->schedule);
    if (!capture)
        return TD_OK;
    bool steady = note_inputs(capture, run->tensors),
         familiar = capture->runs == RUNS_BEFORE_CAPTURE;
    capture->runs += !familiar;
    if (!steady || !familiar || !has_memory(job, capture))
        return TD_OK;
    run->capture = capture;
    run->device_arena = td_tensor_retain(capture->arena);
    for (size_t id = 0; id < run->schedule->graph->value_count; id++) {
        td_tensor *fixed = capture->fixed[id], *given = run->tensors[id];
        if (!fixed)
            continue;
        if (given)
            TD_TRY((given->placement == TD_ON_DEVICE ? capture->module->copy
                                                     : capture->module->upload)(
                job, fixed->data, given->data, td_tensor_bytes(fixed)));
        td_tensor_release(given);
        run->tensors[id] = td_tensor_retain(fixed);
    }
    return TD_OK;
}

typedef struct {
    td_execution *run;
    size_t first, count;
} stretch;

static td_status queue_steps(void *context) {
    const stretch *steps = context;
    for (size_t i = 0; i < steps->count; i++)
        TD_TRY(td_execution_step(steps->run, steps->first + i));
    return TD_OK;
}

/* A collective is an effect, and all replicas would have to capture it together. */
static bool can_record(const td_step *step) {
    return td_step_is_on_device(step) && !(step->node->op->flags & TD_OP_EFFECT);
}

/* If recording fails, its steps run one by one, and tell any fault of their own. */
static void record(td_execution *run, size_t first) {
    td_capture *capture = run->capture;
    stretch steps = {run, first};
    for (size_t i = first; i < run->schedule->first_commit && can_record(&run->schedule->steps[i]);
         i++, steps.count++)
        capture->segments[i].tried = true;
    segment *part = &capture->segments[first];
    if (steps.count < FEWEST_RECORDED_STEPS)
        return;
    if (capture->module->record(run->job, queue_steps, &steps, &part->recording) != TD_OK) {
        failed_capture_count++;
        return;
    }
    capture_count++;
    part->count = steps.count;
}

td_status td_capture_replay(td_execution *run, size_t first, size_t *count) {
    const segment *part = &run->capture->segments[first];
    if (!part->tried)
        record(run, first);
    *count = part->count;
    if (part->count == 0)
        return TD_OK;
    replay_count++;
    return run->capture->module->replay(run->job, part->recording);
}
