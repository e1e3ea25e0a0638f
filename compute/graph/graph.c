#include "compute/graph/graph.h"

#include "compute/core/call.h"
#include "compute/graph/loaded_graph.h"

#include <string.h>

bool td_node_is(const td_node *node, const char *op) {
    return strcmp(node->op->name, op) == 0;
}

td_node *td_produced_by(const td_value *value, const char *op) {
    return value && value->producer && td_node_is(value->producer, op) ? value->producer : NULL;
}

const td_slot *td_input_slot(const td_node *node, size_t position) {
    return &node->op->inputs[td_slot_of(node->op->inputs, node->input_count, position)];
}

static bool is_static(const td_value *value) {
    return !value || (value->sized && (value->levels == 0 || value->constant));
}

bool td_node_leaves_open(const td_node *node, size_t position) {
    const td_value *input = node->inputs[position];
    return input && !input->sized && (td_input_slot(node, position)->flags & TD_ANY_SIZE);
}

bool td_node_is_static(const td_node *node) {
    if (node->op->run || (node->op->flags & TD_OP_FORWARDS)) /* such as an If that is not inlined */
        return false;
    for (size_t i = 0; i < node->input_count; i++)
        if (!is_static(node->inputs[i]) && !td_node_leaves_open(node, i))
            return false;
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i] && !is_static(node->outputs[i]))
            return false;
    return true;
}

bool td_node_has_effects(const td_node *node) {
    if (node->expanded)
        return false;
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (td_graph_of(attr) && td_graph_of(attr)->has_effects)
            return true;
    return (node->op->flags & TD_OP_EFFECT) != 0;
}

bool td_node_draws_random(const td_node *node) {
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (td_graph_of(attr) && td_graph_of(attr)->draws_random)
            return true;
    return (node->op->flags & TD_OP_RANDOM) != 0;
}

td_tensor *td_attr_tensor(const td_attr *attrs, const char *name) {
    const td_attr *attr = td_attr_get(attrs, name);
    return attr && attr->type == TD_ATTR_TENSOR ? attr->loaded : NULL;
}

td_value *td_value_current(td_value *value) {
    td_value *current = value;
    while (current && current->replacement)
        current = current->replacement;
    while (value != current) { /* Shortens the chain for the next caller. */
        td_value *next = value->replacement;
        value->replacement = current;
        value = next;
    }
    return current;
}

void td_value_replace(td_value *old, td_value *value) {
    value = td_value_current(value);
    if (old == value)
        return;
    old->replacement = value;
    if (!value->name)
        value->name = old->name;
}

td_tensor td_value_type(const td_value *value) {
    const td_tensor *constant = value->constant;
    td_kind kind = value->levels ? TD_RAGGED : TD_DENSE;
    return (td_tensor){.kind = constant ? constant->kind : kind,
                       .dtype = value->dtype,
                       .format = value->format,
                       .placement = value->placement,
                       .shape = value->shape,
                       .data = constant ? constant->data : NULL,
                       .lod = value->lod,
                       .levels = value->levels,
                       .items = constant ? constant->items : NULL,
                       .item_count = constant ? constant->item_count : 0};
}

void td_node_blame(const td_node *node, td_error *error) {
    if (node->origin)
        node = node->origin;
    td_error_prepend(error, "%s: ", node->op->name);
    const td_value *output = node->output_count ? node->outputs[0] : NULL;
    if (node->name)
        td_error_prepend(error, "node '%s': ", node->name);
    else if (!node->standalone && output && output->name)
        td_error_prepend(error, "the node that gives '%s': ", output->name);
}

/* The list needs no capacity: it is full whenever its length is 0 or a power of 2. */
td_status td_values_append(td_value ***values, size_t *count, td_value *value, td_arena *arena,
                           td_error *error) {
    if ((*count & (*count - 1)) == 0) {
        td_value **grown = td_arena_alloc(arena, TD_MAX(1, 2 * *count), sizeof(td_value *), error);
        if (!grown)
            return TD_RESOURCE_EXHAUSTED;
        for (size_t i = 0; i < *count; i++)
            grown[i] = (*values)[i];
        *values = grown;
    }
    (*values)[(*count)++] = value;
    return TD_OK;
}

td_status td_graph_append(td_graph *graph, td_node *node, td_arena *arena, td_error *error) {
    if (graph->node_count == graph->node_capacity) {
        size_t capacity = TD_MAX(8, 2 * graph->node_capacity);
        td_node **nodes = td_arena_alloc(arena, capacity, sizeof(td_node *), error);
        if (!nodes)
            return TD_RESOURCE_EXHAUSTED;
        for (size_t i = 0; i < graph->node_count; i++)
            nodes[i] = graph->nodes[i];
        graph->nodes = nodes;
        graph->node_capacity = capacity;
    }
    node->id = graph->node_count;
    graph->nodes[graph->node_count++] = node;
    return TD_OK;
}

static const char *name_at(td_value *const *values, size_t count, size_t position) {
    const td_value *value = position < count ? values[position] : NULL;
    return value && value->name ? value->name : "";
}

const char *td_input_name(const td_call *call, size_t position) {
    return call->node ? name_at(call->node->inputs, call->input_count, position) : "";
}

const char *td_output_name(const td_call *call, size_t position) {
    return call->node ? name_at(call->node->outputs, call->output_count, position) : "";
}
