/* Several calls of one function act like several calls of a PyTorch submodule. A variable that one
 * call writes is read with its new value by the next, and keeps what the last call gave it. Batch
 * norms need nothing here, since a trainer links those that share their statistics. */
#include "compute/compose/model_call.h"

#include "compute/core/random_key.h"

#include <string.h>

#define SEED_MASK 0xFFFFFF /* some ops keep their seed in a float32 */

static bool is_in_subgraph(const td_graph_copy *copy) {
    return copy->nodes != &copy->composition->nodes;
}

/* NULL unless the model has a variable of that name. */
static td_callee_variable *find_variable(const td_callee *callee, const char *name) {
    const td_loaded_graph *graph = &callee->loaded.graph;
    const td_value *value = td_map_get(&graph->names, name);
    bool is_variable = value && !value->producer && value->id >= graph->ir.input_count;
    return is_variable ? &callee->variables[value->id - graph->ir.input_count] : NULL;
}

static td_status add_mark(td_composition *composition, td_mark mark) {
    return td_list_append(composition, &composition->marks, &mark, sizeof mark);
}

static td_status add_update(td_composition *composition, td_update_desc update) {
    return td_list_append(composition, &composition->updates, &update, sizeof update);
}

/* ---- Arguments ---- */

static bool declares_shape(const td_port *port) {
    return port->has_shape && !(port->loose && port->shape.rank == 0);
}

/* Whether every value that the port `given` takes is one that `wanted` takes too. */
static bool guarantees(const td_port *given, const td_port *wanted) {
    if (wanted->dtype != TD_NO_DTYPE && given->dtype != wanted->dtype)
        return false;
    if (!declares_shape(wanted))
        return true;
    if (!declares_shape(given) || given->shape.rank != wanted->shape.rank)
        return false;
    for (int axis = 0; axis < wanted->shape.rank; axis++) {
        int64_t size = wanted->shape.sizes[axis];
        if (size != TD_FREE_SIZE && size != given->shape.sizes[axis])
            return false;
    }
    return true;
}

/* Passes the argument through an Identity that refuses another dtype or shape than the port's. The
 * message of that refusal quotes the node's name. */
static td_status check_argument(const td_graph_copy *copy, const td_port *port,
                                const char *description, td_flat_value *argument) {
    td_composition *composition = copy->composition;
    td_attr *attrs = td_arena_alloc(&composition->arena, 3, sizeof *attrs, composition->error);
    if (!attrs)
        return TD_RESOURCE_EXHAUSTED;
    td_attr *next = attrs;
    if (port->dtype != TD_NO_DTYPE)
        *next++ = (td_attr)TD_INT("dtype", td_dtype_to_onnx(port->dtype));
    if (declares_shape(port))
        *next = (td_attr)TD_INTS("shape", port->shape.sizes, port->shape.rank);
    const char *unchecked = argument->name;
    TD_TRY(td_new_value_name(copy, port->name, &argument->name));
    td_node_desc check = {.op = "Identity", .name = description, .attrs = attrs};
    return td_add_unary_node(copy, check, unchecked, argument->name);
}

static td_status bind_argument(const td_graph_copy *copy, const td_port *port, bool is_updated,
                               td_flat_value *argument) {
    static const td_port undeclared = {0};
    td_composition *composition = copy->composition;
    if (argument->missing)
        return TD_OK;
    const char *description = td_arena_printf(&composition->arena, composition->error,
                                              "the input %s of %s", port->name, copy->callee->name);
    if (!description)
        return TD_RESOURCE_EXHAUSTED;
    if (argument->name[0] == '\0') {
        *argument = (td_flat_value){.missing = description};
        return TD_OK;
    }
    /* An input that is updated must stay the caller's own variable. */
    if (is_updated || port->is_array ||
        guarantees(argument->port ? argument->port : &undeclared, port))
        return TD_OK;
    return check_argument(copy, port, description, argument);
}

static td_status bind_arguments(const td_graph_copy *copy) {
    td_composition *composition = copy->composition;
    const td_graph *ir = &copy->graph->ir;
    bool *is_updated =
        td_arena_alloc(&composition->arena, ir->value_count, sizeof(bool), composition->error);
    if (!is_updated)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < ir->update_count; i++)
        is_updated[ir->updates[i].target->id] = true;
    for (size_t i = 0; i < ir->input_count; i++) {
        size_t id = ir->inputs[i]->id;
        TD_TRY(
            bind_argument(copy, &copy->graph->desc->inputs[i], is_updated[id], &copy->values[id]));
    }
    return TD_OK;
}

/* ---- Variables ---- */

/* Only a training step writes a buffer, so any other run reads the variable as it is. */
static td_status read_buffer(const td_graph_copy *copy, const td_callee_variable *variable,
                             const char **name) {
    static const td_attr attrs[] = {TD_INT("trains", 1), {0}};
    td_composition *composition = copy->composition;
    TD_TRY(td_new_value_name(copy, "buffer", name));
    const char *operands[] = {variable->name, variable->assigned, *name};
    const char **names = td_arena_copy(&composition->arena, (const void *)operands,
                                       TD_COUNT_OF(operands), sizeof *names, composition->error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    td_node_desc node = {.op = "ByMode",
                         .inputs = {.names = names, .count = 2},
                         .outputs = {.names = &names[2], .count = 1},
                         .attrs = attrs};
    return td_list_append(composition, copy->nodes, &node, sizeof node);
}

/* No gradient flows through a variable into the call that wrote it. */
static td_status bind_variable(const td_graph_copy *copy, size_t index) {
    const td_callee_variable *variable = &copy->callee->variables[index];
    const td_value *value = copy->graph->variables[index];
    const char **name = &copy->values[value->id].name;
    const char *written = variable->updated;
    *name = variable->name;
    if (!written && variable->assigned)
        TD_TRY(read_buffer(copy, variable, &written));
    if (!written)
        return TD_OK;
    bool is_array = copy->callee->given->variables[index].value->kind == TD_ARRAY;
    td_node_desc read = {.op = is_array ? "Identity" : "StopGradient"};
    TD_TRY(td_new_value_name(copy, value->name, name));
    return td_add_unary_node(copy, read, written, *name);
}

td_status td_enter_model(td_graph_copy *copy, td_callee *callee) {
    td_composition *composition = copy->composition;
    if (copy->graph->ir.update_count > 0 && is_in_subgraph(copy))
        return TD_FAIL(composition->error, TD_UNSUPPORTED,
                       "function '%.200s' is a model with updates, so a subgraph cannot call it",
                       callee->name);
    copy->callee = callee;
    TD_TRY(td_count_key(composition, &composition->call_counts, callee->given->model,
                        &copy->earlier_calls));
    for (size_t i = 0; i < copy->graph->variable_count; i++)
        TD_TRY(bind_variable(copy, i));
    return bind_arguments(copy);
}

/* An update of an input becomes one of the argument. */
static td_status note_update(const td_graph_copy *copy, const td_update *update) {
    TD_TRY(td_require_value(copy, update->target));
    TD_TRY(td_require_value(copy, update->value));
    const char *value = copy->values[update->value->id].name;
    td_callee_variable *variable = find_variable(copy->callee, update->variable);
    if (!variable)
        return add_update(copy->composition,
                          (td_update_desc){copy->values[update->target->id].name, value});
    variable->updated = value;
    return TD_OK;
}

/* ---- Marks ---- */

/* Makes a trainer refuse its default parameters, and say why. */
static td_status mark_buffers_as_lost(const td_graph_copy *copy) {
    const char *cause = "a trainer cannot write the buffers of a model that a subgraph calls; call "
                        "it outside the subgraph, or with trainable: false";
    return add_mark(copy->composition,
                    (td_mark){.name = copy->callee->name, .kind = TD_MARK_LOST, .cause = cause});
}

/* The value of the model that a mark is about, of which each call has its own; or NULL. */
static const td_value *marked_value(const td_callee *callee, const td_mark *mark) {
    bool names_value = mark->kind == TD_MARK_BUFFER || mark->kind == TD_MARK_LOST;
    return names_value && mark->value ? td_map_get(&callee->loaded.graph.names, mark->value) : NULL;
}

static td_status note_mark(const td_graph_copy *copy, td_mark mark) {
    const td_value *value = marked_value(copy->callee, &mark);
    if (!value || copy->values[value->id].missing)
        return TD_OK;
    mark.value = copy->values[value->id].name;
    if (mark.kind == TD_MARK_LOST) {
        TD_TRY(td_qualify(copy->composition, copy->callee, &mark.name));
        return add_mark(copy->composition, mark);
    }
    if (is_in_subgraph(copy))
        return mark_buffers_as_lost(copy);
    td_callee_variable *variable = find_variable(copy->callee, mark.name);
    if (variable)
        variable->assigned = mark.value;
    return TD_OK;
}

td_status td_leave_model(const td_graph_copy *copy) {
    const td_loaded_graph *graph = copy->graph;
    for (size_t i = 0; i < graph->ir.update_count; i++)
        TD_TRY(note_update(copy, &graph->ir.updates[i]));
    for (size_t i = 0; copy->callee->given->trainable && i < graph->desc->mark_count; i++)
        TD_TRY(note_mark(copy, graph->desc->marks[i]));
    return TD_OK;
}

static bool concerns_training(const td_mark *mark) {
    return mark->kind == TD_MARK_PARAMETER || mark->kind == TD_MARK_UNKNOWN ||
           mark->kind == TD_MARK_LOST;
}

static td_status inherit_mark(td_composition *composition, const td_callee *callee, td_mark mark) {
    if (!callee->given->trainable && concerns_training(&mark))
        return TD_OK;
    if (mark.kind == TD_MARK_LOST && marked_value(callee, &mark))
        return TD_OK; /* Each call has added its own. */
    if (mark.kind == TD_MARK_BUFFER) {
        const td_callee_variable *variable = find_variable(callee, mark.name);
        mark.value = variable ? variable->assigned : NULL;
    } else {
        TD_TRY(td_qualify(composition, callee, &mark.value));
    }
    TD_TRY(td_qualify(composition, callee, &mark.name));
    return add_mark(composition, mark);
}

td_status td_finish_model(td_composition *composition, const td_callee *callee) {
    const td_loaded_graph *graph = &callee->loaded.graph;
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_callee_variable *variable = &callee->variables[i];
        if (variable->updated)
            TD_TRY(add_update(composition, (td_update_desc){variable->name, variable->updated}));
        if (!callee->given->trainable) /* The later mark of a constant or a buffer overrides it. */
            TD_TRY(add_mark(composition, (td_mark){variable->name, TD_MARK_FROZEN}));
    }
    for (size_t i = 0; i < graph->desc->mark_count; i++)
        TD_TRY(inherit_mark(composition, callee, graph->desc->marks[i]));
    return TD_OK;
}

/* ---- Nodes ---- */

static bool writes_statistics(const td_node_desc *node) {
    return strcmp(node->op, "BatchNormalization") == 0 &&
           (td_attr_int_or(node->attrs, "trains", 0) ||
            td_attr_int_or(node->attrs, "training_mode", 0));
}

td_status td_adjust_model_node(const td_graph_copy *copy, td_node_desc *node) {
    td_composition *composition = copy->composition;
    if (is_in_subgraph(copy) && writes_statistics(node))
        TD_TRY(mark_buffers_as_lost(copy));
    if (!node->name || node->name[0] == '\0')
        return TD_OK;
    if (node->name[0] != '/')
        return td_qualify(composition, copy->callee, &node->name);
    /* PyTorch's exporter names a node by the path of its module, as in /layer.0/query/MatMul. */
    node->name = td_arena_printf(&composition->arena, composition->error, "/%s%s",
                                 copy->callee->name, node->name);
    return node->name ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

/* With one seed, two towers would drop the same elements. The first call keeps the model's own. */
static void reseed(td_attr *seed, size_t earlier_calls) {
    uint64_t bits = (uint64_t)seed->integer;
    if (seed->type == TD_ATTR_FLOAT)
        memcpy(&bits, &seed->real, sizeof bits);
    *seed = (td_attr)TD_INT("seed", (int64_t)(td_mix(bits, earlier_calls) & SEED_MASK));
}

bool td_adjust_model_attr(const td_graph_copy *copy, td_attr *attr) {
    if (strcmp(attr->name, "seed") == 0 && copy->earlier_calls > 0)
        reseed(attr, copy->earlier_calls);
    bool is_for_trainers =
        strcmp(attr->name, "trains") == 0 || strcmp(attr->name, "training_float") == 0;
    return copy->callee->given->trainable || !is_for_trainers;
}
