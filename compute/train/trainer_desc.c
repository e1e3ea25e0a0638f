#include "compute/train/trainer_desc.h"

#include "compute/autograd/running_sum.h"
#include "compute/core/schema.h"
#include "compute/ops/optimizers/optimizer.h"
#include "compute/train/influence.h"
#include "compute/train/loss_options.h"
#include "compute/train/master_weights.h"
#include "compute/train/parameter_groups.h"
#include "compute/train/parameters.h"
#include "compute/train/training_mode.h"

#include <string.h>

enum {
    ADDED_NODES = 5,                  /* loss, statistics, step, and two for the random state */
    ADDED_SCALARS = 6,                /* the variables that are no parameter's */
    MOST_SLOTS = TD_MAX_OPERANDS + 1, /* of a parameter, with its pending gradient */
    STEP_INPUTS = 3,                  /* of TrainingStep, before the state */
    STEP_OUTPUTS = 2,                 /* likewise */
};

/* The lists of the description, while they grow. */
typedef struct {
    td_job *job;
    td_error *error;
    const td_model *source;
    const td_trainer_options *options;
    td_trainer_desc *result;
    td_port *inputs;
    td_node_desc *nodes;
    td_update_desc *updates;
    td_map updated; /* the names in `updates` */
    const char **step_inputs, **step_outputs;
    size_t state_count;
    td_update_desc **statistics; /* the updates that keep running statistics */
    size_t statistic_count;
} desc_writer;

static td_status make_lists(desc_writer *writer) {
    td_arena *arena = &writer->result->arena;
    const td_loaded_graph *graph = td_model_graph(writer->source);
    const td_graph_desc *source = graph->desc;
    size_t state = ADDED_SCALARS + (writer->options->parameters.count * MOST_SLOTS);
    writer->inputs =
        td_arena_alloc(arena, source->input_count + 1, sizeof *writer->inputs, writer->error);
    writer->nodes = td_arena_alloc(arena, source->node_count + ADDED_NODES, sizeof *writer->nodes,
                                   writer->error);
    writer->updates = td_arena_alloc(arena, source->update_count + graph->variable_count + state,
                                     sizeof *writer->updates, writer->error);
    writer->step_inputs = td_arena_alloc(arena, STEP_INPUTS + state, sizeof(char *), writer->error);
    writer->step_outputs =
        td_arena_alloc(arena, STEP_OUTPUTS + state, sizeof(char *), writer->error);
    writer->result->variables =
        td_arena_alloc(arena, graph->variable_count + state, sizeof(td_binding), writer->error);
    writer->statistics =
        td_arena_alloc(arena, graph->variable_count, sizeof(void *), writer->error);
    if (!writer->statistics || !writer->inputs || !writer->nodes || !writer->updates ||
        !writer->step_inputs || !writer->step_outputs || !writer->result->variables)
        return TD_RESOURCE_EXHAUSTED;
    td_graph_desc *desc = &writer->result->desc;
    *desc = *source;
    TD_TRY(td_desc_for_training(desc, arena, writer->error));
    for (size_t i = 0; i < source->node_count; i++)
        writer->nodes[i] = desc->nodes[i];
    desc->inputs = writer->inputs;
    desc->nodes = writer->nodes;
    desc->updates = writer->updates;
    desc->update_count = 0;
    for (size_t i = 0; i < source->input_count; i++)
        writer->inputs[i] = source->inputs[i];
    return TD_OK;
}

static td_status add_update(desc_writer *writer, td_update_desc update) {
    td_update_desc *added = &writer->updates[writer->result->desc.update_count++];
    *added = update;
    return td_map_put(&writer->updated, update.variable, added, writer->error);
}

static const td_variable *source_variable(const desc_writer *writer, const char *name) {
    return td_scope_find_local(td_model_variables(writer->source), name);
}

/* An update that the source has of its own takes precedence. It counts as a running statistic only
 * if it stores the same value. */
static td_status keep_statistic(desc_writer *writer, td_update_desc found) {
    if (!td_map_get(&writer->updated, found.variable))
        TD_TRY(add_update(writer, found));
    td_update_desc *update = td_map_get(&writer->updated, found.variable);
    if (strcmp(update->value, found.value) == 0)
        writer->statistics[writer->statistic_count++] = update;
    return TD_OK;
}

/* `newest` gets the name of each running statistic's new value. A buffer that is marked with one
 * counts as such a statistic. */
static td_status find_statistics(desc_writer *writer, td_map *newest) {
    const td_graph_desc *source = td_model_graph(writer->source)->desc;
    for (size_t i = 0; i < source->node_count; i++)
        TD_TRY(td_node_keep_statistics(&writer->nodes[i], i, &writer->result->arena, newest,
                                       writer->error));
    for (const td_mark *mark = source->marks; mark < source->marks + source->mark_count; mark++)
        if (mark->kind == TD_MARK_BUFFER && mark->value)
            TD_TRY(td_map_put(newest, mark->name, (void *)mark->value, writer->error));
    return TD_OK;
}

/* The source's own updates, and the running statistics that it leaves to a trainer to keep. */
static td_status add_source_updates(desc_writer *writer) {
    const td_loaded_graph *graph = td_model_graph(writer->source);
    for (size_t i = 0; i < graph->desc->update_count; i++)
        TD_TRY(add_update(writer, graph->desc->updates[i]));
    td_map newest = {.account = writer->job->account};
    td_status status = find_statistics(writer, &newest);
    for (size_t i = 0; status == TD_OK && i < graph->variable_count; i++) {
        const char *name = graph->variables[i]->name, *value = td_map_get(&newest, name);
        if (value)
            status = keep_statistic(writer, (td_update_desc){name, value});
    }
    td_map_clear(&newest);
    return status;
}

/* Frozen variables stay as the source has them, packed or not. */
static td_status share_variables(desc_writer *writer) {
    const td_loaded_graph *graph = td_model_graph(writer->source);
    for (size_t i = 0; i < graph->variable_count; i++) {
        const char *name = graph->variables[i]->name;
        td_tensor *value = source_variable(writer, name)->value;
        td_format format = td_map_get(&writer->updated, name) ? TD_PLAIN : value->format;
        writer->result->variables[i].name = name;
        TD_TRY(td_tensor_convert(writer->job, value, format, value->placement,
                                 &writer->result->variables[i].value));
    }
    return TD_OK;
}

/* Without `data`, the elements are zero. */
static td_status add_variable(desc_writer *writer, const char *name, td_dtype dtype, td_shape shape,
                              const void *data) {
    td_binding *added = &writer->result->variables[writer->result->variable_count++];
    added->name = name;
    if (data)
        return td_tensor_from_data(writer->job, dtype, &shape, data, &added->value);
    TD_TRY(td_tensor_create(writer->job, dtype, &shape, &added->value));
    memset(added->value->data, 0, td_tensor_bytes(added->value));
    return td_job_poll(writer->job);
}

/* Makes a variable an input of TrainingStep, and the matching output its update. */
static td_status add_state(desc_writer *writer, const char *name) {
    const char *next = td_arena_printf(&writer->result->arena, writer->error, "%s@next", name);
    if (!next)
        return TD_RESOURCE_EXHAUSTED;
    writer->step_inputs[STEP_INPUTS + writer->state_count] = name;
    writer->step_outputs[STEP_OUTPUTS + writer->state_count++] = next;
    return add_update(writer, (td_update_desc){name, next});
}

static td_status add_zero_state(desc_writer *writer, const char *owner, const char *slot,
                                td_dtype dtype, td_shape shape) {
    const char *name = td_arena_printf(&writer->result->arena, writer->error, "%s@%s", owner, slot);
    if (!name)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(add_variable(writer, name, dtype, shape, NULL));
    return add_state(writer, name);
}

/* The dtype and shape of a parameter, which is a variable or an input. */
static td_port type_of_parameter(const desc_writer *writer, const char *name) {
    const td_variable *variable = source_variable(writer, name);
    if (!variable)
        return *td_input_named(writer->source, name);
    return (td_port){.dtype = variable->value->dtype, .shape = variable->value->shape};
}

static td_status add_master(desc_writer *writer, const char *parameter) {
    if (!td_dtype_in(type_of_parameter(writer, parameter).dtype, TD_HALVES))
        return TD_OK;
    td_tensor *weights = source_variable(writer, parameter)->value;
    td_binding *added = &writer->result->variables[writer->result->variable_count++];
    added->name =
        td_arena_printf(&writer->result->arena, writer->error, "%s@" TD_MASTER_SLOT, parameter);
    if (!added->name)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(td_master_copy(writer->job, weights, NULL, &added->value));
    return add_state(writer, added->name);
}

/* In the order that training_step.h gives. The optimizer's slots have PyTorch's names. */
static td_status add_all_state(desc_writer *writer, const td_attr *step_attrs) {
    bool accumulates = writer->options->accumulate > 1, sgd = td_attr_is(step_attrs, "kind", "sgd");
    TD_TRY(add_variable(writer, TD_STEP_VARIABLE, TD_INT64, (td_shape){0}, NULL));
    TD_TRY(add_state(writer, TD_STEP_VARIABLE));
    if (accumulates) {
        TD_TRY(add_zero_state(writer, "", "pending_runs", TD_INT64, (td_shape){0}));
        TD_TRY(add_zero_state(writer, "", "pending_count", TD_FLOAT64, (td_shape){0}));
    }
    for (size_t i = 0; i < writer->options->parameters.count; i++) {
        const char *name = writer->options->parameters.items[i];
        const td_port weights = type_of_parameter(writer, name);
        td_dtype dtype = td_summing_dtype(weights.dtype);
        TD_TRY(add_state(writer, name));
        for (int k = TD_FIRST_MOMENT; k < td_update_states(step_attrs); k++)
            TD_TRY(add_zero_state(writer, name, sgd ? "momentum_buffer" : td_adam_slot(k), dtype,
                                  weights.shape));
        if (accumulates)
            TD_TRY(add_zero_state(writer, name, "pending", dtype, weights.shape));
    }
    for (size_t i = 0; i < writer->options->parameters.count; i++)
        TD_TRY(add_master(writer, writer->options->parameters.items[i]));
    return TD_OK;
}

static const char *const *keep_names(desc_writer *writer, td_operand_names names) {
    return td_arena_copy(&writer->result->arena, names.names, names.count, sizeof(char *),
                         writer->error);
}

/* Copies the node's lists, which may have automatic storage. */
static td_status add_node(desc_writer *writer, td_node_desc node) {
    size_t attr_count = 0;
    while (node.attrs && node.attrs[attr_count].name)
        attr_count++;
    td_attr *attrs =
        td_arena_alloc(&writer->result->arena, attr_count + 1, sizeof *attrs, writer->error);
    for (size_t i = 0; attrs && i < attr_count; i++)
        attrs[i] = node.attrs[i];
    node.attrs = attrs;
    node.inputs.names = keep_names(writer, node.inputs);
    node.outputs.names = keep_names(writer, node.outputs);
    writer->nodes[writer->result->desc.node_count++] = node;
    return attrs && node.inputs.names && node.outputs.names ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

#define NAMES(...)                                                                                 \
    ((td_operand_names){.names = (const char *[]){__VA_ARGS__},                                    \
                        .count = TD_COUNT_OF(((const char *[]){__VA_ARGS__}))})

static td_status add_step(desc_writer *writer) {
    const td_trainer_options *options = writer->options;
    const td_optimizer *optimizer = &options->optimizer;
    td_parameter_options each;
    TD_TRY(td_apply_parameter_groups(writer->job, optimizer, options->parameters,
                                     &writer->result->arena, &each));
    const td_attr *attrs = TD_ATTRS(
        TD_STRING("kind", optimizer->kind), TD_FLOAT("weight_decay", optimizer->weight_decay),
        TD_REALS("rate_scales", each.rate_scales, options->parameters.count),
        TD_REALS("weight_decays", each.weight_decays, options->parameters.count),
        TD_INT("maximize", optimizer->maximize), TD_FLOAT("momentum", optimizer->momentum),
        TD_FLOAT("dampening", optimizer->dampening), TD_INT("nesterov", optimizer->nesterov),
        TD_FLOAT("beta1", optimizer->beta1), TD_FLOAT("beta2", optimizer->beta2),
        TD_FLOAT("eps", optimizer->epsilon), TD_INT("amsgrad", optimizer->amsgrad),
        TD_INT("lazy", optimizer->lazy), TD_FLOAT("clip_norm", options->clip_norm),
        TD_INT("accumulate", options->accumulate), TD_INT("bfloat16", options->bfloat16),
        {.name = "names", .type = TD_ATTR_STRINGS, .strings = options->parameters});
    TD_TRY(add_variable(writer, TD_RATE_VARIABLE, TD_FLOAT64, (td_shape){0},
                        &optimizer->learning_rate));
    TD_TRY(add_variable(writer, TD_PLACE_VARIABLE, TD_INT64, TD_SHAPE(TD_PLACE_SIZE),
                        (int64_t[TD_PLACE_SIZE]){0}));
    td_attr *checked = NULL;
    TD_TRY(td_attrs_check(td_op_find("TrainingStep"), attrs, &writer->result->arena, &checked,
                          writer->error));
    TD_TRY(add_all_state(writer, checked));
    writer->step_inputs[0] = TD_LOSS_SUM;
    writer->step_inputs[1] = TD_LOSS_COUNT;
    writer->step_inputs[2] = TD_RATE_VARIABLE;
    writer->step_outputs[0] = TD_STEP_LOSS;
    writer->step_outputs[1] = TD_STEP_NORM;
    static const td_port loss = {.name = TD_STEP_LOSS};
    writer->result->desc.outputs = &loss;
    writer->result->desc.output_count = 1;
    td_node_desc node = {
        .op = "TrainingStep",
        .name = "optimizer",
        .inputs = {.names = writer->step_inputs, .count = STEP_INPUTS + writer->state_count},
        .outputs = {.names = writer->step_outputs, .count = STEP_OUTPUTS + writer->state_count},
        .attrs = attrs};
    return add_node(writer, node);
}

/* The random state moves on in the commit, so a failed step can be repeated exactly. */
static td_status add_random_state(desc_writer *writer) {
    static const int64_t stride[] = {0, 1};
    const int64_t start[] = {writer->options->seed, 0};
    TD_TRY(add_variable(writer, TD_RANDOM_VARIABLE, TD_INT64, TD_SHAPE(2), start));
    TD_TRY(add_node(writer, (td_node_desc){.op = "Constant",
                                           .outputs = NAMES("@stride"),
                                           .attrs = TD_ATTRS(TD_INTS("value_ints", stride, 2))}));
    TD_TRY(add_node(writer, (td_node_desc){.op = "Add",
                                           .inputs = NAMES(TD_RANDOM_VARIABLE, "@stride"),
                                           .outputs = NAMES("@random@next")}));
    return add_update(writer, (td_update_desc){TD_RANDOM_VARIABLE, "@random@next"});
}

/* In a group, running statistics are the mean of the replicas'. */
static td_status average_statistics(desc_writer *writer) {
    size_t count = writer->statistic_count;
    if (count == 0)
        return TD_OK;
    const char **inputs =
        td_arena_alloc(&writer->result->arena, 1 + (3 * count), sizeof(char *), writer->error);
    if (!inputs)
        return TD_RESOURCE_EXHAUSTED;
    const char **means = inputs + 1 + (2 * count);
    inputs[0] = TD_LOSS_COUNT;
    for (size_t i = 0; i < count; i++) {
        td_update_desc *update = writer->statistics[i];
        inputs[1 + i] = update->variable;
        inputs[1 + count + i] = update->value;
        means[i] =
            td_arena_printf(&writer->result->arena, writer->error, "%s@mean", update->variable);
        update->value = means[i];
        if (!means[i])
            return TD_RESOURCE_EXHAUSTED;
    }
    return add_node(writer, (td_node_desc){.op = "MeanStatistics",
                                           .inputs = {.names = inputs, .count = 1 + (2 * count)},
                                           .outputs = {.names = means, .count = count}});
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
static td_status find_batch_input(desc_writer *writer, const td_value *loss, const char **name) {
    const td_loaded_graph *graph = td_model_graph(writer->source);
    td_influence *influences = NULL;
    TD_TRY(td_trace_influences(graph, loss, &writer->result->arena, &influences, writer->error));
    *name = "";
    int best = 0;
    for (size_t i = 0; i < graph->ir.input_count; i++) {
        int likeness = likeness_to_batch(&graph->desc->inputs[i]);
        if (influences[graph->ir.inputs[i]->id] >= TD_PRECEDES_LOSS && likeness > best) {
            best = likeness;
            *name = graph->ir.inputs[i]->name;
        }
    }
    return TD_OK;
}

static td_status add_loss(desc_writer *writer) {
    const td_loss *loss = &writer->options->loss;
    const td_map *names = &td_model_graph(writer->source)->names;
    const char *batch = "";
    if (!loss->kind)
        TD_TRY(find_batch_input(writer, td_map_get(names, loss->output), &batch));
    td_node_desc node = {.op = "TrainingLoss",
                         .name = "loss",
                         .inputs = NAMES(loss->output, loss->kind ? loss->target : "", batch),
                         .outputs = NAMES(TD_LOSS_SUM, TD_LOSS_COUNT, TD_BATCH_LOSS),
                         .attrs = TD_ATTRS(TD_INT("accumulates", writer->options->accumulate > 1))};
    if (!loss->kind)
        return add_node(writer, node);
    if (!td_map_get(names, loss->target))
        TD_TRY(td_describe_target(writer->source, loss,
                                  &writer->inputs[writer->result->desc.input_count++],
                                  writer->error));
    node.attrs = TD_ATTRS(TD_STRING("kind", loss->kind), TD_INT("axis", loss->axis),
                          TD_INT("ignore_index", loss->ignore_index),
                          TD_REALS("weights", loss->weights.items, loss->weights.count),
                          TD_FLOAT("label_smoothing", loss->label_smoothing),
                          TD_INT("soft_targets", loss->soft_targets));
    return add_node(writer, node);
}

static td_status describe(desc_writer *writer) {
    TD_TRY(make_lists(writer));
    writer->result->variable_count = td_model_graph(writer->source)->variable_count;
    TD_TRY(add_source_updates(writer));
    TD_TRY(add_loss(writer));
    TD_TRY(average_statistics(writer));
    TD_TRY(add_step(writer));
    TD_TRY(add_random_state(writer));
    return share_variables(writer);
}

td_status td_describe_trainer(td_job *job, const td_model *source,
                              const td_trainer_options *options, td_trainer_desc *result) {
    *result = (td_trainer_desc){.arena = {.account = job->account}};
    desc_writer writer = {.job = job,
                          .error = &job->error,
                          .source = source,
                          .options = options,
                          .result = result,
                          .updated = {.account = job->account}};
    td_status status = describe(&writer);
    td_map_clear(&writer.updated);
    return status;
}

void td_trainer_desc_clear(td_trainer_desc *result) {
    for (size_t i = 0; i < result->variable_count; i++)
        td_tensor_release(result->variables[i].value);
    td_arena_clear(&result->arena);
}
