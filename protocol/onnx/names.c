/* Three things that real files do with weights, and that the loader would refuse: they give two the
 * same name, keep unread ones of a type that tensord lacks, and name them with the '@' that the
 * server reserves for gradients and optimizer state. */
#include "protocol/base/text.h"
#include "protocol/onnx/importer.h"

#include <string.h>

bool td_onnx_is_invented_name(const char *name) {
    return td_starts_with(name, "upgrade#") || td_starts_with(name, "repair#");
}

typedef void name_visitor(const char **name, void *context);

/* Casting const away is safe, as the importer made these lists in its arena. */
static void visit_list(const td_operand_names *list, name_visitor *visit, void *context) {
    for (size_t i = 0; i < list->count; i++)
        visit((const char **)&list->names[i], context);
}

static void visit_ports(const td_port *ports, size_t count, name_visitor *visit, void *context) {
    for (size_t i = 0; i < count; i++)
        visit((const char **)&ports[i].name, context);
}

/* Visits each mention of a value in the graph and its subgraphs, but for the graph's outputs. */
static void visit_names(const td_graph_desc *graph, name_visitor *visit, void *context) {
    visit_ports(graph->inputs, graph->input_count, visit, context);
    for (size_t i = 0; i < graph->variable_count; i++)
        visit((const char **)&graph->variables[i].name, context);
    for (size_t i = 0; i < graph->node_count; i++) {
        const td_node_desc *node = &graph->nodes[i];
        visit_list(&node->inputs, visit, context);
        visit_list(&node->outputs, visit, context);
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++) {
            if (attr->type != TD_ATTR_GRAPH)
                continue;
            visit_names(attr->graph, visit, context);
            visit_ports(attr->graph->outputs, attr->graph->output_count, visit, context);
        }
    }
}

/* Repeated weights. */

/* Walks backwards, and `later` is the set of names that it has passed. */
static td_status keep_last_definitions(td_onnx_importer *importer, td_graph_desc *graph,
                                       td_map *later) {
    for (size_t i = graph->node_count; i-- > 0;) {
        const td_node_desc *node = &graph->nodes[i];
        if (strcmp(node->op, "Constant") != 0 || node->outputs.count != 1)
            continue;
        const char **name = (const char **)node->outputs.names;
        if (td_map_get(later, *name))
            *name = "";
        else
            TD_TRY(td_map_put(later, *name, graph, importer->error));
    }
    td_variable_desc *variables = (td_variable_desc *)graph->variables;
    size_t first_kept = graph->variable_count;
    for (size_t i = graph->variable_count; i-- > 0;) {
        if (!variables[i].name[0] || td_map_get(later, variables[i].name))
            continue;
        TD_TRY(td_map_put(later, variables[i].name, graph, importer->error));
        variables[--first_kept] = variables[i];
    }
    if (first_kept > 0) {
        graph->variables += first_kept;
        graph->variable_count -= first_kept;
    }
    return TD_OK;
}

td_status td_onnx_drop_repeated_weights(td_onnx_importer *importer, td_graph_desc *graph) {
    td_map later = {.account = importer->arena->account};
    td_status status = keep_last_definitions(importer, graph, &later);
    td_map_clear(&later);
    return status;
}

/* Weights of unsupported types. */

typedef struct {
    td_map by_name; /* to a td_onnx_skipped_weight */
    const td_onnx_skipped_weight *first_read;
} skipped_weights;

static void note_if_skipped(const char **name, void *context) {
    skipped_weights *skipped = context;
    if (!skipped->first_read)
        skipped->first_read = td_map_get(&skipped->by_name, *name);
}

td_status td_onnx_check_skipped_weights(td_onnx_importer *importer, const td_graph_desc *graph) {
    td_onnx_skipped_weight *weights = importer->skipped_weights.items;
    if (importer->skipped_weights.count == 0)
        return TD_OK;
    skipped_weights skipped = {.by_name = {.account = importer->arena->account}};
    td_status status = TD_OK;
    for (size_t i = 0; i < importer->skipped_weights.count && status == TD_OK; i++)
        if (weights[i].name[0])
            status = td_map_put(&skipped.by_name, weights[i].name, &weights[i], importer->error);
    visit_names(graph, note_if_skipped, &skipped);
    visit_ports(graph->outputs, graph->output_count, note_if_skipped, &skipped);
    td_map_clear(&skipped.by_name);
    TD_TRY(status);

    /* Reading it again fails again, and says why. */
    td_variable_desc unused;
    return skipped.first_read ? td_onnx_tensor(importer, skipped.first_read->bytes, &unused)
                              : TD_OK;
}

/* Names with '@'. No other name can be the same as an escaped one; see td_onnx_text. */

static char *escaped(td_onnx_importer *importer, const char *name) {
    static const char escape[] = "\\x40";
    size_t longest = sizeof escape - 1;
    char *copy = td_arena_alloc(importer->arena, strlen(name) + 1, longest, importer->error);
    for (char *next = copy; copy && *name; name++) {
        if (*name == '@')
            next = stpcpy(next, escape);
        else
            *next++ = *name;
    }
    return copy;
}

static void rename_if_listed(const char **name, void *new_names) {
    const char *new_name = *name ? td_map_get(new_names, *name) : NULL;
    if (new_name)
        *name = new_name;
}

/* A variable that is also an output of the graph is given out under its old name. */
static td_status keep_output_names(td_onnx_importer *importer, td_graph_desc *graph,
                                   td_map *new_names) {
    td_onnx_list nodes = {(void *)graph->nodes, graph->node_count, graph->node_count};
    for (size_t i = 0; i < graph->output_count; i++) {
        const char *names[2] = {td_map_remove(new_names, graph->outputs[i].name),
                                graph->outputs[i].name};
        if (!names[0])
            continue;
        const char *const *kept =
            td_arena_copy(importer->arena, (const void *)names, 2, sizeof *names, importer->error);
        if (!kept)
            return TD_RESOURCE_EXHAUSTED;
        td_node_desc node = {.op = "Identity",
                             .inputs = {.names = kept, .count = 1},
                             .outputs = {.names = kept + 1, .count = 1}};
        TD_TRY(td_onnx_append(importer, &nodes, &node, sizeof node));
    }
    graph->nodes = nodes.items;
    graph->node_count = nodes.count;
    return TD_OK;
}

static td_status escape_variables(td_onnx_importer *importer, td_graph_desc *graph,
                                  td_map *new_names) {
    for (size_t i = 0; i < graph->variable_count; i++) {
        const char *name = graph->variables[i].name;
        if (!strchr(name, '@'))
            continue;
        char *new_name = escaped(importer, name);
        if (!new_name)
            return TD_RESOURCE_EXHAUSTED;
        TD_TRY(td_map_put(new_names, name, new_name, importer->error));
    }
    if (new_names->count == 0)
        return TD_OK;
    visit_names(graph, rename_if_listed, new_names);
    td_mark *marks = (td_mark *)graph->marks;
    for (size_t i = 0; i < graph->mark_count; i++) {
        rename_if_listed(&marks[i].name, new_names);
        rename_if_listed(&marks[i].value, new_names);
    }
    return keep_output_names(importer, graph, new_names);
}

td_status td_onnx_escape_variables(td_onnx_importer *importer, td_graph_desc *graph) {
    td_map new_names = {.account = importer->arena->account};
    td_status status = escape_variables(importer, graph, &new_names);
    td_map_clear(&new_names);
    return status;
}
