/* A loaded graph is copied node by node, in its sorted order, with a table that says what each of
 * its values is called in the copy. A subgraph gets a list of nodes of its own, while the body of a
 * function goes into its caller's.
 *
 * Plain functions are inlined too. They cannot read the outermost graph's variables, which they
 * would have to do to call a model.
 *
 * The values of the client's outermost graph keep their names. Every other name is made unique
 * among all graphs, so that no subgraph's can hide one that an inlined node reads. */
#include "compute/compose/flatten.h"

#include "compute/compose/model_call.h"

#include <string.h>

static td_status copy_nodes(const td_graph_copy *copy);

/* The model that a Call calls, or NULL. A nested graph may have a plain function of that name. */
static td_callee *model_called_by(const td_composition *composition, const td_node *call) {
    const td_attr *function = td_attr_get(call->attrs, "function");
    td_callee *callee = td_map_get(&composition->callees_by_name, function->string);
    return callee && callee->placeholder == td_graph_of(function)->desc ? callee : NULL;
}

static const td_loaded_graph *graph_called_by(const td_composition *composition,
                                              const td_node *call) {
    const td_callee *callee = model_called_by(composition, call);
    return callee ? &callee->loaded.graph : td_attr_graph(call->attrs, "function");
}

/* ---- Limits ---- */

/* Adds up the nodes of the result. It stops at the limit, so it is quick however they multiply. */
static td_status count_nodes(const td_composition *composition, const td_loaded_graph *graph,
                             int depth, size_t *count) {
    if (depth == TD_MAX_GRAPH_DEPTH)
        return TD_FAIL(composition->error, TD_RESOURCE_EXHAUSTED,
                       "graphs nest past the limit of %d", TD_MAX_GRAPH_DEPTH);
    *count += graph->ir.node_count;
    if (*count > TD_MAX_GRAPH_NODES)
        return TD_FAIL(composition->error, TD_RESOURCE_EXHAUSTED,
                       "with its calls inlined, the graph is past the limit of %d nodes",
                       TD_MAX_GRAPH_NODES);
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        if (td_node_is(node, "Call")) {
            *count += node->output_count; /* an Identity for each */
            TD_TRY(count_nodes(composition, graph_called_by(composition, node), depth + 1, count));
        }
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                TD_TRY(count_nodes(composition, td_graph_of(attr), depth + 1, count));
    }
    return TD_OK;
}

/* ---- Values ---- */

/* Starts a copy of a graph that a node of `outer` holds or calls. */
static td_status begin_copy(const td_graph_copy *outer, const td_loaded_graph *graph,
                            td_graph_copy *copy) {
    td_composition *composition = outer->composition;
    *copy = *outer;
    copy->graph = graph;
    copy->values = td_arena_alloc(&composition->arena, graph->ir.value_count, sizeof *copy->values,
                                  composition->error);
    return copy->values ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static td_status name_value(const td_graph_copy *copy, const td_value *value) {
    const char **name = &copy->values[value->id].name;
    bool keeps_name = copy->graph == &copy->composition->client.graph;
    *name = value->name ? value->name : "";
    return value->name && !keeps_name ? td_new_value_name(copy, value->name, name) : TD_OK;
}

/* Replaces a node's list of inputs or outputs with their new names, in schema order. */
static td_status rename_operands(const td_graph_copy *copy, td_value *const *values, size_t count,
                                 td_operand_names *operands) {
    td_composition *composition = copy->composition;
    while (count > operands->count && !values[count - 1]) /* Loading fills in absent ones. */
        count--;
    const char **names =
        td_arena_alloc(&composition->arena, count, sizeof *names, composition->error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        names[i] = values[i] ? copy->values[values[i]->id].name : "";
    *operands = (td_operand_names){.names = names, .count = count};
    return TD_OK;
}

/* Replaces a subgraph's list of ports with one that has their new names. */
static td_status rename_ports(const td_graph_copy *copy, td_value *const *values, size_t count,
                              const td_port **ports) {
    td_composition *composition = copy->composition;
    td_port *renamed =
        td_arena_copy(&composition->arena, *ports, count, sizeof *renamed, composition->error);
    if (!renamed)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        TD_TRY(td_require_value(copy, values[i]));
        renamed[i].name = copy->values[values[i]->id].name;
    }
    *ports = renamed;
    return TD_OK;
}

/* ---- Subgraphs ---- */

static td_status copy_subgraph(const td_graph_copy *outer, const td_node *holder, td_attr *attr) {
    td_composition *composition = outer->composition;
    const td_loaded_graph *graph = td_attr_graph(holder->attrs, attr->name);
    td_growing_list nodes = {0};
    td_graph_copy copy;
    TD_TRY(begin_copy(outer, graph, &copy));
    copy.nodes = &nodes;
    td_value *const *captured = holder->inputs + holder->input_count + graph->first_capture;
    for (size_t i = 0; i < graph->capture_count; i++)
        copy.values[graph->captures[i]->id] = outer->values[captured[i]->id];
    for (size_t i = 0; i < graph->ir.input_count; i++)
        TD_TRY(name_value(&copy, graph->ir.inputs[i]));
    TD_TRY(copy_nodes(&copy));

    td_graph_desc *desc =
        td_arena_copy(&composition->arena, graph->desc, 1, sizeof *desc, composition->error);
    if (!desc)
        return TD_RESOURCE_EXHAUSTED;
    desc->nodes = nodes.items;
    desc->node_count = nodes.count;
    desc->function_count = 0;
    attr->graph = desc;
    TD_TRY(rename_ports(&copy, graph->ir.inputs, graph->ir.input_count, &desc->inputs));
    return rename_ports(&copy, graph->ir.outputs, graph->ir.output_count, &desc->outputs);
}

static td_status copy_attrs(const td_graph_copy *copy, const td_node *node, td_node_desc *desc) {
    if (!desc->attrs)
        return TD_OK;
    size_t count = 0;
    while (desc->attrs[count].name)
        count++;
    td_composition *composition = copy->composition;
    td_attr *next =
        td_arena_alloc(&composition->arena, count + 1, sizeof *next, composition->error);
    if (!next)
        return TD_RESOURCE_EXHAUSTED;
    desc->attrs = next;
    for (const td_attr *attr = node->desc->attrs; attr->name; attr++) {
        td_attr copied = *attr;
        if (attr->type == TD_ATTR_GRAPH) {
            if (td_attr_get(node->attrs, attr->name)->graph != attr->graph)
                continue; /* The name is repeated, and the last one stands. */
            TD_TRY(copy_subgraph(copy, node, &copied));
        }
        if (!copy->callee || td_adjust_model_attr(copy, &copied))
            *next++ = copied;
    }
    return TD_OK;
}

/* ---- Calls ---- */

static td_status check_operand_counts(const td_node *call, const td_loaded_graph *graph,
                                      td_error *error) {
    const char *function = td_attr_string(call->attrs, "function");
    if (call->input_count > graph->ir.input_count)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "function '%.200s' takes %zu inputs, not %zu",
                       function, graph->ir.input_count, call->input_count);
    if (call->output_count > graph->ir.output_count)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "function '%.200s' gives %zu outputs, not %zu",
                       function, graph->ir.output_count, call->output_count);
    return TD_OK;
}

static td_status return_outputs(const td_graph_copy *body, const td_graph_copy *caller,
                                const td_node *call) {
    for (size_t i = 0; i < call->output_count; i++) {
        const td_value *output = call->outputs[i];
        if (!output)
            continue;
        td_flat_value result = body->values[body->graph->ir.outputs[i]->id];
        if (result.missing) {
            caller->values[output->id] = result;
            continue;
        }
        TD_TRY(name_value(caller, output));
        TD_TRY(td_add_unary_node(caller, (td_node_desc){.op = "Identity"}, result.name,
                                 caller->values[output->id].name));
    }
    return TD_OK;
}

static td_status inline_call(const td_graph_copy *caller, const td_node *call) {
    td_composition *composition = caller->composition;
    const td_loaded_graph *graph = graph_called_by(composition, call);
    td_callee *callee = model_called_by(composition, call);
    td_graph_copy body;
    TD_TRY(check_operand_counts(call, graph, composition->error));
    TD_TRY(begin_copy(caller, graph, &body));
    for (size_t i = 0; i < graph->ir.input_count; i++) {
        const td_value *argument = i < call->input_count ? call->inputs[i] : NULL;
        body.values[graph->ir.inputs[i]->id] =
            argument ? caller->values[argument->id] : (td_flat_value){.name = ""};
    }
    if (callee)
        TD_TRY(td_enter_model(&body, callee));
    TD_TRY(copy_nodes(&body));
    if (callee)
        TD_TRY(td_leave_model(&body));
    return return_outputs(&body, caller, call);
}

/* ---- Other nodes ---- */

static const td_value *find_missing_operand(const td_graph_copy *copy, const td_node *node) {
    for (size_t i = 0; i < td_node_operand_count(node); i++)
        if (node->inputs[i] && copy->values[node->inputs[i]->id].missing)
            return node->inputs[i];
    return NULL;
}

/* A model's node is left out if an operand is missing, and then its outputs are missing too. That
 * is an error only once the client's own graph needs one of them. */
static td_status leave_out(const td_graph_copy *copy, const td_node *node,
                           const td_value *missing) {
    if (!copy->callee || td_node_has_effects(node))
        return td_require_value(copy, missing);
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            copy->values[node->outputs[i]->id] = copy->values[missing->id];
    return TD_OK;
}

static td_status copy_node(const td_graph_copy *copy, const td_node *node) {
    const td_value *missing = find_missing_operand(copy, node);
    if (missing)
        return leave_out(copy, node, missing);
    td_node_desc desc = *node->desc;
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            TD_TRY(name_value(copy, node->outputs[i]));
    TD_TRY(rename_operands(copy, node->inputs, node->input_count, &desc.inputs));
    TD_TRY(rename_operands(copy, node->outputs, node->output_count, &desc.outputs));
    TD_TRY(copy_attrs(copy, node, &desc));
    if (copy->callee)
        TD_TRY(td_adjust_model_node(copy, &desc));
    return td_list_append(copy->composition, copy->nodes, &desc, sizeof desc);
}

static td_status copy_nodes(const td_graph_copy *copy) {
    for (size_t i = 0; i < copy->graph->ir.node_count; i++) {
        const td_node *node = copy->graph->ir.nodes[i];
        TD_TRY(td_node_is(node, "Call") ? inline_call(copy, node) : copy_node(copy, node));
        TD_TRY(td_job_poll(copy->composition->job));
    }
    return TD_OK;
}

/* ---- The outermost graph ---- */

static td_status reserve_names(const td_graph_copy *copy) {
    td_composition *composition = copy->composition;
    const td_value *value = NULL;
    for (size_t at = 0; (value = td_map_next(&copy->graph->names, &at));) {
        size_t earlier = 0;
        TD_TRY(td_count_key(composition, &composition->name_counts, value->name, &earlier));
        copy->values[value->id].name = value->name;
    }
    return TD_OK;
}

td_status td_flatten(td_composition *composition) {
    const td_loaded_graph *graph = &composition->client.graph;
    size_t node_count = 0;
    TD_TRY(count_nodes(composition, graph, 0, &node_count));

    td_graph_copy copy;
    TD_TRY(begin_copy(&(td_graph_copy){composition, .nodes = &composition->nodes}, graph, &copy));
    TD_TRY(reserve_names(&copy));
    for (size_t i = 0; i < graph->ir.input_count; i++)
        copy.values[graph->ir.inputs[i]->id].port = &graph->desc->inputs[i];
    TD_TRY(copy_nodes(&copy));
    for (size_t i = 0; i < graph->ir.output_count; i++)
        TD_TRY(td_require_value(&copy, graph->ir.outputs[i]));
    for (size_t i = 0; i < graph->ir.update_count; i++)
        TD_TRY(td_require_value(&copy, graph->ir.updates[i].value));
    return TD_OK;
}
