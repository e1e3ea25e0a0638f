#include "compute/graph/loader/copy_desc.h"

#include <string.h>

typedef struct {
    td_job *job;
    td_loaded_root *loaded;
    size_t nodes;
    int depth;
} copier;

/* Points `target` at a shallow copy of a list, or returns from the function. */
#define COPY_LIST(c, target, source, count)                                                        \
    do {                                                                                           \
        (target) =                                                                                 \
            td_arena_copy(&(c)->loaded->arena, source, count, sizeof *(target), &(c)->job->error); \
        if (!(target))                                                                             \
            return TD_RESOURCE_EXHAUSTED;                                                          \
    } while (0)

static td_status copy_graph(copier *c, const td_graph_desc **graph);

/* Each of these replaces the pointers in a shallow copy with ones to copies of their own. */

static td_status copy_string(copier *c, const char **string) {
    if (*string)
        COPY_LIST(c, *string, *string, strlen(*string) + 1);
    return TD_OK;
}

static td_status copy_strings(copier *c, const char *const **strings, size_t count) {
    if (!*strings)
        return TD_OK;
    const char **copy = NULL;
    COPY_LIST(c, copy, *strings, count);
    *strings = copy;
    for (size_t i = 0; i < count; i++)
        TD_TRY(copy_string(c, &copy[i]));
    return TD_OK;
}

static td_status copy_tensor(copier *c, td_attr *attr) {
    td_arena *arena = &c->loaded->arena;
    td_tensor *tensor = td_tensor_retain(attr->loaded), *held = NULL;
    if (!tensor)
        TD_TRY(td_tensor_from_literal(c->job, attr->literal, &tensor));
    TD_TRY(td_tensor_refs_add(&c->loaded->tensors, tensor, arena, &c->job->error));
    td_literal *literal = td_arena_alloc(arena, 1, sizeof *literal, &c->job->error);
    if (!literal)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(td_tensor_to_literal(c->job, tensor, arena, literal, &held));
    attr->literal = literal;
    attr->loaded = tensor;
    return td_tensor_refs_add(&c->loaded->tensors, held, arena, &c->job->error);
}

static td_status copy_attr(copier *c, td_attr *attr) {
    TD_TRY(copy_string(c, &attr->name));
    if (attr->type == TD_ATTR_TENSOR)
        return copy_tensor(c, attr);
    attr->loaded = NULL;
    if (attr->type == TD_ATTR_INTS)
        COPY_LIST(c, attr->ints.items, attr->ints.items, attr->ints.count);
    if (attr->type == TD_ATTR_FLOATS)
        COPY_LIST(c, attr->floats.items, attr->floats.items, attr->floats.count);
    if (attr->type == TD_ATTR_STRINGS)
        return copy_strings(c, &attr->strings.items, attr->strings.count);
    if (attr->type == TD_ATTR_STRING)
        return copy_string(c, &attr->string);
    return attr->type == TD_ATTR_GRAPH ? copy_graph(c, &attr->graph) : TD_OK;
}

static td_status copy_node(copier *c, td_node_desc *node) {
    TD_TRY(copy_string(c, &node->op));
    TD_TRY(copy_string(c, &node->name));
    TD_TRY(copy_strings(c, &node->inputs.names, node->inputs.count));
    TD_TRY(copy_strings(c, &node->inputs.slots, node->inputs.count));
    TD_TRY(copy_strings(c, &node->outputs.names, node->outputs.count));
    TD_TRY(copy_strings(c, &node->outputs.slots, node->outputs.count));
    if (!node->attrs)
        return TD_OK;
    size_t count = 0;
    while (node->attrs[count].name)
        count++;
    td_attr *attrs = NULL;
    COPY_LIST(c, attrs, node->attrs, count + 1);
    node->attrs = attrs;
    for (size_t i = 0; i < count; i++)
        TD_TRY(copy_attr(c, &attrs[i]));
    return TD_OK;
}

static td_status copy_ports(copier *c, const td_port **ports, size_t count) {
    td_port *copy = NULL;
    COPY_LIST(c, copy, *ports, count);
    *ports = copy;
    for (size_t i = 0; i < count; i++) {
        TD_TRY(copy_string(c, &copy[i].name));
        for (int axis = 0; axis < TD_MAX_RANK; axis++)
            TD_TRY(copy_string(c, &copy[i].symbols[axis]));
    }
    return TD_OK;
}

static td_status copy_marks(copier *c, td_graph_desc *graph) {
    td_mark *marks = NULL;
    COPY_LIST(c, marks, graph->marks, graph->mark_count);
    graph->marks = marks;
    for (size_t i = 0; i < graph->mark_count; i++) {
        TD_TRY(copy_string(c, &marks[i].name));
        TD_TRY(copy_string(c, &marks[i].value));
        TD_TRY(copy_string(c, &marks[i].cause));
    }
    return TD_OK;
}

static td_status copy_as_constant(copier *c, const td_variable_desc *variable, td_node_desc *node) {
    const td_attr attrs[2] = {
        {.name = "value", .type = TD_ATTR_TENSOR, .literal = &variable->value}};
    *node = (td_node_desc){
        .op = "Constant", .outputs = {.names = &variable->name, .count = 1}, .attrs = attrs};
    td_status status = copy_node(c, node);
    if (node->attrs == attrs)
        node->attrs = NULL;
    return status;
}

static td_status copy_nodes(copier *c, td_graph_desc *graph, size_t constants) {
    size_t count = constants + graph->node_count;
    if ((c->nodes += count) > TD_MAX_GRAPH_NODES)
        return TD_FAIL(&c->job->error, TD_RESOURCE_EXHAUSTED,
                       "the graph is past the limit of %d nodes", TD_MAX_GRAPH_NODES);
    td_node_desc *nodes = td_arena_alloc(&c->loaded->arena, count, sizeof *nodes, &c->job->error);
    if (!nodes)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < constants; i++)
        TD_TRY(copy_as_constant(c, &graph->variables[i], &nodes[i]));
    for (size_t i = constants; i < count; i++) {
        nodes[i] = graph->nodes[i - constants];
        TD_TRY(copy_node(c, &nodes[i]));
        TD_TRY(td_job_poll(c->job));
    }
    graph->nodes = nodes;
    graph->node_count = count;
    graph->variables = NULL;
    graph->variable_count = 0;
    return TD_OK;
}

static td_status copy_graph(copier *c, const td_graph_desc **graph) {
    if (c->depth == TD_MAX_GRAPH_DEPTH)
        return TD_FAIL(&c->job->error, TD_RESOURCE_EXHAUSTED, "graphs nest past the limit of %d",
                       TD_MAX_GRAPH_DEPTH);
    td_graph_desc *copy = NULL;
    COPY_LIST(c, copy, *graph, 1);
    *graph = copy;
    TD_TRY(copy_ports(c, &copy->inputs, copy->input_count));
    TD_TRY(copy_ports(c, &copy->outputs, copy->output_count));
    TD_TRY(copy_marks(c, copy));
    TD_TRY(copy_nodes(c, copy, c->depth++ ? copy->variable_count : 0));

    td_update_desc *updates = NULL;
    COPY_LIST(c, updates, copy->updates, copy->update_count);
    copy->updates = updates;
    for (size_t i = 0; i < copy->update_count; i++) {
        TD_TRY(copy_string(c, &updates[i].variable));
        TD_TRY(copy_string(c, &updates[i].value));
    }
    td_function_desc *functions = NULL;
    COPY_LIST(c, functions, copy->functions, copy->function_count);
    copy->functions = functions;
    for (size_t i = 0; i < copy->function_count; i++) {
        TD_TRY(copy_string(c, &functions[i].name));
        TD_TRY(copy_graph(c, &functions[i].graph));
    }
    c->depth--;
    return TD_OK;
}

td_status td_copy_graph_desc(td_job *job, const td_graph_desc *desc, td_loaded_root *loaded,
                             const td_graph_desc **copy) {
    *copy = desc;
    return copy_graph(&(copier){.job = job, .loaded = loaded}, copy);
}

td_status td_copy_node_desc(td_job *job, const td_node_desc *desc, td_loaded_root *loaded,
                            td_node_desc *copy) {
    *copy = *desc;
    return copy_node(&(copier){.job = job, .loaded = loaded, .depth = 1}, copy);
}
