#include "compute/graph/loader/load.h"

#include "compute/core/schema.h"
#include "compute/graph/loader/check_names.h"
#include "compute/graph/loader/copy_desc.h"

#include <string.h>

#define MOST_IMPLIED_OUTPUTS 65536

typedef struct {
    td_job *job;
    td_arena *arena;
    td_error *error;
    td_loaded_root *root;
    bool trusted;
    int depth;
} loader;

typedef struct {
    td_value **items;
    size_t count;
} value_list;

/* A graph that is being loaded. */
typedef struct frame {
    td_loaded_graph *graph;
    struct frame *enclosing; /* whose functions it sees */
    bool is_subgraph;        /* it sees the enclosing graph's values too */
    bool is_open;            /* any name may be read */
    td_map functions;
    value_list captured; /* by the node that is being loaded */
} frame;

typedef struct {
    const td_function_desc *desc;
    frame *owner;
    td_loaded_graph *graph;
    bool is_complete;
} function;

/* Points `target` at zeroed items, or returns from the function. */
#define ALLOCATE(l, target, count, size)                                                           \
    do {                                                                                           \
        if (!((target) = td_arena_alloc((l)->arena, count, size, (l)->error)))                     \
            return TD_RESOURCE_EXHAUSTED;                                                          \
    } while (0)

static td_status load_graph(loader *l, frame *f, const td_graph_desc *desc, td_strings variables);

static td_status new_value(loader *l, frame *f, const char *name, td_value **value) {
    ALLOCATE(l, *value, 1, sizeof **value);
    (*value)->id = f->graph->ir.value_count++;
    (*value)->name = name;
    return TD_OK;
}

static td_status define(loader *l, frame *f, const char *name, td_value **value) {
    if (!name[0])
        return TD_FAIL(l->error, TD_INVALID_ARGUMENT, "an input or variable has an empty name");
    if (td_map_get(&f->graph->names, name))
        return TD_FAIL(l->error, TD_INVALID_ARGUMENT, "'%s' is assigned twice", name);
    TD_TRY(new_value(l, f, name, value));
    return td_map_put(&f->graph->names, name, *value, l->error);
}

static td_status resolve(loader *l, frame *f, const char *name, td_value **value) {
    if (f->is_open)
        return new_value(l, f, name, value);
    if ((*value = td_map_get(&f->graph->names, name)))
        return TD_OK;
    if (!f->is_subgraph)
        return TD_FAIL(l->error, TD_INVALID_ARGUMENT,
                       "'%s' is not an input, a variable or the output of any node", name);
    td_value *outer = NULL;
    value_list *captured = &f->enclosing->captured;
    TD_TRY(resolve(l, f->enclosing, name, &outer));
    TD_TRY(td_values_append(&captured->items, &captured->count, outer, l->arena, l->error));
    TD_TRY(define(l, f, name, value));
    return td_values_append(&f->graph->captures, &f->graph->capture_count, *value, l->arena,
                            l->error);
}

static td_status load_nested(loader *l, frame *enclosing, const td_graph_desc *desc,
                             bool is_subgraph, td_loaded_graph **graph) {
    if (l->depth + 1 == TD_MAX_GRAPH_DEPTH)
        return TD_FAIL(l->error, TD_RESOURCE_EXHAUSTED, "graphs nest past the limit of %d",
                       TD_MAX_GRAPH_DEPTH);
    if (desc->update_count > 0)
        return TD_FAIL(l->error, TD_INVALID_ARGUMENT, "only the outermost graph may have updates");
    ALLOCATE(l, *graph, 1, sizeof **graph);
    (*graph)->first_capture = is_subgraph ? enclosing->captured.count : 0;
    frame f = {.graph = *graph, .enclosing = enclosing, .is_subgraph = is_subgraph};
    l->depth++;
    td_status status = load_graph(l, &f, desc, (td_strings){0});
    l->depth--;
    td_map_clear(&(*graph)->names);
    return status;
}

static td_status load_function(loader *l, function *wanted) {
    if (wanted->is_complete)
        return TD_OK;
    if (wanted->graph)
        return TD_FAIL(l->error, TD_INVALID_ARGUMENT, "function '%s' calls itself",
                       wanted->desc->name);
    td_status status = load_nested(l, wanted->owner, wanted->desc->graph, false, &wanted->graph);
    if (status != TD_OK)
        td_error_prepend(l->error, "in function '%s': ", wanted->desc->name);
    wanted->is_complete = true;
    return status;
}

static td_status load_callee(loader *l, const frame *f, td_attr *attr) {
    function *found = NULL;
    for (; f && !found; f = f->enclosing)
        found = td_map_get(&f->functions, attr->string);
    if (!found)
        return TD_FAIL(l->error, TD_NOT_FOUND, "there is no function '%s'", attr->string);
    TD_TRY(load_function(l, found));
    attr->loaded = found->graph;
    return TD_OK;
}

static td_status load_attrs(loader *l, frame *f, td_node *node) {
    td_attr *attrs = NULL;
    TD_TRY(td_attrs_check(node->op, node->desc->attrs, l->arena, &attrs, l->error));
    node->attrs = attrs;
    f->captured = (value_list){0};
    for (td_attr *attr = attrs; attr && attr->name; attr++) {
        td_loaded_graph *graph = NULL;
        if (attr->type == TD_ATTR_GRAPH) {
            TD_TRY(load_nested(l, f, attr->graph, true, &graph));
            attr->loaded = graph;
        } else if (attr->type == TD_ATTR_STRING && strcmp(attr->name, "function") == 0) {
            TD_TRY(load_callee(l, f, attr));
        }
    }
    return TD_OK;
}

static td_status load_inputs(loader *l, frame *f, td_node *node) {
    const td_slot *slots = node->op->inputs;
    td_strings names;
    TD_TRY(td_order_names(slots, "input", node->desc->inputs, l->arena, &names, l->error));
    TD_TRY(load_attrs(l, f, node));
    node->input_count = names.count;
    node->capture_count = f->captured.count;
    ALLOCATE(l, node->inputs, td_node_operand_count(node), sizeof(td_value *));
    for (size_t i = 0; i < node->capture_count; i++)
        node->inputs[names.count + i] = f->captured.items[i];
    for (size_t i = 0; i < names.count; i++) {
        int slot = td_slot_of(slots, names.count, i);
        if (names.items[i][0])
            TD_TRY(resolve(l, f, names.items[i], &node->inputs[i]));
        else if (!(slots[slot].flags & TD_OPTIONAL))
            return td_refuse_missing(node->op, slot, l->error);
    }
    f->graph->draws_random |= td_node_draws_random(node);
    f->graph->has_effects |= td_node_has_effects(node);
    return TD_OK;
}

/* A required output that has no name is still computed. */
static td_status define_outputs(loader *l, frame *f, td_node *node, td_strings names) {
    const td_slot *slots = node->op->outputs;
    ALLOCATE(l, node->outputs, names.count, sizeof(td_value *));
    node->output_count = names.count;
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items && names.items[i][0] ? names.items[i] : NULL;
        unsigned flags = slots[td_slot_of(slots, names.count, i)].flags;
        if (!name && (flags & TD_OPTIONAL) && (names.items || (i > 0 && !(flags & TD_VARIADIC))))
            continue;
        TD_TRY(name && !f->is_open ? define(l, f, name, &node->outputs[i])
                                   : new_value(l, f, name, &node->outputs[i]));
        node->outputs[i]->producer = node;
        node->outputs[i]->position = i;
    }
    return TD_OK;
}

static td_status load_outputs(loader *l, frame *f, td_node *node) {
    td_strings names;
    TD_TRY(td_order_names(node->op->outputs, "output", node->desc->outputs, l->arena, &names,
                          l->error));
    if (node->desc->outputs.count == 0 && node->op->outputs[0].name && !l->trusted) {
        td_error_set(l->error, "the node has no outputs");
        td_list_slots(node->op->outputs, "output", l->error);
        return TD_INVALID_ARGUMENT;
    }
    return define_outputs(l, f, node, names);
}

static td_status blame(loader *l, const td_node *node, td_status status) {
    if (status != TD_OK)
        td_node_blame(node, l->error);
    return status;
}

static td_status check_node(loader *l, const td_node *node) {
    return node->op->check ? blame(l, node, node->op->check(node, l->error)) : TD_OK;
}

static td_status add_node(loader *l, frame *f, const td_node_desc *desc, td_node **node) {
    ALLOCATE(l, *node, 1, sizeof **node);
    const td_op *op = td_op_find(desc->op);
    **node = (td_node){.op = op,
                       .op_index = td_op_index(op),
                       .name = desc->name && desc->name[0] ? desc->name : NULL,
                       .desc = desc,
                       .sort_key = f->graph->ir.node_count};
    return td_graph_append(&f->graph->ir, *node, l->arena, l->error);
}

static td_status load_nodes(loader *l, frame *f, const td_graph_desc *desc) {
    for (size_t i = 0; i < desc->node_count; i++) {
        td_node *node = NULL;
        TD_TRY(add_node(l, f, &desc->nodes[i], &node));
        TD_TRY(blame(l, node, load_outputs(l, f, node)));
        TD_TRY(td_job_poll(l->job));
    }
    for (size_t i = 0; i < desc->node_count; i++) {
        TD_TRY(blame(l, f->graph->ir.nodes[i], load_inputs(l, f, f->graph->ir.nodes[i])));
        TD_TRY(check_node(l, f->graph->ir.nodes[i]));
        TD_TRY(td_job_poll(l->job));
    }
    return TD_OK;
}

static td_status load_updates(loader *l, frame *f, const td_graph_desc *desc) {
    td_loaded_graph *graph = f->graph;
    bool *updated = NULL;
    ALLOCATE(l, updated, desc->update_count ? graph->ir.value_count : 0, sizeof *updated);
    ALLOCATE(l, graph->ir.updates, desc->update_count, sizeof *graph->ir.updates);
    for (; graph->ir.update_count < desc->update_count; graph->ir.update_count++) {
        td_update *update = &graph->ir.updates[graph->ir.update_count];
        update->variable = desc->updates[graph->ir.update_count].variable;
        update->target = td_map_get(&graph->names, update->variable);
        if (!update->target || update->target->producer)
            return TD_FAIL(l->error, TD_INVALID_ARGUMENT,
                           "'%s' is updated, but is not a variable or an input", update->variable);
        if (updated[update->target->id])
            return TD_FAIL(l->error, TD_INVALID_ARGUMENT, "'%s' is updated twice",
                           update->variable);
        updated[update->target->id] = true;
        TD_TRY(resolve(l, f, desc->updates[graph->ir.update_count].value, &update->value));
    }
    return TD_OK;
}

static td_status declare_functions(loader *l, frame *f, const td_graph_desc *desc,
                                   function **functions) {
    ALLOCATE(l, *functions, desc->function_count, sizeof **functions);
    for (size_t i = 0; i < desc->function_count; i++) {
        const char *name = desc->functions[i].name;
        if (td_map_get(&f->functions, name))
            return TD_FAIL(l->error, TD_INVALID_ARGUMENT, "function '%s' is defined twice", name);
        (*functions)[i] = (function){.desc = &desc->functions[i], .owner = f};
        TD_TRY(td_map_put(&f->functions, name, &(*functions)[i], l->error));
    }
    return TD_OK;
}

static td_status load_parts(loader *l, frame *f, const td_graph_desc *desc, td_strings variables) {
    td_loaded_graph *graph = f->graph;
    function *functions = NULL;
    TD_TRY(declare_functions(l, f, desc, &functions));
    ALLOCATE(l, graph->ir.inputs, desc->input_count, sizeof(td_value *));
    ALLOCATE(l, graph->variables, variables.count, sizeof(td_value *));
    ALLOCATE(l, graph->ir.outputs, desc->output_count, sizeof(td_value *));
    graph->ir.input_count = desc->input_count;
    graph->variable_count = variables.count;
    graph->ir.output_count = desc->output_count;
    for (size_t i = 0; i < desc->input_count; i++)
        TD_TRY(define(l, f, desc->inputs[i].name, &graph->ir.inputs[i]));
    for (size_t i = 0; i < variables.count; i++)
        TD_TRY(define(l, f, variables.items[i], &graph->variables[i]));
    TD_TRY(load_nodes(l, f, desc));
    for (size_t i = 0; i < desc->output_count; i++)
        TD_TRY(resolve(l, f, desc->outputs[i].name, &graph->ir.outputs[i]));
    TD_TRY(load_updates(l, f, desc));
    for (size_t i = 0; i < desc->function_count; i++)
        TD_TRY(load_function(l, &functions[i]));
    return td_graph_sort(&graph->ir, l->arena, l->error);
}

static td_status load_graph(loader *l, frame *f, const td_graph_desc *desc, td_strings variables) {
    f->graph->root = l->root;
    f->graph->desc = desc;
    f->graph->names.account = f->functions.account = l->arena->account;
    td_status status = load_parts(l, f, desc, variables);
    td_map_clear(&f->functions);
    return status;
}

static loader start(td_job *job, td_loaded_root *loaded, bool trusted) {
    *loaded = (td_loaded_root){.arena = {.account = job->account}};
    return (loader){.job = job,
                    .arena = &loaded->arena,
                    .error = &job->error,
                    .root = loaded,
                    .trusted = trusted};
}

td_status td_graph_load(td_job *job, const td_graph_desc *desc, const td_load_options *options,
                        td_loaded_root *loaded) {
    loader l = start(job, loaded, options->trusted);
    size_t count = desc->variable_count + options->variables.count;
    const char **names = NULL;
    ALLOCATE(&l, names, count, sizeof(char *));
    for (size_t i = 0; i < count; i++) {
        bool is_described = i < desc->variable_count;
        const char *name = is_described ? desc->variables[i].name
                                        : options->variables.items[i - desc->variable_count];
        if (!options->trusted && is_described && strchr(name, '@'))
            return TD_FAIL(l.error, TD_INVALID_ARGUMENT,
                           "variable '%s': '@' marks gradients and optimizer state", name);
        if (!(names[i] = td_arena_string(l.arena, name, strlen(name), l.error)))
            return TD_RESOURCE_EXHAUSTED;
    }
    const td_graph_desc *copy = NULL;
    TD_TRY(td_copy_graph_desc(job, desc, loaded, &copy));
    TD_TRY(td_check_ops(copy, options->trusted, l.error));
    return load_graph(&l, &(frame){.graph = &loaded->graph}, copy, (td_strings){names, count});
}

/* How many outputs a node has that names none. */
static size_t implied_outputs(const td_node *node) {
    size_t slots = (size_t)td_slot_count(node->op->outputs);
    if (td_variadic_slot(node->op->outputs) < 0)
        return slots;
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (td_graph_of(attr)) { /* Loop's body returns its condition first. */
            size_t count = td_graph_of(attr)->ir.output_count;
            return count - (count > 0 && td_node_is(node, "Loop"));
        }
    int64_t stated = td_attr_int_or(node->attrs, "num_outputs", 0);
    return slots - 1 + (size_t)TD_MIN(TD_MAX(stated, 1), MOST_IMPLIED_OUTPUTS);
}

td_status td_node_load(td_job *job, const td_node_desc *desc, td_loaded_root *loaded) {
    loader l = start(job, loaded, false);
    td_node_desc *copy = NULL;
    ALLOCATE(&l, copy, 1, sizeof *copy);
    TD_TRY(td_copy_node_desc(job, desc, loaded, copy));
    TD_TRY(td_check_ops(&(td_graph_desc){.nodes = copy, .node_count = 1}, false, l.error));
    frame f = {.graph = &loaded->graph, .is_open = true};
    f.graph->root = loaded;
    td_node *node = NULL;
    TD_TRY(add_node(&l, &f, copy, &node));
    node->standalone = true;
    TD_TRY(blame(&l, node, load_inputs(&l, &f, node)));
    if (copy->outputs.count > 0)
        TD_TRY(blame(&l, node, load_outputs(&l, &f, node)));
    else
        TD_TRY(define_outputs(&l, &f, node, (td_strings){.count = implied_outputs(node)}));
    return check_node(&l, node);
}

void td_loaded_root_clear(td_loaded_root *loaded) {
    td_map_clear(&loaded->graph.names);
    td_tensor_refs_release(loaded->tensors);
    td_arena_clear(&loaded->arena);
}
