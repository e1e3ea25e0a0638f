/* graph.analyze_replicas: which values are the same on all members of a group. */
#include "compute/graph/replicas.h"
#include "server/methods/support/session_models.h"
#include "server/rpc/method.h"

#include <inttypes.h>

static void write_label(td_writer *reply, const td_replica_labels *labels, const td_value *value) {
    if (value && value->name)
        td_write_boolean(td_key(reply, value->name), !labels->differs[value->id]);
}

static void write_equal(td_writer *reply, const td_loaded_graph *graph,
                        const td_replica_labels *labels) {
    td_nest map = td_write_map(td_key(reply, "equal"));
    for (size_t i = 0; i < graph->ir.input_count; i++)
        write_label(reply, labels, graph->ir.inputs[i]);
    for (size_t i = 0; i < graph->variable_count; i++)
        write_label(reply, labels, graph->variables[i]);
    for (size_t i = 0; i < graph->ir.node_count; i++)
        for (size_t k = 0; k < graph->ir.nodes[i]->output_count; k++)
            write_label(reply, labels, graph->ir.nodes[i]->outputs[k]);
    td_write_end(reply, map);
}

/* Absent operands are equal, and those at the end are left out. */
static void write_operands(td_writer *reply, const td_replica_labels *labels,
                           td_value *const *values, size_t count) {
    while (count > 0 && !values[count - 1])
        count--;
    td_nest list = td_write_list(reply);
    for (size_t i = 0; i < count; i++)
        td_write_boolean(reply, !values[i] || !labels->differs[values[i]->id]);
    td_write_end(reply, list);
}

static void write_nodes(td_writer *reply, const td_loaded_graph *graph,
                        const td_replica_labels *labels) {
    td_nest list = td_write_list(td_key(reply, "nodes"));
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        td_nest map = td_write_map(reply);
        td_write_string(td_key(reply, "name"), node->name);
        td_write_string(td_key(reply, "op"), node->op->name);
        write_operands(td_key(reply, "inputs"), labels, node->inputs, node->input_count);
        write_operands(td_key(reply, "outputs"), labels, node->outputs, node->output_count);
        td_write_end(reply, map);
    }
    td_write_end(reply, list);
}

static td_status write_diverging(td_request *request, const td_loaded_graph *graph,
                                 const td_replica_labels *labels) {
    td_writer *reply = &request->reply;
    td_nest list = td_write_list(td_key(reply, "diverging"));
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_value *variable = graph->variables[i];
        td_strings path;
        if (!labels->causes[variable->id])
            continue;
        TD_TRY(td_job_poll(&request->job));
        TD_TRY(td_divergence_path(labels, variable, request->arena, &path, request->error));
        td_nest map = td_write_map(reply);
        td_write_string(td_key(reply, "variable"), variable->name);
        td_write_strings(td_key(reply, "path"), path.items, path.count);
        td_write_end(reply, map);
    }
    td_write_end(reply, list);
    return reply->status;
}

/* In a group of one, nothing can differ. */
static td_status label_values(td_request *request, const td_model *model, int64_t size,
                              td_replica_labels *labels) {
    const td_loaded_graph *graph = td_model_graph(model);
    td_arena *arena = request->arena;
    if (size == 1) {
        size_t count = graph->ir.value_count;
        labels->differs = td_arena_alloc(arena, count, sizeof(bool), request->error);
        labels->causes = td_arena_alloc(arena, count, sizeof(td_value *), request->error);
        return labels->differs && labels->causes ? TD_OK : TD_RESOURCE_EXHAUSTED;
    }
    const td_object *list = td_object_get(request->arguments, "per_replica");
    td_strings per_replica = {td_object_strings(list, arena, request->error),
                              td_object_count(list)};
    if (!per_replica.items)
        return TD_RESOURCE_EXHAUSTED;
    return td_analyze_replicas(&request->job, graph, td_model_variables(model), per_replica, arena,
                               labels);
}

static td_status analyze_replicas(td_request *request) {
    int64_t size = td_get_integer(request->arguments, "size", 2);
    if (size < 1)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "size is at least 1, not %" PRId64,
                       size);
    td_named_model *named = NULL;
    td_replica_labels labels;
    TD_TRY(td_request_model(request, &named));
    TD_TRY(label_values(request, named->model, size, &labels));
    const td_loaded_graph *graph = td_model_graph(named->model);
    write_equal(&request->reply, graph, &labels);
    write_nodes(&request->reply, graph, &labels);
    return write_diverging(request, graph, &labels);
}

static const td_method methods[] = {
    {"graph.analyze_replicas", analyze_replicas, TD_ON_POOL,
     .arguments = {{"graph", TD_FIELD_STRING, .required = true},
                   {"size", TD_FIELD_INTEGER},
                   {"per_replica", TD_FIELD_STRINGS}}},
};
TD_REGISTER_METHODS(methods);
