#include "compute/autograd/parameters.h"

#include <string.h>

enum { FIRST_STATISTIC = 3 }; /* among BatchNormalization's inputs */

static td_status find_fixed_use(td_job *job, const td_value *value, bool *found);

/* Follows an operand into the node's function or subgraphs. */
static td_status find_nested_use(td_job *job, td_use use, bool *found) {
    const td_node *node = use.node;
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++) {
        const td_graph *graph = td_graph_of(attr);
        if (!graph)
            continue;
        size_t first_capture = node->input_count + graph->first_capture;
        if (td_node_is(node, "Call") && use.position < graph->input_count)
            TD_TRY(find_fixed_use(job, graph->inputs[use.position], found));
        else if (use.position >= first_capture &&
                 use.position < first_capture + graph->capture_count)
            TD_TRY(find_fixed_use(job, graph->captures[use.position - first_capture], found));
    }
    return td_job_poll(job);
}

/* Whether anything reads the value as a running statistic or a size. */
static td_status find_fixed_use(td_job *job, const td_value *value, bool *found) {
    for (size_t i = 0; i < value->use_count && !*found; i++) {
        td_use use = value->uses[i];
        const td_slot *slots = use.node->op->inputs;
        if (use.position < use.node->input_count)
            *found =
                (td_node_is(use.node, "BatchNormalization") && use.position >= FIRST_STATISTIC) ||
                (slots[td_slot_of(slots, use.node->input_count, use.position)].flags & TD_SIZING);
        TD_TRY(find_nested_use(job, use, found));
    }
    return TD_OK;
}

typedef enum { FREE, UPDATED, CHOSEN } standing;

static bool is_dense_float(const td_tensor *value) {
    return value->kind == TD_DENSE && td_dtype_in(value->dtype, TD_FLOATS);
}

static td_status choose_by_default(td_job *job, const td_program *program,
                                   const standing *standings, const char **names, size_t *count) {
    const td_graph *graph = td_program_graph(program);
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_value *variable = graph->variables[i];
        const td_tensor *value =
            td_scope_find(td_program_variables(program), variable->name)->value;
        bool fixed =
            !is_dense_float(value) || value->shape.rank == 0 || standings[variable->id] != FREE;
        TD_TRY(find_fixed_use(job, variable, &fixed));
        if (!fixed)
            names[(*count)++] = variable->name;
    }
    return TD_OK;
}

static td_status choose_by_name(const td_program *program, const char *name, standing *standings,
                                td_error *error) {
    const td_variable *variable = td_scope_find_local(td_program_variables(program), name);
    const td_value *value = td_map_get(&td_program_graph(program)->names, name);
    if (!variable || !value)
        return TD_FAIL(error, TD_NOT_FOUND, "params: the graph has no variable '%s'", name);
    if (!is_dense_float(variable->value))
        return TD_FAIL(error, TD_INVALID_TYPE, "params: '%s' is %s %s, not a dense float", name,
                       td_kind_name(variable->value->kind), td_dtype_name(variable->value->dtype));
    if (standings[value->id] != FREE)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "params: '%s' is %s", name,
                       standings[value->id] == CHOSEN ? "repeated" : "updated by the graph itself");
    standings[value->id] = CHOSEN;
    return TD_OK;
}

td_status td_choose_parameters(td_job *job, const td_program *program, td_strings wanted,
                               td_arena *arena, td_strings *parameters) {
    const td_graph *graph = td_program_graph(program);
    td_error *error = &job->error;
    size_t count = 0;
    standing *standings = td_arena_alloc(arena, graph->value_count, sizeof *standings, error);
    const char **names = td_arena_alloc(arena, graph->variable_count, sizeof *names, error);
    if (!standings || !names)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < graph->update_count; i++)
        standings[graph->updates[i].target->id] = UPDATED;
    if (!wanted.items)
        TD_TRY(choose_by_default(job, program, standings, names, &count));
    for (size_t i = 0; wanted.items && i < wanted.count; i++) {
        TD_TRY(choose_by_name(program, wanted.items[i], standings, error));
        names[count++] = wanted.items[i];
    }
    if (count == 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "there is no parameter to train%s",
                       wanted.items ? "" : "; a variable of rank 0 must be named in 'params'");
    for (size_t i = 0; i < count; i++)
        if (!(names[i] = td_arena_string(arena, names[i], strlen(names[i]), error)))
            return TD_RESOURCE_EXHAUSTED;
    *parameters = (td_strings){names, count};
    return TD_OK;
}
