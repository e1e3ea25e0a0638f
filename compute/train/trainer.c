#include "compute/train/trainer.h"

#include "compute/collective/group.h"
#include "compute/train/decoder_feeds.h"
#include "compute/train/loss_options.h"
#include "compute/train/parameters.h"
#include "compute/train/trainer_desc.h"
#include "compute/train/training_mode.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

#define LOSS_NAME "loss"
#define NORM_NAME "grad_norm"

struct td_trainer {
    td_arena arena;
    td_model *model;
    td_model *evaluator; /* made when it is first needed */
    td_strings parameters;
    td_port loss;

    bool is_decoder;    /* its runs are completed by td_complete_decoder_feeds */
    td_loss next_token; /* what that needs of the loss; no `target` if it is of another kind */

    /* What a replica's batch adds to a step. One with an empty batch takes these to be 0, and skips
     * the source graph. NULL if that has effects, and so must always run. */
    td_port *contributions;
    size_t contribution_count;

    /* Of the source graph. */
    td_port *outputs;
    size_t input_count, output_count, node_count, variable_count;
};

/* Updates are computed in float32, where anything larger is infinite. */
static td_status check_not_negative(const char *name, double value, td_error *error) {
    if (!(value >= 0 && value <= FLT_MAX))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "'%s' must be from 0 to %g, not %g", name,
                       FLT_MAX, value);
    return TD_OK;
}

static td_status check_options(const td_trainer_options *options, td_error *error) {
    const td_optimizer *optimizer = &options->optimizer;
    TD_TRY(check_not_negative("lr", optimizer->learning_rate, error));
    TD_TRY(check_not_negative("weight_decay", optimizer->weight_decay, error));
    TD_TRY(check_not_negative("momentum", optimizer->momentum, error));
    TD_TRY(check_not_negative("dampening", optimizer->dampening, error));
    TD_TRY(check_not_negative("eps", optimizer->epsilon, error));
    TD_TRY(check_not_negative("clip_norm", options->clip_norm, error));
    for (size_t i = 0; i < optimizer->group_count; i++) {
        const td_parameter_group *group = &optimizer->groups[i];
        if (group->rate_scale)
            TD_TRY(check_not_negative("lr_scale", *group->rate_scale, error));
        if (group->weight_decay)
            TD_TRY(check_not_negative("weight_decay", *group->weight_decay, error));
    }
    if (!(optimizer->beta1 >= 0 && optimizer->beta1 < 1 && optimizer->beta2 >= 0 &&
          optimizer->beta2 < 1))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "'betas' must be in [0, 1), not %g and %g",
                       optimizer->beta1, optimizer->beta2);
    if (optimizer->nesterov && (optimizer->momentum == 0 || optimizer->dampening != 0))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "'nesterov' needs a momentum, and no dampening");
    if (options->accumulate < 1)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "'accumulate' must be at least 1, not %" PRId64,
                       options->accumulate);
    if (optimizer->lazy && options->accumulate > 1)
        return TD_FAIL(error, TD_UNSUPPORTED,
                       "micro-batches are summed densely, so 'lazy' cannot go with 'accumulate'");
    return TD_OK;
}

static td_status keep_string(td_arena *arena, const char **text, td_error *error) {
    if (!*text)
        return TD_OK;
    *text = td_arena_string(arena, *text, strlen(*text), error);
    return *text ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

/* The trainer does not hold on to the source, whose packed weights would double its memory. */
static td_status remember_source(td_trainer *trainer, const td_model *source, td_error *error) {
    const td_loaded_graph *graph = td_model_graph(source);
    trainer->input_count = graph->ir.input_count;
    trainer->output_count = graph->ir.output_count;
    trainer->node_count = graph->desc->node_count;
    trainer->variable_count = graph->variable_count;
    trainer->outputs = td_arena_copy(&trainer->arena, td_model_outputs(source),
                                     graph->ir.output_count, sizeof(td_port), error);
    if (!trainer->outputs)
        return TD_RESOURCE_EXHAUSTED;
    for (td_port *port = trainer->outputs; port < trainer->outputs + graph->ir.output_count;
         port++) {
        TD_TRY(keep_string(&trainer->arena, &port->name, error));
        for (int axis = 0; axis < TD_MAX_RANK; axis++)
            TD_TRY(keep_string(&trainer->arena, &port->symbols[axis], error));
    }
    return TD_OK;
}

/* The loss's sum and count, and the new running statistics, which that count weighs. */
static td_status list_contributions(td_trainer *trainer, td_error *error) {
    const td_loaded_graph *graph = td_model_graph(trainer->model);
    td_port *ports =
        td_arena_alloc(&trainer->arena, 2 + graph->ir.update_count, sizeof *ports, error);
    if (!ports)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    ports[count++] =
        (td_port){TD_LOSS_SUM, trainer->loss.dtype == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32};
    ports[count++] = (td_port){TD_LOSS_COUNT, TD_FLOAT64};
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        for (size_t k = 0; td_node_is(node, "MeanStatistics") && k < node->output_count; k++)
            ports[count++] = (td_port){node->inputs[1 + node->output_count + k]->name, TD_FLOAT64};
    }
    trainer->contributions = ports;
    trainer->contribution_count = count;
    return TD_OK;
}

static td_status note_decoder(td_trainer *trainer, const td_model *source, const td_loss *loss,
                              td_error *error) {
    const td_graph_desc *desc = td_model_graph(source)->desc;
    if (td_loss_is(loss, "next_token"))
        trainer->next_token = (td_loss){.target = loss->target, .ignore_index = loss->ignore_index};
    trainer->is_decoder =
        td_decoder_tokens(desc) && (trainer->next_token.target || td_takes_cache(desc));
    return keep_string(&trainer->arena, &trainer->next_token.target, error);
}

static td_status build(td_job *job, td_trainer *trainer, const td_model *source,
                       td_trainer_options options) {
    TD_TRY(remember_source(trainer, source, &job->error));
    TD_TRY(td_complete_loss(source, &options.loss, &job->error));
    TD_TRY(note_decoder(trainer, source, &options.loss, &job->error));
    TD_TRY(td_choose_parameters(job, source, options.parameters, options.loss.output,
                                &trainer->arena, &trainer->parameters));
    options.parameters = trainer->parameters;
    td_trainer_desc described;
    td_status status = td_describe_trainer(job, source, &options, &described);
    if (status == TD_OK)
        status = td_model_create(job, &described.desc,
                                 &(td_model_options){.optimize = td_model_is_optimized(source),
                                                     .trusted = true,
                                                     .variables = described.variables,
                                                     .variable_count = described.variable_count},
                                 &trainer->model);
    td_trainer_desc_clear(&described);
    TD_TRY(status);
    trainer->loss = (td_port){
        .name = LOSS_NAME, .dtype = td_model_outputs(trainer->model)->dtype, .has_shape = true};
    return td_model_graph(source)->has_effects ? TD_OK : list_contributions(trainer, &job->error);
}

td_status td_trainer_create(td_job *job, const td_model *source, const td_trainer_options *options,
                            td_trainer **trainer) {
    TD_TRY(check_options(options, &job->error));
    if (options->bfloat16 && !td_model_is_optimized(source))
        return TD_FAIL(&job->error, TD_UNSUPPORTED,
                       "'compute_dtype' needs a graph that was loaded with optimize: true");
    td_trainer *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_trainer){.arena = {.account = job->account}};
    td_status status = build(job, made, source, *options);
    if (status == TD_OK)
        *trainer = made;
    else
        td_trainer_destroy(made);
    return status;
}

void td_trainer_destroy(td_trainer *trainer) {
    if (!trainer)
        return;
    td_model_release(trainer->evaluator);
    td_model_release(trainer->model);
    td_arena_clear(&trainer->arena);
    td_free(trainer);
}

td_model *td_trainer_model(const td_trainer *trainer) {
    return trainer->model;
}

td_strings td_trainer_parameters(const td_trainer *trainer) {
    return trainer->parameters;
}

const td_port *td_trainer_loss(const td_trainer *trainer) {
    return &trainer->loss;
}

const td_port *td_trainer_outputs(const td_trainer *trainer, size_t *count) {
    *count = trainer->output_count;
    return trainer->outputs;
}

static td_tensor *value_of(const td_trainer *trainer, const char *name) {
    return td_scope_find_local(td_model_variables(trainer->model), name)->value;
}

int64_t td_trainer_step(const td_trainer *trainer) {
    return td_tensor_int(value_of(trainer, TD_STEP_VARIABLE), 0);
}

/* The value that a fetch stands for. A graph's own "grad_norm" is not hidden, and neither is its
 * own "loss" in an evaluation. */
static const char *fetched_value(const td_trainer *trainer, const td_model *model,
                                 const char *fetch) {
    bool is_step = model == trainer->model;
    if (is_step && strcmp(fetch, LOSS_NAME) == 0)
        return TD_STEP_LOSS;
    if (td_map_get(&td_model_graph(model)->names, fetch))
        return fetch;
    if (is_step)
        return strcmp(fetch, NORM_NAME) == 0 ? TD_STEP_NORM : fetch;
    return strcmp(fetch, LOSS_NAME) == 0 ? TD_BATCH_LOSS : fetch;
}

/* Runs the trainer's model or its evaluator, with more feeds. */
static td_status run_with(td_job *job, const td_trainer *trainer, td_model *model,
                          const td_run *run, const td_feed *more, size_t more_count) {
    td_run extended = *run;
    extended.feed_count += more_count;
    td_feed *feeds =
        td_alloc(job->account,
                 (extended.feed_count * sizeof *feeds) + (run->fetch_count * sizeof(const char *)),
                 &job->error);
    if (!feeds)
        return TD_RESOURCE_EXHAUSTED;
    const char **fetches = (const char **)(feeds + extended.feed_count);
    for (size_t i = 0; i < extended.feed_count; i++)
        feeds[i] = i < run->feed_count ? run->feeds[i] : more[i - run->feed_count];
    for (size_t i = 0; i < run->fetch_count; i++)
        fetches[i] = fetched_value(trainer, model, run->fetches[i]);
    extended.feeds = feeds;
    extended.fetches = fetches;
    td_status status = td_model_run(job, model, &extended);
    td_free(feeds);
    return status;
}

/* Replicas hold the same random state, but must draw different numbers. So the rank changes the
 * seed. It changes the position in the stream too, since a node with a `seed` attribute uses only
 * that. */
static td_status own_random_state(td_job *job, const td_trainer *trainer, td_tensor **state) {
    td_tensor *shared = value_of(trainer, TD_RANDOM_VARIABLE);
    if (!job->group) {
        *state = td_tensor_retain(shared);
        return TD_OK;
    }
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t words[] = {(uint64_t)td_tensor_int(shared, 0) +
                            (golden_ratio * (uint64_t)job->group->rank),
                        (uint64_t)td_tensor_int(shared, 1) + ((uint64_t)job->group->rank << 48)};
    return td_tensor_from_data(job, TD_INT64, &TD_SHAPE(2), words, state);
}

static const td_tensor *fed_value(const td_run *run, const char *name) {
    for (const td_feed *feed = run->feeds; feed < run->feeds + run->feed_count; feed++)
        if (strcmp(feed->name, name) == 0)
            return feed->variable ? feed->variable->value : feed->value;
    return NULL;
}

/* Whether there are inputs whose first axis is free, and all of them are fed no rows. */
static bool has_empty_batch(const td_trainer *trainer, const td_run *run) {
    const td_graph_desc *desc = td_model_graph(trainer->model)->desc;
    bool is_empty = false;
    for (const td_port *port = desc->inputs; port < desc->inputs + desc->input_count; port++) {
        if (port->has_shape && (port->shape.rank == 0 || port->shape.sizes[0] != TD_FREE_SIZE))
            continue;
        const td_tensor *value = fed_value(run, port->name);
        if (!value || value->kind != TD_DENSE || (value->shape.rank && value->shape.sizes[0] > 0))
            return false;
        is_empty |= value->shape.rank > 0;
    }
    return is_empty;
}

/* Adds to a run the feeds that a decoder can do without. Clear `made` after the run. */
static td_status complete_feeds(td_job *job, const td_trainer *trainer, td_run *run,
                                td_decoder_feeds *made) {
    *made = (td_decoder_feeds){0};
    if (!trainer->is_decoder)
        return TD_OK;
    const td_loss *next_token = trainer->next_token.target ? &trainer->next_token : NULL;
    TD_TRY(td_complete_decoder_feeds(job, trainer->model, next_token, run, made));
    run->feeds = made->feeds;
    run->feed_count = made->count;
    return TD_OK;
}

td_status td_trainer_plan(td_job *job, const td_trainer *trainer, const td_run *run,
                          td_plan **plan) {
    td_run step = *run;
    td_decoder_feeds made;
    td_status status = complete_feeds(job, trainer, &step, &made);
    if (status == TD_OK)
        status = td_model_plan(job, trainer->model, &step, plan);
    td_decoder_feeds_clear(&made);
    return status;
}

bool td_trainer_is_decoder(const td_trainer *trainer) {
    return trainer->is_decoder;
}

bool td_trainer_makes_up(const td_trainer *trainer, const td_port *input) {
    const char *labels = trainer->next_token.target;
    return trainer->is_decoder &&
           ((labels && strcmp(input->name, labels) == 0) ||
            td_follows_from_tokens(td_model_graph(trainer->model)->desc, input));
}

td_status td_trainer_run(td_job *job, td_trainer *trainer, const td_run *run,
                         const double *learning_rate) {
    for (size_t i = 0; i < run->feed_count; i++)
        if (td_scope_find(td_model_variables(trainer->model), run->feeds[i].name))
            return TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                           "'%s' is a variable of the trainer, so a step cannot be fed it",
                           run->feeds[i].name);
    td_feed rate = {TD_RATE_VARIABLE};
    if (learning_rate) {
        TD_TRY(check_not_negative("lr", *learning_rate, &job->error));
        TD_TRY(td_tensor_from_data(job, TD_FLOAT64, &(td_shape){0}, learning_rate, &rate.value));
    }
    td_run step = *run;
    step.random = NULL;
    td_decoder_feeds made;
    td_status status = complete_feeds(job, trainer, &step, &made);
    /* Many models fail on no rows. */
    if (job->group && (made.is_empty || has_empty_batch(trainer, run))) {
        step.zeros = trainer->contributions;
        step.zero_count = trainer->contribution_count;
    }
    if (status == TD_OK)
        status = own_random_state(job, trainer, &step.random);
    if (status == TD_OK)
        status = run_with(job, trainer, trainer->model, &step, &rate, learning_rate != NULL);
    td_decoder_feeds_clear(&made);
    td_tensor_release(step.random);
    td_tensor_release(rate.value);
    return status;
}

td_status td_trainer_inference_form(const td_trainer *trainer, td_arena *arena, td_graph_desc *desc,
                                    td_model_options *options, td_error *error) {
    const td_loaded_graph *graph = td_model_graph(trainer->model);
    td_binding *weights = td_arena_alloc(arena, trainer->variable_count, sizeof *weights, error);
    if (!weights)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < trainer->variable_count; i++) {
        const char *name = graph->variables[i]->name;
        weights[i] = (td_binding){name, value_of(trainer, name)};
    }
    *options = (td_model_options){.optimize = td_model_is_optimized(trainer->model),
                                  .variables = weights,
                                  .variable_count = trainer->variable_count};
    *desc = *graph->desc;
    desc->input_count = trainer->input_count;
    desc->outputs = trainer->outputs;
    desc->output_count = trainer->output_count;
    desc->node_count = trainer->node_count;
    desc->update_count = 0;
    return td_desc_for_inference(desc, arena, error);
}

/* The evaluator is the inference form with the loss. Whatever a step writes is an input of it, so
 * it neither copies those weights nor makes the next step do so. */
static td_status make_evaluator(td_job *job, td_trainer *trainer, td_arena *arena) {
    const td_loaded_graph *graph = td_model_graph(trainer->model);
    td_error *error = &job->error;
    size_t count = trainer->variable_count;
    td_port *inputs = td_arena_alloc(arena, graph->ir.input_count + count, sizeof *inputs, error);
    td_binding *frozen = td_arena_alloc(arena, count, sizeof *frozen, error);
    bool *written = td_arena_alloc(arena, graph->ir.value_count, sizeof *written, error);
    if (!inputs || !frozen || !written)
        return TD_RESOURCE_EXHAUSTED;
    td_model_options options = {
        .optimize = td_model_is_optimized(trainer->model), .trusted = true, .variables = frozen};
    td_graph_desc desc = *graph->desc;
    for (size_t i = 0; i < graph->ir.input_count; i++)
        inputs[i] = desc.inputs[i];
    for (size_t i = 0; i < graph->ir.update_count; i++)
        written[graph->ir.updates[i].target->id] = true;
    for (size_t i = 0; i < count; i++) {
        const char *name = graph->variables[i]->name;
        td_tensor *value = value_of(trainer, name);
        if (written[graph->variables[i]->id])
            inputs[desc.input_count++] = (td_port){
                .name = name, .dtype = value->dtype, .has_shape = true, .shape = value->shape};
        else
            frozen[options.variable_count++] = (td_binding){name, value};
    }
    desc.inputs = inputs;
    desc.outputs = trainer->outputs;
    desc.output_count = trainer->output_count;
    desc.node_count = trainer->node_count + 1; /* with TrainingLoss */
    desc.update_count = 0;
    TD_TRY(td_desc_for_inference(&desc, arena, error));
    return td_model_create(job, &desc, &options, &trainer->evaluator);
}

/* A client may have written a frozen variable since, or loaded a checkpoint. */
static void share_frozen_variables(const td_trainer *trainer) {
    const td_loaded_graph *graph = td_model_graph(trainer->evaluator);
    bool changed = false;
    for (size_t i = 0; i < graph->variable_count; i++) {
        const char *name = graph->variables[i]->name;
        td_variable *own = td_scope_find_local(td_model_variables(trainer->evaluator), name);
        td_tensor *current = value_of(trainer, name);
        changed |= own->value != current;
        td_variable_set(own, current);
    }
    if (changed)
        td_model_forget_plans(trainer->evaluator);
}

static td_status evaluate(td_job *job, td_trainer *trainer, const td_run *run, td_arena *arena) {
    if (!trainer->evaluator)
        TD_TRY(make_evaluator(job, trainer, arena));
    share_frozen_variables(trainer);
    const td_loaded_graph *graph = td_model_graph(trainer->evaluator);
    size_t first = td_model_graph(trainer->model)->ir.input_count;
    size_t count = graph->ir.input_count - first;
    td_feed *weights = td_arena_alloc(arena, count, sizeof *weights, &job->error);
    if (!weights)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        const char *name = graph->ir.inputs[first + i]->name;
        weights[i] = (td_feed){name, value_of(trainer, name)};
    }
    return run_with(job, trainer, trainer->evaluator, run, weights, count);
}

td_status td_trainer_evaluate(td_job *job, td_trainer *trainer, const td_run *run) {
    td_arena arena = {.account = job->account};
    td_run completed = *run;
    td_decoder_feeds made;
    td_status status = complete_feeds(job, trainer, &completed, &made);
    if (status == TD_OK)
        status = evaluate(job, trainer, &completed, &arena);
    td_decoder_feeds_clear(&made);
    td_arena_clear(&arena);
    return status;
}
