#include "compute/draft/draft.h"

#include "compute/graph/loader/load.h"

#include <stdio.h>
#include <string.h>

/* A map's keys are strings, so a graph is known by its address in print. */
typedef struct {
    char text[24];
} address;

static address address_of(const td_loaded_graph *loaded) {
    address printed;
    (void)snprintf(printed.text, sizeof printed.text, "%p", (const void *)loaded);
    return printed;
}

static void *copy_of(td_draft *draft, const void *items, size_t count, size_t size) {
    return td_arena_copy(&draft->root.arena, items, count, size, &draft->job->error);
}

/* The loader copied the descriptions for the draft alone. */
static td_node_desc *editable(const td_node *node) {
    return (td_node_desc *)node->desc;
}

static bool is_outermost(const td_draft *draft, const td_draft_graph *graph) {
    return graph->loaded == &draft->root.graph;
}

td_status td_draft_append(td_draft *draft, void *list, size_t *count, const void *item,
                          size_t size) {
    char *items;
    memcpy((void *)&items, list, sizeof items);
    bool is_full = (*count & (*count - 1)) == 0;
    if (is_full) {
        char *grown =
            td_arena_alloc(&draft->root.arena, TD_MAX(2 * *count, 1), size, &draft->job->error);
        if (!grown)
            return TD_RESOURCE_EXHAUSTED;
        items = *count > 0 ? memcpy(grown, items, *count * size) : grown;
        memcpy(list, (const void *)&items, sizeof items);
    }
    memcpy(items + ((*count)++ * size), item, size);
    return TD_OK;
}

/* ---- Opening ---- */

static td_status note_names(td_draft *draft, td_value *const *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (values[i] && values[i]->name)
            TD_TRY(td_map_put(&draft->names, values[i]->name, draft, &draft->job->error));
    return TD_OK;
}

/* A client may name the inputs by their slots, or leave out the last. */
static td_status list_inputs_in_order(td_draft *draft, const td_node *node) {
    const char **names =
        td_arena_alloc(&draft->root.arena, node->input_count, sizeof *names, &draft->job->error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < node->input_count; i++)
        names[i] = node->inputs[i] ? node->inputs[i]->name : "";
    editable(node)->inputs = (td_operand_names){.names = names, .count = node->input_count};
    return TD_OK;
}

static td_status list_graph(td_draft *draft, const td_loaded_graph *loaded) {
    if (!loaded || td_draft_graph_of(draft, loaded))
        return TD_OK;
    address printed = address_of(loaded);
    const address *key = copy_of(draft, &printed, 1, sizeof printed);
    td_draft_graph *graph = copy_of(draft, &(td_draft_graph){loaded}, 1, sizeof *graph);
    if (!key || !graph)
        return TD_RESOURCE_EXHAUSTED;
    STAILQ_INSERT_TAIL(&draft->graphs, graph, link);
    return td_map_put(&draft->by_address, key->text, graph, &draft->job->error);
}

/* Lists the graphs that are nested in it, so that they are opened in turn. */
static td_status open_graph(td_draft *draft, const td_loaded_graph *loaded) {
    TD_TRY(note_names(draft, loaded->ir.inputs, loaded->ir.input_count));
    TD_TRY(note_names(draft, loaded->variables, loaded->variable_count));
    for (size_t i = 0; i < loaded->ir.node_count; i++) {
        const td_node *node = loaded->ir.nodes[i];
        TD_TRY(note_names(draft, node->outputs, node->output_count));
        TD_TRY(list_inputs_in_order(draft, node));
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            TD_TRY(list_graph(draft, td_graph_of(attr)));
        TD_TRY(td_job_poll(draft->job));
    }
    return TD_OK;
}

static td_status note_origins(td_draft *draft) {
    const td_graph_desc *desc = draft->root.graph.desc;
    for (const td_mark *mark = desc->marks; mark < desc->marks + desc->mark_count; mark++)
        if (mark->kind == TD_MARK_ORIGIN && mark->value)
            TD_TRY(
                td_map_put(&draft->origins, mark->name, (void *)mark->value, &draft->job->error));
    return TD_OK;
}

td_status td_draft_open(td_job *job, const td_graph_desc *desc, const td_binding *variables,
                        size_t count, td_draft *draft) {
    const td_map empty = {.account = job->account};
    *draft = (td_draft){
        .job = job, .by_address = empty, .names = empty, .origins = empty, .removed = empty};
    STAILQ_INIT(&draft->graphs);
    const char **names = td_alloc_zeroed(job->account, count, sizeof *names, &job->error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        names[i] = variables[i].name;
    td_load_options options = {.trusted = true, .variables = {names, count}};
    td_status status = td_graph_load(job, desc, &options, &draft->root);
    td_free(names);
    TD_TRY(status);

    for (size_t i = 0; i < count; i++)
        TD_TRY(td_draft_append(draft, &draft->variables, &draft->variable_count, &variables[i],
                               sizeof *variables));
    TD_TRY(note_origins(draft));
    TD_TRY(list_graph(draft, &draft->root.graph));
    const td_draft_graph *graph;
    STAILQ_FOREACH (graph, &draft->graphs, link) {
        TD_TRY(open_graph(draft, graph->loaded));
    }
    return TD_OK;
}

void td_draft_clear(td_draft *draft) {
    td_map_clear(&draft->by_address);
    td_map_clear(&draft->names);
    td_map_clear(&draft->origins);
    td_map_clear(&draft->removed);
    td_loaded_root_clear(&draft->root);
}

td_draft_graph *td_draft_graph_of(const td_draft *draft, const td_loaded_graph *loaded) {
    return td_map_get(&draft->by_address, address_of(loaded).text);
}

/* ---- Editing ---- */

td_status td_draft_new_name(td_draft *draft, const char *stem, const char *suffix,
                            const char **name) {
    td_arena *arena = &draft->root.arena;
    td_error *error = &draft->job->error;
    *name = td_arena_printf(arena, error, "%s.%s", stem, suffix);
    /* Counting on from the number of names finds a free one at once. */
    for (size_t number = draft->names.count; *name && td_map_get(&draft->names, *name); number++)
        *name = td_arena_printf(arena, error, "%s.%s.%zu", stem, suffix, number);
    return *name ? td_map_put(&draft->names, *name, draft, error) : TD_RESOURCE_EXHAUSTED;
}

static td_status describe(td_draft *draft, td_new_node node, td_node_desc *desc) {
    size_t attr_count = 0;
    while (node.attrs && node.attrs[attr_count].name)
        attr_count++;
    const char **inputs = copy_of(draft, node.inputs.items, node.inputs.count, sizeof *inputs);
    const char **output = copy_of(draft, &node.output, 1, sizeof *output);
    td_attr *attrs = copy_of(draft, node.attrs, node.attrs ? attr_count + 1 : 0, sizeof *attrs);
    if (!inputs || !output || !attrs)
        return TD_RESOURCE_EXHAUSTED;
    *desc = (td_node_desc){.op = node.op,
                           .name = desc->name,
                           .inputs = {.names = inputs, .count = node.inputs.count},
                           .outputs = {.names = output, .count = 1},
                           .attrs = node.attrs ? attrs : NULL};
    return TD_OK;
}

td_status td_draft_add_node(td_draft *draft, td_draft_graph *graph, td_new_node node) {
    td_node_desc desc = {0};
    TD_TRY(describe(draft, node, &desc));
    return td_draft_append(draft, &graph->added, &graph->added_count, &desc, sizeof desc);
}

td_status td_draft_replace_node(td_draft *draft, const td_node *old, td_new_node node) {
    return describe(draft, node, editable(old));
}

const char *td_draft_input(const td_node *node, size_t position) {
    return position < node->desc->inputs.count ? node->desc->inputs.names[position] : "";
}

void td_draft_set_input(const td_node *node, size_t position, const char *name) {
    ((const char **)node->desc->inputs.names)[position] = name;
}

td_status td_draft_set_output(td_draft *draft, const td_node *node, const char *name) {
    const char **names = copy_of(draft, &name, 1, sizeof name);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    editable(node)->outputs = (td_operand_names){.names = names, .count = 1};
    return TD_OK;
}

const char *td_draft_origin(const td_draft *draft, const char *variable) {
    return td_map_get(&draft->origins, variable);
}

td_status td_draft_add_mark(td_draft *draft, td_mark mark) {
    return td_draft_append(draft, &draft->marks, &draft->mark_count, &mark, sizeof mark);
}

static td_status hold(td_draft *draft, td_tensor *tensor) {
    return td_tensor_refs_add(&draft->root.tensors, td_tensor_retain(tensor), &draft->root.arena,
                              &draft->job->error);
}

td_status td_draft_add_variable(td_draft *draft, const char *name, td_tensor *tensor,
                                td_mark_kind kind) {
    TD_TRY(hold(draft, tensor));
    TD_TRY(td_map_put(&draft->names, name, draft, &draft->job->error));
    TD_TRY(td_draft_add_mark(draft, (td_mark){name, kind}));
    return td_draft_append(draft, &draft->variables, &draft->variable_count,
                           &(td_binding){name, tensor}, sizeof(td_binding));
}

td_status td_draft_set_variable(td_draft *draft, const td_value *variable, td_tensor *tensor) {
    TD_TRY(hold(draft, tensor));
    td_draft_variable(draft, variable)->value = tensor;
    return TD_OK;
}

td_status td_draft_add_tensor(td_draft *draft, td_draft_graph *graph, const char *name,
                              td_tensor *tensor) {
    if (is_outermost(draft, graph))
        return td_draft_add_variable(draft, name, tensor, TD_MARK_FROZEN);
    TD_TRY(hold(draft, tensor));
    const td_attr value = {.name = "value", .type = TD_ATTR_TENSOR, .loaded = tensor};
    return td_draft_add_node(draft, graph,
                             (td_new_node){"Constant", .output = name, .attrs = TD_ATTRS(value)});
}

td_binding *td_draft_variable(const td_draft *draft, const td_value *variable) {
    return &draft->variables[variable->id - draft->root.graph.ir.input_count];
}

void td_draft_remove_node(const td_node *node) {
    editable(node)->op = NULL;
}

bool td_draft_has_removed(const td_node *node) {
    return !node->desc->op;
}

td_status td_draft_remove(td_draft *draft, const td_draft_graph *graph, const td_value *value) {
    if (value->producer)
        td_draft_remove_node(value->producer);
    else
        td_draft_variable(draft, value)->value = NULL;
    if (!is_outermost(draft, graph) || !value->name)
        return TD_OK;
    return td_map_put(&draft->removed, value->name, draft, &draft->job->error);
}

/* ---- Finishing ---- */

static size_t bytes_of(const td_tensor *tensor) {
    return tensor->kind == TD_ARRAY ? 0 : td_shape_bytes(&tensor->shape, tensor->dtype);
}

size_t td_draft_bytes(const td_draft *draft) {
    size_t bytes = 0;
    for (size_t i = 0; i < draft->variable_count; i++)
        bytes += bytes_of(draft->variables[i].value);
    const td_draft_graph *graph;
    STAILQ_FOREACH (graph, &draft->graphs, link) {
        const td_graph_desc *desc = graph->loaded->desc;
        for (size_t i = 0; i < desc->node_count; i++)
            for (const td_attr *attr = desc->nodes[i].attrs; attr && attr->name; attr++)
                bytes += attr->type == TD_ATTR_TENSOR ? bytes_of(attr->loaded) : 0;
    }
    return bytes;
}

static td_status finish_nodes(td_draft *draft, const td_draft_graph *graph) {
    td_graph_desc *desc = (td_graph_desc *)graph->loaded->desc;
    td_node_desc *nodes = td_arena_alloc(&draft->root.arena, graph->added_count + desc->node_count,
                                         sizeof *nodes, &draft->job->error);
    if (!nodes)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (size_t i = 0; i < desc->node_count; i++)
        if (desc->nodes[i].op)
            nodes[count++] = desc->nodes[i];
    for (size_t i = 0; i < graph->added_count; i++)
        nodes[count++] = graph->added[i];
    desc->nodes = nodes;
    desc->node_count = count;
    return TD_OK;
}

static td_status finish_marks(td_draft *draft, td_graph_desc *desc) {
    for (size_t i = 0; i < desc->mark_count; i++) {
        const td_mark *mark = &desc->marks[i];
        bool is_stale = td_map_get(&draft->removed, mark->name) ||
                        (mark->value && td_map_get(&draft->removed, mark->value));
        if (!is_stale)
            TD_TRY(td_draft_add_mark(draft, *mark));
    }
    desc->marks = draft->marks;
    desc->mark_count = draft->mark_count;
    return TD_OK;
}

td_status td_draft_finish(td_draft *draft, const td_graph_desc **desc) {
    const td_draft_graph *graph;
    STAILQ_FOREACH (graph, &draft->graphs, link) {
        TD_TRY(finish_nodes(draft, graph));
    }
    size_t count = 0;
    for (size_t i = 0; i < draft->variable_count; i++)
        if (draft->variables[i].value)
            draft->variables[count++] = draft->variables[i];
    draft->variable_count = count;
    *desc = draft->root.graph.desc;
    return finish_marks(draft, (td_graph_desc *)*desc);
}
