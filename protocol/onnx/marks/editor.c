#include "protocol/onnx/marks/editor.h"

#include <string.h>

/* Repairs may add this much, and as much again as the file's own variables take. */
#define ALLOWANCE_FOR_ANY_FILE ((size_t)64 << 20)

bool td_editor_fits_name(const char *name) {
    return strnlen(name, TD_EDITOR_LONGEST_NAME + 1) <= TD_EDITOR_LONGEST_NAME;
}

static bool fits_node(const td_node_desc *node) {
    bool fits = true;
    for (size_t i = 0; i < node->inputs.count; i++)
        fits &= td_editor_fits_name(node->inputs.names[i]);
    for (size_t i = 0; i < node->outputs.count; i++)
        fits &= td_editor_fits_name(node->outputs.names[i]);
    for (size_t i = 0; node->attrs && node->attrs[i].name; i++)
        fits &= i < TD_EDITOR_MOST_ATTRS;
    return fits;
}

bool td_editor_fits_graph(const td_graph_desc *graph) {
    bool fits = true;
    for (size_t i = 0; i < graph->variable_count; i++)
        fits &= td_editor_fits_name(graph->variables[i].name);
    for (size_t i = 0; i < graph->node_count; i++)
        fits &= fits_node(&graph->nodes[i]);
    return fits;
}

td_onnx_variable *td_editor_variable_at(const td_onnx_editor *editor, size_t index) {
    return ((td_onnx_variable **)editor->variables.items)[index];
}

td_onnx_variable *td_editor_variable(const td_onnx_editor *editor, const char *name) {
    return td_map_get(&editor->variables_by_name, name);
}

td_node_desc *td_editor_producer(const td_onnx_editor *editor, const char *name) {
    return td_map_get(&editor->producers, name);
}

bool td_editor_defines(const td_onnx_editor *editor, const char *name) {
    return td_editor_variable(editor, name) || td_editor_producer(editor, name) ||
           td_map_get(&editor->inputs, name);
}

const td_literal *td_editor_literal(const td_onnx_editor *editor, const char *name) {
    const td_onnx_variable *variable = td_editor_variable(editor, name);
    if (variable)
        return &variable->value;
    const td_node_desc *producer = td_editor_producer(editor, name);
    const td_attr *value =
        td_desc_is(producer, "Constant") ? td_attr_find(producer->attrs, "value") : NULL;
    return value && value->type == TD_ATTR_TENSOR ? value->literal : NULL;
}

const char *td_desc_input(const td_node_desc *node, size_t position) {
    return position < node->inputs.count ? node->inputs.names[position] : "";
}

const char *td_desc_output(const td_node_desc *node, size_t position) {
    return position < node->outputs.count ? node->outputs.names[position] : "";
}

bool td_desc_is(const td_node_desc *node, const char *op) {
    return node && node->op && strcmp(node->op, op) == 0;
}

int64_t td_desc_int(const td_node_desc *node, const char *name, int64_t otherwise) {
    return td_attr_int_or(node->attrs, name, otherwise);
}

static td_status add_variable(td_onnx_editor *editor, const char *name, td_literal value,
                              td_onnx_variable **variable) {
    td_onnx_importer *importer = editor->importer;
    *variable = td_arena_alloc(importer->arena, 1, sizeof **variable, importer->error);
    if (!*variable)
        return TD_RESOURCE_EXHAUSTED;
    **variable = (td_onnx_variable){name, value};
    TD_TRY(td_onnx_append(importer, &editor->variables, (const void *)variable, sizeof(void *)));
    return td_map_put(&editor->variables_by_name, name, *variable, importer->error);
}

static td_status count_reader(td_onnx_editor *editor, const char *name) {
    td_onnx_variable *variable = td_editor_variable(editor, name);
    if (variable)
        variable->readers++;
    return td_map_put(&editor->read, name, editor, editor->importer->error);
}

static td_status count_readers(td_onnx_editor *editor, const td_graph_desc *graph) {
    for (size_t i = 0; i < graph->output_count; i++)
        TD_TRY(count_reader(editor, graph->outputs[i].name));
    for (size_t i = 0; i < graph->node_count; i++) {
        const td_node_desc *node = &graph->nodes[i];
        for (size_t k = 0; k < node->inputs.count; k++)
            TD_TRY(count_reader(editor, node->inputs.names[k]));
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                TD_TRY(count_readers(editor, attr->graph));
    }
    return TD_OK;
}

td_status td_editor_open(td_onnx_importer *importer, td_graph_desc *graph, td_onnx_editor *editor) {
    const td_map empty = {.account = importer->arena->account};
    *editor = (td_onnx_editor){.importer = importer,
                               .graph = graph,
                               .nodes = (td_node_desc *)graph->nodes,
                               .node_count = graph->node_count,
                               .allowance = ALLOWANCE_FOR_ANY_FILE,
                               .variables_by_name = empty,
                               .producers = empty,
                               .inputs = empty,
                               .read = empty};
    for (size_t i = 0; i < graph->variable_count; i++) {
        td_onnx_variable *variable;
        TD_TRY(
            add_variable(editor, graph->variables[i].name, graph->variables[i].value, &variable));
        editor->allowance += variable->value.bytes;
    }
    for (size_t i = 0; i < graph->input_count; i++)
        TD_TRY(td_map_put(&editor->inputs, graph->inputs[i].name, editor, importer->error));
    for (size_t i = 0; i < editor->node_count; i++) {
        td_node_desc *node = &editor->nodes[i];
        for (size_t k = 0; k < node->outputs.count; k++)
            if (*node->outputs.names[k])
                TD_TRY(
                    td_map_put(&editor->producers, node->outputs.names[k], node, importer->error));
    }
    return count_readers(editor, graph);
}

static td_status commit_nodes(td_onnx_editor *editor) {
    size_t count = 0;
    for (size_t i = 0; i < editor->node_count; i++)
        if (editor->nodes[i].op)
            editor->nodes[count++] = editor->nodes[i];
    td_onnx_list nodes = {editor->nodes, count, editor->node_count};
    const td_node_desc *added = editor->added_nodes.items;
    for (size_t i = 0; i < editor->added_nodes.count; i++)
        TD_TRY(td_onnx_append(editor->importer, &nodes, &added[i], sizeof *added));
    editor->graph->nodes = nodes.items;
    editor->graph->node_count = nodes.count;
    return TD_OK;
}

td_status td_editor_commit(td_onnx_editor *editor) {
    td_graph_desc *graph = editor->graph;
    td_variable_desc *variables = td_arena_alloc(editor->importer->arena, editor->variables.count,
                                                 sizeof *variables, editor->importer->error);
    graph->variables = variables;
    if (!variables)
        return TD_RESOURCE_EXHAUSTED;
    graph->variable_count = 0;
    for (size_t i = 0; i < editor->variables.count; i++) {
        const td_onnx_variable *variable = td_editor_variable_at(editor, i);
        if (variable->is_replaced && variable->readers == 0)
            continue;
        variables[graph->variable_count++] = (td_variable_desc){variable->name, variable->value};
        if (variable->mark.name)
            TD_TRY(td_editor_add_mark(editor, variable->mark));
    }
    graph->marks = editor->marks.items;
    graph->mark_count = editor->marks.count;
    return commit_nodes(editor);
}

void td_editor_close(td_onnx_editor *editor) {
    td_map_clear(&editor->variables_by_name);
    td_map_clear(&editor->producers);
    td_map_clear(&editor->inputs);
    td_map_clear(&editor->read);
}

td_status td_editor_set_input(td_onnx_editor *editor, td_node_desc *node, size_t position,
                              const char *name) {
    td_onnx_variable *old = td_editor_variable(editor, td_desc_input(node, position));
    if (old)
        old->readers--;
    const char **names = (const char **)node->inputs.names;
    if (position >= node->inputs.count) {
        names = td_arena_alloc(editor->importer->arena, position + 1, sizeof *names,
                               editor->importer->error);
        if (!names)
            return TD_RESOURCE_EXHAUSTED;
        for (size_t i = 0; i < position; i++)
            names[i] = td_desc_input(node, i);
        node->inputs = (td_operand_names){.names = names, .count = position + 1};
    }
    names[position] = name;
    return count_reader(editor, name);
}

/* A copy in the arena, with room for one more. */
static td_attr *copy_attrs(td_onnx_editor *editor, const td_attr *attrs, size_t *count) {
    *count = 0;
    while (attrs && attrs[*count].name)
        ++*count;
    td_attr *copy =
        td_arena_alloc(editor->importer->arena, *count + 2, sizeof *copy, editor->importer->error);
    for (size_t i = 0; copy && i < *count; i++)
        copy[i] = attrs[i];
    return copy;
}

td_status td_editor_set_attr(td_onnx_editor *editor, td_node_desc *node, td_attr attr) {
    size_t count;
    td_attr *attrs = copy_attrs(editor, node->attrs, &count);
    if (!attrs)
        return TD_RESOURCE_EXHAUSTED;
    const td_attr *old = td_attr_find(attrs, attr.name);
    size_t position = old ? (size_t)(old - attrs) : count;
    attrs[position] = attr;
    node->attrs = attrs;
    return TD_OK;
}

td_status td_editor_emit(td_onnx_editor *editor, const td_node_desc *origin, const char *op,
                         td_strings inputs, const td_attr *attrs, const char **output) {
    td_onnx_importer *importer = editor->importer;
    size_t attr_count;
    const char **names =
        td_arena_alloc(importer->arena, inputs.count + 1, sizeof *names, importer->error);
    *output =
        td_arena_printf(importer->arena, importer->error, "repair#%zu", importer->names_made++);
    attrs = copy_attrs(editor, attrs, &attr_count);
    if (!names || !*output || !attrs)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < inputs.count; i++) {
        names[i] = inputs.items[i];
        TD_TRY(count_reader(editor, names[i]));
    }
    names[inputs.count] = *output;
    td_node_desc added = {.op = op,
                          .name = origin->name,
                          .inputs = {names, .count = inputs.count},
                          .outputs = {names + inputs.count, .count = 1},
                          .attrs = attrs};
    return td_onnx_append(importer, &editor->added_nodes, &added, sizeof added);
}

td_status td_editor_insert(td_onnx_editor *editor, td_node_desc *node, size_t position,
                           const char *op, td_strings inputs, const td_attr *attrs) {
    const char *output;
    TD_TRY(td_editor_emit(editor, node, op, inputs, attrs, &output));
    return td_editor_set_input(editor, node, position, output);
}

td_status td_editor_insert_copy(td_onnx_editor *editor, td_node_desc *node, size_t position) {
    const char *name = td_desc_input(node, position);
    const td_literal *value = &td_editor_variable(editor, name)->value;
    if (value->bytes > editor->allowance)
        return td_editor_add_mark(
            editor,
            (td_mark){name, TD_MARK_LOST, name, "the exporter merged it with too many constants"});
    editor->allowance -= value->bytes;
    return td_editor_insert(editor, node, position, "Constant", (td_strings){0},
                            TD_ATTRS({.name = "value", .type = TD_ATTR_TENSOR, .literal = value}));
}

td_status td_editor_insert_transpose(td_onnx_editor *editor, td_node_desc *node, size_t position,
                                     const td_onnx_variable *original) {
    td_onnx_variable *copy = td_editor_variable(editor, td_desc_input(node, position));
    if (!copy->tensor && !copy->is_replaced)
        TD_TRY(
            td_editor_add_mark(editor, (td_mark){copy->name, TD_MARK_TRANSPOSE, original->name}));
    copy->is_replaced = !copy->tensor;
    return td_editor_insert(editor, node, position, "Transpose", (td_strings){&original->name, 1},
                            NULL);
}

static bool can_add(const td_onnx_editor *editor, const char *name, size_t bytes) {
    return *name && !strchr(name, '@') && !td_editor_defines(editor, name) &&
           bytes <= editor->allowance;
}

td_status td_editor_add_copy(td_onnx_editor *editor, const char *name,
                             const td_onnx_variable *source, td_onnx_variable **added) {
    *added = NULL;
    if (!can_add(editor, name, source->value.bytes))
        return TD_OK;
    editor->allowance -= source->value.bytes;
    TD_TRY(td_editor_add_mark(editor, (td_mark){name, TD_MARK_ADDED, source->name}));
    return add_variable(editor, name, source->value, added);
}

td_status td_editor_add_vector(td_onnx_editor *editor, const char *name, td_dtype dtype,
                               int64_t count, double element, td_onnx_variable **added) {
    *added = NULL;
    size_t size = td_dtype_size(dtype), bytes;
    if (count <= 0 || __builtin_mul_overflow(count, size, &bytes) || !can_add(editor, name, bytes))
        return TD_OK;
    char *data = td_arena_reserve(editor->importer->arena, bytes, editor->importer->error);
    if (!data)
        return TD_RESOURCE_EXHAUSTED;
    editor->importer->budget += bytes;
    for (size_t at = 0; at < bytes; at += size)
        td_convert(data + at, dtype, &element, TD_FLOAT64, 1);
    editor->allowance -= bytes;
    return add_variable(editor, name, (td_literal){TD_DENSE, dtype, TD_SHAPE(count), data, bytes},
                        added);
}

void td_editor_set_kind(td_onnx_variable *variable, td_mark_kind kind) {
    variable->mark = (td_mark){variable->name, kind};
}

td_status td_editor_add_mark(td_onnx_editor *editor, td_mark mark) {
    return td_onnx_append(editor->importer, &editor->marks, &mark, sizeof mark);
}
