#include "compute/train/trainer_desc.h"

#include "compute/autograd/running_sum.h"
#include "compute/core/schema.h"
#include "compute/ops/optimizers/optimizer.h"
#include "compute/train/optimizer_state.h"
#include "compute/train/training_mode.h"

#include <string.h>

enum {
    ADDED_NODES = 5,                  /* loss, statistics, step, and two for the random state */
    ADDED_SCALARS = 6,                /* the variables that are no parameter's */
    MOST_SLOTS = TD_MAX_OPERANDS + 1, /* of a parameter, with its pending gradient */
    STEP_INPUTS = 3,
    STEP_OUTPUTS = 1, /* before the state */
};

/* The lists of the description, while they grow. */
typedef struct {
    td_job *job;
    td_error *error;
    const td_model *source;
    const td_trainer_options *options;
    td_draft *draft;
    td_port *inputs;
    td_node_desc *nodes;
    td_update_desc *updates;
    td_map updated; /* the names in `updates` */
    const char **step_inputs, **step_outputs;
    size_t state_count;
    td_update_desc **statistics; /* the updates that keep running statistics */
    size_t statistic_count;
} drafting;

static td_status make_lists(drafting *d) {
    td_arena *arena = &d->draft->arena;
    const td_loaded_graph *graph = td_model_graph(d->source);
    const td_graph_desc *source = graph->desc;
    size_t state = ADDED_SCALARS + (d->options->parameters.count * MOST_SLOTS);
    d->inputs = td_arena_alloc(arena, source->input_count + 1, sizeof *d->inputs, d->error);
    d->nodes = td_arena_alloc(arena, source->node_count + ADDED_NODES, sizeof *d->nodes, d->error);
    d->updates = td_arena_alloc(arena, source->update_count + graph->variable_count + state,
                                sizeof *d->updates, d->error);
    d->step_inputs = td_arena_alloc(arena, STEP_INPUTS + state, sizeof(char *), d->error);
    d->step_outputs = td_arena_alloc(arena, STEP_OUTPUTS + state, sizeof(char *), d->error);
    d->draft->variables =
        td_arena_alloc(arena, graph->variable_count + state, sizeof(td_binding), d->error);
    d->statistics = td_arena_alloc(arena, graph->variable_count, sizeof(void *), d->error);
    if (!d->statistics || !d->inputs || !d->nodes || !d->updates || !d->step_inputs ||
        !d->step_outputs || !d->draft->variables)
        return TD_RESOURCE_EXHAUSTED;
    td_graph_desc *desc = &d->draft->desc;
    *desc = *source;
    TD_TRY(td_desc_for_training(desc, arena, d->error));
    for (size_t i = 0; i < source->node_count; i++)
        d->nodes[i] = desc->nodes[i];
    desc->inputs = d->inputs;
    desc->nodes = d->nodes;
    desc->updates = d->updates;
    desc->update_count = 0;
    for (size_t i = 0; i < source->input_count; i++)
        d->inputs[i] = source->inputs[i];
    return TD_OK;
}

static td_status add_update(drafting *d, td_update_desc update) {
    td_update_desc *added = &d->updates[d->draft->desc.update_count++];
    *added = update;
    return td_map_put(&d->updated, update.variable, added, d->error);
}

static const td_variable *source_variable(const drafting *d, const char *name) {
    return td_scope_find_local(td_model_variables(d->source), name);
}

static td_status keep_statistic(drafting *d, td_update_desc found) {
    if (!td_map_get(&d->updated, found.variable))
        TD_TRY(add_update(d, found));
    td_update_desc *update = td_map_get(&d->updated, found.variable);
    if (strcmp(update->value, found.value) == 0)
        d->statistics[d->statistic_count++] = update;
    return TD_OK;
}

/* `newest` gets the name of each running statistic's new value. A buffer that is marked with one
 * counts as such a statistic. */
static td_status find_statistics(drafting *d, td_map *newest) {
    const td_graph_desc *source = td_model_graph(d->source)->desc;
    for (size_t i = 0; i < source->node_count; i++)
        TD_TRY(td_node_keep_statistics(&d->nodes[i], i, &d->draft->arena, newest, d->error));
    for (const td_mark *mark = source->marks; mark < source->marks + source->mark_count; mark++)
        if (mark->kind == TD_MARK_BUFFER && mark->value)
            TD_TRY(td_map_put(newest, mark->name, (void *)mark->value, d->error));
    return TD_OK;
}

/* The source's own updates, and the running statistics that it leaves to a trainer to keep. */
static td_status add_source_updates(drafting *d) {
    const td_loaded_graph *graph = td_model_graph(d->source);
    for (size_t i = 0; i < graph->desc->update_count; i++)
        TD_TRY(add_update(d, graph->desc->updates[i]));
    td_map newest = {.account = d->job->account};
    td_status status = find_statistics(d, &newest);
    for (size_t i = 0; status == TD_OK && i < graph->variable_count; i++) {
        const char *name = graph->variables[i]->name, *value = td_map_get(&newest, name);
        if (value)
            status = keep_statistic(d, (td_update_desc){name, value});
    }
    td_map_clear(&newest);
    return status;
}

/* Frozen variables stay as the source has them, packed or not. */
static td_status share_variables(drafting *d) {
    const td_loaded_graph *graph = td_model_graph(d->source);
    for (size_t i = 0; i < graph->variable_count; i++) {
        const char *name = graph->variables[i]->name;
        td_tensor *value = source_variable(d, name)->value;
        td_format format = td_map_get(&d->updated, name) ? TD_PLAIN : value->format;
        d->draft->variables[i].name = name;
        TD_TRY(td_tensor_convert(d->job, value, format, value->placement,
                                 &d->draft->variables[i].value));
    }
    return TD_OK;
}

/* Without `data`, the elements are zero. */
static td_status add_variable(drafting *d, const char *name, td_dtype dtype, td_shape shape,
                              const void *data) {
    td_binding *added = &d->draft->variables[d->draft->variable_count++];
    added->name = name;
    if (data)
        return td_tensor_from_data(d->job, dtype, &shape, data, &added->value);
    TD_TRY(td_tensor_create(d->job, dtype, &shape, &added->value));
    memset(added->value->data, 0, td_tensor_bytes(added->value));
    return td_job_poll(d->job);
}

/* Passes a variable through the step. */
static td_status add_state(drafting *d, const char *name) {
    const char *next = td_arena_printf(&d->draft->arena, d->error, "%s@next", name);
    if (!next)
        return TD_RESOURCE_EXHAUSTED;
    d->step_inputs[STEP_INPUTS + d->state_count] = name;
    d->step_outputs[STEP_OUTPUTS + d->state_count++] = next;
    return add_update(d, (td_update_desc){name, next});
}

static td_status add_zero_state(drafting *d, const char *owner, const char *slot, td_dtype dtype,
                                td_shape shape) {
    const char *name = td_arena_printf(&d->draft->arena, d->error, "%s@%s", owner, slot);
    if (!name)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(add_variable(d, name, dtype, shape, NULL));
    return add_state(d, name);
}

static td_status add_master(drafting *d, const char *parameter) {
    td_tensor *weights = source_variable(d, parameter)->value;
    if (!td_dtype_in(weights->dtype, TD_HALVES))
        return TD_OK;
    td_binding *added = &d->draft->variables[d->draft->variable_count++];
    added->name = td_arena_printf(&d->draft->arena, d->error, "%s@" TD_MASTER_SLOT, parameter);
    if (!added->name)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(td_master_copy(d->job, weights, NULL, &added->value));
    return add_state(d, added->name);
}

/* In the order that step.h gives. The optimizer's slots have PyTorch's names. */
static td_status add_all_state(drafting *d, const td_attr *step_attrs) {
    bool accumulates = d->options->accumulate > 1, sgd = td_attr_is(step_attrs, "kind", "sgd");
    TD_TRY(add_variable(d, TD_STEP_VARIABLE, TD_INT64, (td_shape){0}, NULL));
    TD_TRY(add_state(d, TD_STEP_VARIABLE));
    if (accumulates) {
        TD_TRY(add_zero_state(d, "", "pending_runs", TD_INT64, (td_shape){0}));
        TD_TRY(add_zero_state(d, "", "pending_count", TD_FLOAT64, (td_shape){0}));
    }
    for (size_t i = 0; i < d->options->parameters.count; i++) {
        const char *name = d->options->parameters.items[i];
        const td_tensor *weights = source_variable(d, name)->value;
        td_dtype dtype = td_summing_dtype(weights->dtype);
        TD_TRY(add_state(d, name));
        for (int k = TD_FIRST_MOMENT; k < td_update_states(step_attrs); k++)
            TD_TRY(add_zero_state(d, name, sgd ? "momentum_buffer" : td_adam_slot(k), dtype,
                                  weights->shape));
        if (accumulates)
            TD_TRY(add_zero_state(d, name, "pending", dtype, weights->shape));
    }
    for (size_t i = 0; i < d->options->parameters.count; i++)
        TD_TRY(add_master(d, d->options->parameters.items[i]));
    return TD_OK;
}

static const char *const *keep_names(drafting *d, td_operand_names names) {
    return td_arena_copy(&d->draft->arena, names.names, names.count, sizeof(char *), d->error);
}

/* Copies the node's lists, which may have automatic storage. */
static td_status add_node(drafting *d, td_node_desc node) {
    size_t attr_count = 0;
    while (node.attrs && node.attrs[attr_count].name)
        attr_count++;
    td_attr *attrs = td_arena_alloc(&d->draft->arena, attr_count + 1, sizeof *attrs, d->error);
    for (size_t i = 0; attrs && i < attr_count; i++)
        attrs[i] = node.attrs[i];
    node.attrs = attrs;
    node.inputs.names = keep_names(d, node.inputs);
    node.outputs.names = keep_names(d, node.outputs);
    d->nodes[d->draft->desc.node_count++] = node;
    return attrs && node.inputs.names && node.outputs.names ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

#define NAMES(...)                                                                                 \
    ((td_operand_names){.names = (const char *[]){__VA_ARGS__},                                    \
                        .count = TD_COUNT_OF(((const char *[]){__VA_ARGS__}))})

static td_status add_step(drafting *d) {
    const td_trainer_options *options = d->options;
    const td_optimizer *optimizer = &options->optimizer;
    const td_attr *attrs = TD_ATTRS(
        TD_STRING("kind", optimizer->kind), TD_FLOAT("weight_decay", optimizer->weight_decay),
        TD_INT("maximize", optimizer->maximize), TD_FLOAT("momentum", optimizer->momentum),
        TD_FLOAT("dampening", optimizer->dampening), TD_INT("nesterov", optimizer->nesterov),
        TD_FLOAT("beta1", optimizer->beta1), TD_FLOAT("beta2", optimizer->beta2),
        TD_FLOAT("eps", optimizer->epsilon), TD_INT("amsgrad", optimizer->amsgrad),
        TD_INT("lazy", optimizer->lazy), TD_FLOAT("clip_norm", options->clip_norm),
        TD_INT("accumulate", options->accumulate), TD_INT("bfloat16", options->bfloat16),
        {.name = "names", .type = TD_ATTR_STRINGS, .strings = options->parameters});
    TD_TRY(add_variable(d, TD_RATE_VARIABLE, TD_FLOAT64, (td_shape){0}, &optimizer->learning_rate));
    TD_TRY(add_variable(d, TD_PLACE_VARIABLE, TD_INT64, TD_SHAPE(TD_PLACE_SIZE),
                        (int64_t[TD_PLACE_SIZE]){0}));
    td_attr *checked = NULL;
    TD_TRY(td_attrs_check(td_op_find("TrainingStep"), attrs, &d->draft->arena, &checked, d->error));
    TD_TRY(add_all_state(d, checked));
    d->step_inputs[0] = TD_LOSS_SUM;
    d->step_inputs[1] = TD_LOSS_COUNT;
    d->step_inputs[2] = TD_RATE_VARIABLE;
    d->step_outputs[0] = TD_STEP_LOSS;
    static const td_port loss = {.name = TD_STEP_LOSS};
    d->draft->desc.outputs = &loss;
    d->draft->desc.output_count = 1;
    return add_node(d, (td_node_desc){"TrainingStep",
                                      "optimizer",
                                      {d->step_inputs, .count = STEP_INPUTS + d->state_count},
                                      {d->step_outputs, .count = STEP_OUTPUTS + d->state_count},
                                      attrs});
}

/* The random state moves on in the commit, so a failed step can be repeated exactly. */
static td_status add_random_state(drafting *d) {
    static const int64_t stride[] = {0, 1};
    const int64_t start[] = {d->options->seed, 0};
    TD_TRY(add_variable(d, TD_RANDOM_VARIABLE, TD_INT64, TD_SHAPE(2), start));
    TD_TRY(add_node(d, (td_node_desc){.op = "Constant",
                                      .outputs = NAMES("@stride"),
                                      .attrs = TD_ATTRS(TD_INTS("value_ints", stride, 2))}));
    TD_TRY(add_node(d, (td_node_desc){.op = "Add",
                                      .inputs = NAMES(TD_RANDOM_VARIABLE, "@stride"),
                                      .outputs = NAMES("@random@next")}));
    return add_update(d, (td_update_desc){TD_RANDOM_VARIABLE, "@random@next"});
}

/* In a group, running statistics are the mean of the replicas'. */
static td_status average_statistics(drafting *d) {
    size_t count = d->statistic_count;
    if (count == 0)
        return TD_OK;
    const char **inputs =
        td_arena_alloc(&d->draft->arena, 1 + (3 * count), sizeof(char *), d->error);
    if (!inputs)
        return TD_RESOURCE_EXHAUSTED;
    const char **means = inputs + 1 + (2 * count);
    inputs[0] = TD_LOSS_COUNT;
    for (size_t i = 0; i < count; i++) {
        td_update_desc *update = d->statistics[i];
        inputs[1 + i] = update->variable;
        inputs[1 + count + i] = update->value;
        update->value = means[i] =
            td_arena_printf(&d->draft->arena, d->error, "%s@mean", update->variable);
        if (!means[i])
            return TD_RESOURCE_EXHAUSTED;
    }
    return add_node(d, (td_node_desc){.op = "MeanStatistics",
                                      .inputs = {.names = inputs, .count = 1 + (2 * count)},
                                      .outputs = {.names = means, .count = count}});
}

/* What is known of the target, from what is known of the output. */
static td_status describe_target(const drafting *d, td_port *port) {
    const td_loss *loss = &d->options->loss;
    const td_port *outputs = td_model_outputs(d->source);
    for (size_t i = 0; i < td_model_graph(d->source)->ir.output_count; i++)
        if (strcmp(outputs[i].name, loss->output) == 0)
            *port = outputs[i];
    port->name = loss->target;
    port->lod_level = 0;
    if (strcmp(loss->kind, "cross_entropy") != 0)
        return TD_OK;
    port->dtype = TD_INT64;
    if (!port->has_shape)
        return TD_OK;
    int axis = 0;
    if (td_axis_resolve(loss->axis, port->shape.rank, &axis, d->error) != TD_OK) {
        td_error_prepend(d->error, "loss: the classes of '%s': ", loss->output);
        return TD_INVALID_ARGUMENT;
    }
    for (port->shape.rank--; axis < port->shape.rank; axis++) {
        port->shape.sizes[axis] = port->shape.sizes[axis + 1];
        port->symbols[axis] = port->symbols[axis + 1];
    }
    port->symbols[axis] = NULL;
    return TD_OK;
}

/* Marks, by id, the values that `loss` is computed from. */
static td_status find_ancestors(drafting *d, const td_value *loss, bool **is_ancestor) {
    const td_loaded_graph *graph = td_model_graph(d->source);
    bool *marks = td_arena_alloc(&d->draft->arena, graph->ir.value_count, sizeof *marks, d->error);
    if (!marks)
        return TD_RESOURCE_EXHAUSTED;
    marks[loss->id] = true;
    for (size_t i = graph->ir.node_count; i-- > 0;) {
        const td_node *node = graph->ir.nodes[i];
        bool is_needed = false;
        for (size_t k = 0; k < node->output_count; k++)
            is_needed |= node->outputs[k] && marks[node->outputs[k]->id];
        for (size_t k = 0; is_needed && k < td_node_operand_count(node); k++)
            if (node->inputs[k])
                marks[node->inputs[k]->id] = true;
    }
    *is_ancestor = marks;
    return TD_OK;
}

/* How likely an input is to have a row for each example; 0 if it cannot. */
static int likeness_to_batch(const td_port *port) {
    if (port->broadcast || (port->has_shape && port->shape.rank == 0))
        return 0;
    if (!port->has_shape)
        return 2;
    return port->shape.sizes[0] == TD_FREE_SIZE ? 3 : 1;
}

/* The input whose rows the graph's own loss is a mean over, or "". */
static td_status find_batch_input(drafting *d, const td_value *loss, const char **name) {
    const td_loaded_graph *graph = td_model_graph(d->source);
    bool *is_ancestor = NULL;
    TD_TRY(find_ancestors(d, loss, &is_ancestor));
    *name = "";
    int best = 0;
    for (size_t i = 0; i < graph->ir.input_count; i++) {
        int likeness = likeness_to_batch(&graph->desc->inputs[i]);
        if (is_ancestor[graph->ir.inputs[i]->id] && likeness > best) {
            best = likeness;
            *name = graph->ir.inputs[i]->name;
        }
    }
    return TD_OK;
}

static td_status add_loss(drafting *d) {
    const td_loss *loss = &d->options->loss;
    const td_map *names = &td_model_graph(d->source)->names;
    if (!td_map_get(names, loss->output))
        return TD_FAIL(d->error, TD_NOT_FOUND, "loss: the graph has no value '%s'", loss->output);
    const char *batch = "";
    if (!loss->kind)
        TD_TRY(find_batch_input(d, td_map_get(names, loss->output), &batch));
    td_node_desc node = {"TrainingLoss", "loss",
                         NAMES(loss->output, loss->kind ? loss->target : "", batch),
                         NAMES(TD_LOSS_SUM, TD_LOSS_COUNT, TD_BATCH_LOSS),
                         TD_ATTRS(TD_INT("accumulates", d->options->accumulate > 1))};
    if (!loss->kind)
        return add_node(d, node);
    if (!td_map_get(names, loss->target))
        TD_TRY(describe_target(d, &d->inputs[d->draft->desc.input_count++]));
    node.attrs = TD_ATTRS(TD_STRING("kind", loss->kind), TD_INT("axis", loss->axis),
                          TD_INT("ignore_index", loss->ignore_index));
    return add_node(d, node);
}

static td_status write_draft(drafting *d) {
    TD_TRY(make_lists(d));
    d->draft->variable_count = td_model_graph(d->source)->variable_count;
    TD_TRY(add_source_updates(d));
    TD_TRY(add_loss(d));
    TD_TRY(average_statistics(d));
    TD_TRY(add_step(d));
    TD_TRY(add_random_state(d));
    return share_variables(d);
}

td_status td_draft_trainer(td_job *job, const td_model *source, const td_trainer_options *options,
                           td_draft *draft) {
    *draft = (td_draft){.arena = {.account = job->account}};
    drafting d = {job, &job->error, source, options, draft, .updated = {.account = job->account}};
    td_status status = write_draft(&d);
    td_map_clear(&d.updated);
    return status;
}

void td_draft_clear(td_draft *draft) {
    for (size_t i = 0; i < draft->variable_count; i++)
        td_tensor_release(draft->variables[i].value);
    td_arena_clear(&draft->arena);
}
