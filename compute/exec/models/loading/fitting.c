/* A check of sizes gives the two that it compared, and one of them is often what the other should
 * have been. So each free size in turn is set to each of the two, and a change is kept if the probe
 * then gets further. Inputs are tried from the last axis, since the first is usually the batch. */
#include "compute/exec/models/loading/fitting.h"

/* Each trial emits the graph up to its fault. */
#define MOST_TRIALS 32

typedef struct {
    td_job *job;
    const td_probe *failed;
    int64_t *fitted;
    int trials;

    /* Of the trial that got furthest. */
    size_t progress;
    td_status status;
    td_fault_sizes fault;
} search;

/* A node may make several checks, so another fault there counts too, unless the size caused it. */
static bool is_advance(const search *s, const td_probe *trial, int64_t size) {
    if (td_probe_progress(trial) != s->progress)
        return td_probe_progress(trial) > s->progress;
    const td_fault_sizes fault = trial->error.sizes;
    return fault.first != size && fault.second != size &&
           (fault.first != s->fault.first || fault.second != s->fault.second);
}

static bool gets_further_with(search *s, size_t symbol, int64_t size) {
    if (size <= 0 || size == s->failed->sizes.first || s->trials == MOST_TRIALS)
        return false;
    s->trials++;
    s->fitted[symbol] = size;
    td_probe trial = td_probe_like(s->failed, s->failed->sizes);
    trial.fitted = s->fitted;
    td_probe_run(s->job, &trial);
    const bool is_further = is_advance(s, &trial, size);
    if (is_further) {
        s->progress = td_probe_progress(&trial);
        s->status = trial.status;
        s->fault = trial.error.sizes;
    } else {
        s->fitted[symbol] = 0;
    }
    td_probe_clear(&trial);
    return is_further;
}

static bool fit_one_size(search *s) {
    const td_model *model = s->failed->model;
    const td_graph_desc *desc = model->loaded.graph.desc;
    for (int axis = TD_MAX_RANK - 1; axis >= 0; axis--)
        for (size_t input = 0; input < desc->input_count; input++) {
            const td_shape *shape = &desc->inputs[input].shape;
            const size_t at = (input * TD_MAX_RANK) + (size_t)axis;
            if (axis >= shape->rank || shape->sizes[axis] != TD_FREE_SIZE ||
                model->first_of_symbol[at] != at || s->fitted[at])
                continue;
            if (gets_further_with(s, at, s->fault.second) ||
                gets_further_with(s, at, s->fault.first))
                return true;
        }
    return false;
}

td_status td_probe_refit(td_job *job, td_probe *probe, td_arena *arena) {
    const size_t count = probe->model->loaded.graph.desc->input_count * TD_MAX_RANK;
    search s = {.job = job,
                .failed = probe,
                .fitted = td_arena_alloc(arena, count, sizeof(int64_t), &job->error),
                .progress = td_probe_progress(probe),
                .status = probe->status,
                .fault = probe->error.sizes};
    if (!s.fitted)
        return TD_RESOURCE_EXHAUSTED;
    while (s.status == TD_INVALID_ARGUMENT && fit_one_size(&s))
        TD_TRY(td_job_poll(job));
    if (s.status != TD_OK)
        return TD_OK;
    td_probe again = td_probe_like(probe, probe->sizes);
    again.fitted = s.fitted;
    again.rewrites = probe->rewrites;
    td_probe_clear(probe);
    *probe = again;
    td_probe_run(job, probe);
    return td_job_poll(job);
}
