/* A recording holds device addresses, so all that its kernels touch must stay where it is from run
 * to run. The recorder therefore owns an arena and the outputs, and watches the inputs:
 *
 *   - One that keeps its address, such as a trainer's weight, is read where it is.
 *   - One that comes from the host, or keeps moving, is staged: each run first copies it into a
 *     buffer of the recorder's.
 *   - When any other input moves, the recordings and the memory are dropped, and made again later.
 *
 * The first runs of a plan only watch. After that, each stretch of consecutive device kernels is
 * recorded when a run first reaches it, and replayed from then on. Fallbacks, effects and the
 * commit are still run one by one, between the stretches. */
#include "compute/exec/executor/recordings.h"

#include "compute/core/device_tensor.h"

/* Recording costs as much as several runs, and text comes at many lengths that never recur. */
#define RUNS_BEFORE_RECORDING 2
#define MOVES_BEFORE_STAGING 2
#define FEWEST_RECORDED_STEPS 3

typedef struct {
    const void *address; /* on the device, in the last run; NULL if it was on the host */
    int moves;
    bool is_staged;
    bool is_committed; /* it is written in place, so a staged copy would not do */
} watched_input;

typedef struct {
    td_recording *recording; /* or NULL */
    size_t step_count;       /* 0 without a recording */
    bool was_tried;
} stretch;

typedef struct td_recorder {
    td_stream_state state; /* first, so that `destroy` can find the rest */
    const td_schedule *schedule;
    const td_device_module *module;
    int runs;              /* counted up to RUNS_BEFORE_RECORDING */
    td_tensor *arena;      /* NULL while it has no memory */
    td_tensor **buffers;   /* by value id: of the staged inputs and the outputs */
    watched_input *inputs; /* by value id; the graph's inputs are numbered first */
    stretch *stretches;    /* by their first step */
} td_recorder;

static _Atomic uint64_t recording_count, failure_count, replay_count;

td_recording_statistics td_recording_totals(void) {
    return (td_recording_statistics){recording_count, failure_count, replay_count};
}

static void drop_recordings(td_recorder *recorder) {
    if (!recorder->arena)
        return;
    for (size_t i = 0; i < recorder->schedule->first_commit; i++) {
        if (recorder->stretches[i].recording)
            recorder->module->free_recording(recorder->stretches[i].recording);
        recorder->stretches[i] = (stretch){0};
    }
    td_tensors_release(recorder->buffers, recorder->schedule->graph->value_count);
    td_tensors_release(&recorder->arena, 1);
}

static void destroy(td_stream_state *state) {
    drop_recordings((td_recorder *)state);
    td_free(state);
}

static td_stream_state *create(td_job *job, const td_schedule *schedule) {
    const td_graph *graph = schedule->graph;
    size_t bytes = sizeof(td_recorder) + (graph->value_count * sizeof(td_tensor *)) +
                   (graph->input_count * sizeof(watched_input)) +
                   (schedule->first_commit * sizeof(stretch));
    td_recorder *made = td_alloc_zeroed(schedule->stream_slots->account, 1, bytes, &job->error);
    if (!made)
        return NULL;
    made->state.destroy = destroy;
    made->schedule = schedule;
    made->module = job->stream->module;
    made->buffers = (td_tensor **)(made + 1);
    made->inputs = (watched_input *)(made->buffers + graph->value_count);
    made->stretches = (stretch *)(made->inputs + graph->input_count);
    for (size_t i = 0; i < graph->update_count; i++) {
        const td_home *home = &schedule->homes[graph->updates[i].value->id];
        if (home->kind == TD_COMMITTED)
            made->inputs[home->base->id].is_committed = true;
    }
    return &made->state;
}

/* NULL if other streams have taken all the plan's slots, or there is no memory. */
static td_recorder *find_or_create(td_job *job, const td_schedule *schedule) {
    td_stream_slots *streams = schedule->stream_slots;
    for (size_t i = 0; i < TD_STREAMS_PER_PLAN; i++) {
        td_stream *owner = NULL;
        bool was_free =
            atomic_compare_exchange_strong(&streams->slots[i].stream, &owner, job->stream);
        if (!was_free && owner != job->stream)
            continue;
        if (!streams->slots[i].state)
            streams->slots[i].state = create(job, schedule);
        return (td_recorder *)streams->slots[i].state;
    }
    return NULL;
}

/* Whether each input is staged or where it was. Any change drops the recordings. */
static bool watch_inputs(td_recorder *recorder, td_tensor *const *tensors) {
    const td_graph *graph = recorder->schedule->graph;
    bool are_steady = true;
    for (size_t id = 0; id < graph->input_count; id++) {
        watched_input *input = &recorder->inputs[id];
        if (input->is_staged || graph->inputs[id]->use_count == 0)
            continue;
        bool is_on_host = tensors[id]->placement == TD_ON_HOST;
        const void *address = is_on_host ? NULL : tensors[id]->data;
        if (!is_on_host && address == input->address)
            continue;
        /* Arriving on the device, for the first time or from the host, is not a move. */
        if ((is_on_host || input->address) && input->moves < MOVES_BEFORE_STAGING)
            input->moves++;
        input->address = address;
        input->is_staged = input->moves == MOVES_BEFORE_STAGING && !input->is_committed;
        are_steady &= input->is_staged;
        drop_recordings(recorder);
    }
    return are_steady;
}

static td_status create_memory(td_job *job, td_recorder *recorder) {
    const td_graph *graph = recorder->schedule->graph;
    for (size_t id = 0; id < graph->input_count; id++) {
        const td_value *value = graph->inputs[id];
        td_tensor type = {.dtype = value->dtype, .placement = TD_ON_DEVICE, .shape = value->shape};
        if (recorder->inputs[id].is_staged)
            TD_TRY(td_tensor_create_like(job, &type, &recorder->buffers[id]));
    }
    TD_TRY(td_allocate_results(job, recorder->schedule, recorder->buffers));
    TD_TRY(td_device_create_bytes(job, recorder->schedule->arena_bytes, &recorder->arena));
    for (size_t id = 0; id < graph->value_count; id++)
        if (recorder->buffers[id] && recorder->buffers[id]->storage->on_device)
            recorder->buffers[id]->storage->on_device->reused = true;
    return TD_OK;
}

/* False if there is no room. The plan then runs step by step, on the job's own account. */
static bool ensure_memory(td_job *job, td_recorder *recorder) {
    if (recorder->arena)
        return true;
    td_account *own = job->account;
    job->account = recorder->schedule->stream_slots->account;
    td_status status = create_memory(job, recorder);
    job->account = own;
    if (status != TD_OK)
        td_tensors_release(recorder->buffers, recorder->schedule->graph->value_count);
    return status == TD_OK;
}

static td_status stage(td_job *job, const td_tensor *input, td_tensor *buffer) {
    const td_device_module *module = job->stream->module;
    if (input->placement == TD_ON_DEVICE)
        return module->copy(job, buffer->data, input->data, td_tensor_bytes(buffer));
    return module->upload(job, buffer->data, input->data, td_tensor_bytes(buffer));
}

static bool may_record(const td_execution *run) {
    const td_schedule *schedule = run->schedule;
    return !run->profile && schedule->stream_slots && !schedule->has_dynamic_steps &&
           schedule->first_commit >= FEWEST_RECORDED_STEPS;
}

td_status td_recorder_begin(td_execution *run) {
    td_job *job = run->job;
    td_recorder *recorder = may_record(run) ? find_or_create(job, run->schedule) : NULL;
    if (!recorder)
        return TD_OK;
    bool are_inputs_steady = watch_inputs(recorder, run->tensors);
    if (recorder->runs < RUNS_BEFORE_RECORDING) {
        recorder->runs++;
        return TD_OK;
    }
    if (!are_inputs_steady || !ensure_memory(job, recorder))
        return TD_OK;
    run->recorder = recorder;
    run->device_arena = td_tensor_retain(recorder->arena);
    for (size_t id = 0; id < run->schedule->graph->value_count; id++) {
        td_tensor *buffer = recorder->buffers[id], *input = run->tensors[id];
        if (!buffer)
            continue;
        if (input)
            TD_TRY(stage(job, input, buffer));
        td_tensor_release(input);
        run->tensors[id] = td_tensor_retain(buffer);
    }
    return TD_OK;
}

typedef struct {
    td_execution *run;
    size_t first, end;
} step_range;

static td_status queue_steps(void *context) {
    const step_range *steps = context;
    for (size_t i = steps->first; i < steps->end; i++)
        TD_TRY(td_step_run(steps->run, i));
    return TD_OK;
}

/* A collective is an effect, and all replicas would have to record it together. */
static bool can_record(const td_step *step) {
    return td_step_is_on_device(step) && !(step->node->op->flags & TD_OP_EFFECT);
}

/* If recording fails, the steps run one by one, and report any fault of their own. */
static void record_stretch(td_execution *run, size_t first) {
    td_recorder *recorder = run->recorder;
    const td_schedule *schedule = run->schedule;
    step_range steps = {.run = run, .first = first, .end = first};
    while (steps.end < schedule->first_commit && can_record(&schedule->steps[steps.end]))
        recorder->stretches[steps.end++].was_tried = true;
    if (steps.end - first < FEWEST_RECORDED_STEPS)
        return;
    stretch *made = &recorder->stretches[first];
    if (recorder->module->record(run->job, queue_steps, &steps, &made->recording) != TD_OK) {
        failure_count++;
        return;
    }
    recording_count++;
    made->step_count = steps.end - first;
}

td_status td_recorder_replay(td_execution *run, size_t first, size_t *count) {
    const stretch *steps = &run->recorder->stretches[first];
    if (!steps->was_tried)
        record_stretch(run, first);
    *count = steps->step_count;
    if (steps->step_count == 0)
        return TD_OK;
    replay_count++;
    return run->recorder->module->replay(run->job, steps->recording);
}
