#include "compute/graph/detector/rewrite.h"

typedef struct {
    const td_loaded_graph *graph;
    const td_replacement *replacement;
    td_arena *arena;
    td_error *error;
    td_map ids;    /* to a place in the replacement's `ids` */
    td_map locals; /* the names that each match gets anew, to a place for the current match's */
    const td_bound *match;
    size_t suffix;
} rewriter;

static int id_of(const rewriter *r, const char *name) {
    const char *const *id = td_map_get(&r->ids, name);
    return id ? (int)(id - r->replacement->ids) : -1;
}

static bool is_op(const rewriter *r, int id) {
    return r->replacement->pattern->nodes[id].kind == TD_OP_NODE;
}

typedef struct {
    const char *written, *current;
} local;

static td_status declare_local(rewriter *r, const char *name) {
    if (!name[0] || id_of(r, name) >= 0 || td_map_get(&r->locals, name))
        return TD_OK;
    local *made = td_arena_copy(r->arena, &(local){name}, 1, sizeof *made, r->error);
    return made ? td_map_put(&r->locals, name, made, r->error) : TD_RESOURCE_EXHAUSTED;
}

static td_status index_names(rewriter *r) {
    const td_replacement *replacement = r->replacement;
    for (int id = 0; id < td_pattern_node_count(replacement->pattern); id++)
        TD_TRY(td_map_put(&r->ids, replacement->ids[id], (void *)&replacement->ids[id], r->error));
    for (size_t i = 0; i < replacement->variable_count; i++) {
        const char *name = replacement->variables[i].name;
        if (!name[0] || id_of(r, name) >= 0)
            return TD_FAIL(r->error, TD_INVALID_ARGUMENT,
                           "a new variable cannot be called '%s': that is empty, or a pattern id",
                           name);
        TD_TRY(declare_local(r, name));
    }
    for (size_t i = 0; i < replacement->node_count; i++)
        for (size_t k = 0; k < replacement->nodes[i].outputs.count; k++)
            TD_TRY(declare_local(r, replacement->nodes[i].outputs.names[k]));
    return TD_OK;
}

/* Gives all local names the next suffix with which none of them is in the graph. */
static td_status rename_locals(rewriter *r) {
    for (bool clashes = true; clashes; r->suffix++) {
        clashes = false;
        local *name = NULL;
        for (size_t at = 0; !clashes && (name = td_map_next(&r->locals, &at));) {
            name->current = td_arena_printf(r->arena, r->error, "%s.%zu", name->written, r->suffix);
            if (!name->current)
                return TD_RESOURCE_EXHAUSTED;
            clashes = td_map_get(&r->graph->names, name->current) != NULL;
        }
    }
    return TD_OK;
}

static td_status translate(const rewriter *r, td_operand_names *operands) {
    const char **names =
        td_arena_copy(r->arena, operands->names, operands->count, sizeof(char *), r->error);
    if (!(operands->names = names))
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < operands->count; i++) {
        int id = id_of(r, names[i]);
        const local *name = td_map_get(&r->locals, names[i]);
        if (id >= 0 && (is_op(r, id) || !r->match[id].value->name))
            return TD_FAIL(r->error, TD_INVALID_ARGUMENT,
                           "the replacement uses '%s' as a value, but it matched none with a name",
                           names[i]);
        names[i] = id >= 0 ? r->match[id].value->name : name ? name->current : names[i];
    }
    return TD_OK;
}

static td_status instantiate(const rewriter *r, td_node_desc *node) {
    int id = id_of(r, node->op);
    if (id >= 0 && is_op(r, id)) {
        const td_node_desc *matched = r->match[id].node->desc;
        node->op = matched->op;
        node->attrs = node->attrs && node->attrs->name ? node->attrs : matched->attrs;
    }
    if (node->name &&
        !(node->name = td_arena_printf(r->arena, r->error, "%s.%zu", node->name, r->suffix - 1)))
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(translate(r, &node->inputs));
    return translate(r, &node->outputs);
}

static void mark_deleted(const rewriter *r, bool *deleted) {
    const td_replacement *replacement = r->replacement;
    const td_node *reassigned[TD_PATTERN_NODES] = {0};
    for (size_t i = 0; i < replacement->node_count; i++)
        for (size_t k = 0; k < replacement->nodes[i].outputs.count; k++) {
            int id = id_of(r, replacement->nodes[i].outputs.names[k]);
            if (id >= 0 && !is_op(r, id))
                reassigned[id] = r->match[id].value->producer;
        }
    int count = td_pattern_node_count(replacement->pattern);
    for (int id = 0; id < count; id++) {
        td_role role = replacement->pattern->nodes[id].role;
        bool goes = role == TD_ROLE_INTERMEDIATE;
        for (int value = 0; value < count; value++)
            goes |= role != TD_ROLE_INPUT && reassigned[value] == r->match[id].node;
        if (goes && is_op(r, id))
            deleted[r->match[id].node->desc - r->graph->desc->nodes] = true;
    }
}

static td_status rewrite_matches(td_job *job, rewriter *r, const td_matches *matches,
                                 td_graph_desc *desc) {
    const td_replacement *replacement = r->replacement;
    const td_graph_desc *old = r->graph->desc;
    size_t added = matches->count * replacement->node_count;
    if (added > TD_MAX_GRAPH_NODES)
        return TD_FAIL(r->error, TD_RESOURCE_EXHAUSTED, "the graph is past the limit of %d nodes",
                       TD_MAX_GRAPH_NODES);
    bool *deleted = td_arena_alloc(r->arena, old->node_count, sizeof *deleted, r->error);
    td_node_desc *nodes =
        td_arena_alloc(r->arena, old->node_count + added, sizeof *nodes, r->error);
    td_variable_desc *variables = td_arena_alloc(
        r->arena, matches->count * replacement->variable_count, sizeof *variables, r->error);
    if (!deleted || !nodes || !variables)
        return TD_RESOURCE_EXHAUSTED;
    *desc = *old;
    desc->nodes = nodes;
    desc->variables = variables;
    size_t width = (size_t)td_pattern_node_count(replacement->pattern);
    for (size_t i = 0; i < matches->count; i++) {
        r->match = matches->bound + (i * width);
        mark_deleted(r, deleted);
    }
    desc->node_count = 0;
    for (size_t i = 0; i < old->node_count; i++)
        if (!deleted[i])
            nodes[desc->node_count++] = old->nodes[i];
    for (size_t i = 0; i < matches->count; i++) {
        r->match = matches->bound + (i * width);
        TD_TRY(td_job_poll(job));
        TD_TRY(rename_locals(r));
        for (size_t k = 0; k < replacement->node_count; k++) {
            nodes[desc->node_count] = replacement->nodes[k];
            TD_TRY(instantiate(r, &nodes[desc->node_count++]));
        }
        for (size_t k = 0; k < replacement->variable_count; k++) {
            const local *name = td_map_get(&r->locals, replacement->variables[k].name);
            variables[desc->variable_count++] =
                (td_variable_desc){name->current, replacement->variables[k].value};
        }
    }
    return TD_OK;
}

td_status td_rewrite(td_job *job, const td_loaded_graph *graph, const td_replacement *replacement,
                     td_arena *arena, td_graph_desc *desc, size_t *rewritten) {
    td_matches matches;
    TD_TRY(td_pattern_match(job, replacement->pattern, graph, arena, &matches));
    *rewritten = matches.count;
    rewriter r = {graph,
                  replacement,
                  arena,
                  &job->error,
                  {.account = job->account},
                  {.account = job->account}};
    td_status status = index_names(&r);
    if (status == TD_OK)
        status = rewrite_matches(job, &r, &matches, desc);
    td_map_clear(&r.ids);
    td_map_clear(&r.locals);
    return status;
}
