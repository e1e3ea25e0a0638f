#include "compute/autograd/graph_hook.h"

#include <string.h>

typedef struct {
    td_model *model;
    int64_t random[2]; /* a seed, and how many times the hook has run */
} graph_hook;

td_status td_run_refresh(td_job *job, const td_model *model, const td_run *run) {
    for (size_t i = 0; i < run->feed_count; i++)
        TD_TRY(td_variable_refresh(job, run->feeds[i].variable));
    const td_loaded_graph *graph = td_model_graph(model);
    for (size_t i = 0; i < graph->ir.input_count; i++)
        TD_TRY(td_variable_refresh(job, td_model_look_up(model, run, graph->ir.inputs[i]->name)));
    return TD_OK;
}

typedef struct {
    td_map feeds;   /* by name */
    td_map written; /* from the name of a session's variable to the update that writes it */
} input_updates;

/* An update of an input writes the variable that the input is fed from, if there is one. */
static td_status note_input(td_journal *journal, const td_model *model, const td_run *run,
                            const td_update *update, input_updates *seen) {
    td_error *error = &journal->job->error;
    const td_feed *feed = td_map_get(&seen->feeds, update->variable);
    td_variable *target = feed ? feed->variable : td_model_look_up(model, run, update->variable);
    if (!target)
        return TD_OK;
    if (target == td_scope_find(run->session, target->name)) {
        const td_update *earlier = td_map_get(&seen->written, target->name);
        if (earlier)
            return TD_FAIL(
                error, TD_INVALID_ARGUMENT,
                "the graph updates inputs '%s' and '%s', so both cannot be fed from '%s'",
                earlier->variable, update->variable, target->name);
        TD_TRY(td_map_put(&seen->written, target->name, (void *)update, error));
    }
    return td_journal_note(journal, target);
}

td_status td_run_note_updates(td_journal *journal, td_model *model, const td_run *run) {
    const td_loaded_graph *graph = td_model_graph(model);
    td_job *job = journal->job;
    input_updates seen = {.feeds = {.account = job->account}, .written = {.account = job->account}};
    td_status status = TD_OK;
    for (size_t i = 0; graph->ir.update_count && i < run->feed_count && status == TD_OK; i++)
        status = td_map_put(&seen.feeds, run->feeds[i].name, (void *)&run->feeds[i], &job->error);
    for (size_t i = 0; i < graph->ir.update_count && status == TD_OK; i++) {
        const td_update *update = &graph->ir.updates[i];
        if (update->target->id < graph->ir.input_count)
            status = note_input(journal, model, run, update, &seen);
        else if (!journal->final)
            status = td_journal_note(journal,
                                     td_scope_find(td_model_variables(model), update->variable));
    }
    td_map_clear(&seen.feeds);
    td_map_clear(&seen.written);
    return status;
}

static td_status run_hook(td_journal *journal, graph_hook *hook, td_run *run) {
    td_job *job = journal->job;
    TD_TRY(td_run_refresh(job, hook->model, run));
    TD_TRY(td_run_note_updates(journal, hook->model, run));
    hook->random[1]++;
    TD_TRY(td_tensor_from_data(job, TD_INT64, &TD_SHAPE(2), hook->random, &run->random));
    td_status status = td_model_run(job, hook->model, run);
    td_tensor_release(run->random);
    return status;
}

static td_status call_incoming(td_journal *journal, td_scope *scope, void *context,
                               td_tensor **gradient) {
    (void)scope;
    graph_hook *hook = context;
    const td_graph_desc *desc = td_model_graph(hook->model)->desc;
    td_tensor *result = NULL;
    td_run run = {.feeds = &(td_feed){desc->inputs[0].name, *gradient},
                  .feed_count = 1,
                  .fetches = &desc->outputs[0].name,
                  .fetch_count = 1,
                  .results = &result};
    TD_TRY(run_hook(journal, hook, &run));
    td_tensor_release(*gradient);
    *gradient = result;
    return TD_OK;
}

static td_status call_reduced(td_journal *journal, td_scope *scope, void *context,
                              td_tensor **gradient) {
    (void)gradient;
    return run_hook(journal, context, &(td_run){.session = scope});
}

static void destroy_hook(void *context) {
    td_model_release(((graph_hook *)context)->model);
    td_free(context);
}

td_status td_leaf_add_graph_hook(td_job *job, td_leaf *leaf, td_hook hook, td_model *model,
                                 const td_tensor *random) {
    const td_loaded_graph *graph = td_model_graph(model);
    if (hook.when == TD_INCOMING && (graph->ir.input_count != 1 || graph->ir.output_count != 1))
        return TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                       "an incoming hook has one input and one output, not %zu and %zu",
                       graph->ir.input_count, graph->ir.output_count);
    graph_hook *context = td_alloc(job->account, sizeof *context, &job->error);
    if (!context)
        return TD_RESOURCE_EXHAUSTED;
    *context = (graph_hook){td_model_retain(model), {td_tensor_int(random, 0), 0}};
    hook.call = hook.when == TD_INCOMING ? call_incoming : call_reduced;
    hook.destroy = destroy_hook;
    hook.context = context;
    td_status status = td_leaf_add_hook(job, leaf, &hook);
    if (status != TD_OK)
        destroy_hook(context);
    return status;
}
