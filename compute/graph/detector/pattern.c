/* Prepares patterns and graphs for the search in search.c. */
#include "compute/core/schema.h"
#include "compute/graph/detector/search.h"

#include <assert.h>
#include <string.h>

int td_pattern_node_count(const td_pattern *pattern) {
    int count = 0;
    while (count < TD_PATTERN_NODES && pattern->nodes[count].kind != TD_NO_NODE)
        count++;
    return count;
}

int td_pattern_edge_count(const td_pattern *pattern) {
    int count = 0;
    while (count < TD_PATTERN_EDGES && pattern->edges[count].from != pattern->edges[count].to)
        count++;
    return count;
}

bool td_pattern_accepts_op(const td_pattern_node *wanted, const td_node *node) {
    return node && wanted->kind == TD_OP_NODE &&
           (!wanted->ops || td_is_one_of(node->op->name, wanted->ops)) &&
           (!wanted->op_is || wanted->op_is(node, wanted));
}

bool td_pattern_accepts_value(const td_pattern_node *wanted, const td_value *value) {
    return value && wanted->kind == TD_VALUE_NODE &&
           (!wanted->value_is || wanted->value_is(value, wanted));
}

static td_status check_edges(const td_prepared_pattern *prepared, td_error *error) {
    const td_pattern *pattern = prepared->pattern;
    for (int i = 0; i < prepared->edge_count; i++) {
        td_pattern_edge edge = pattern->edges[i];
        if (TD_MIN(edge.from, edge.to) < 0 || TD_MAX(edge.from, edge.to) >= prepared->node_count ||
            pattern->nodes[edge.from].kind == pattern->nodes[edge.to].kind)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "edge %d of the pattern must join an op and a value", i);
    }
    uint64_t reached = 1; /* a bit for each node that is connected to the first */
    for (int round = 0; round < prepared->node_count; round++)
        for (int i = 0; i < prepared->edge_count; i++) {
            uint64_t ends =
                ((uint64_t)1 << pattern->edges[i].from) | ((uint64_t)1 << pattern->edges[i].to);
            if (reached & ends)
                reached |= ends;
        }
    if (__builtin_popcountll(reached) != prepared->node_count)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "a pattern must have a node, and its edges must connect all of them");
    return TD_OK;
}

/* Turns "Add|Sub" into a set of op indices. NULL is every op, and an unknown name is none. */
static void resolve_ops(const char *names, uint64_t *set) {
    if (!names)
        memset(set, 0xFF, TD_OP_SET_WORDS * sizeof *set);
    while (names && *names) {
        char name[64] = {0};
        size_t length = strcspn(names, "|");
        memcpy(name, names, TD_MIN(length, sizeof name - 1));
        const td_op *op = td_op_find(name);
        if (op)
            set[td_op_index(op) / 64] |= (uint64_t)1 << (td_op_index(op) % 64);
        names += length + (names[length] == '|');
    }
}

td_status td_pattern_prepare(const td_pattern *pattern, td_prepared_pattern *prepared,
                             td_error *error) {
    *prepared = (td_prepared_pattern){.pattern = pattern,
                                      .node_count = td_pattern_node_count(pattern),
                                      .edge_count = td_pattern_edge_count(pattern)};
    for (int i = 0; i < prepared->node_count; i++)
        resolve_ops(pattern->nodes[i].ops, prepared->ops[i]);
    return check_edges(prepared, error);
}

td_status td_index_nodes(const td_graph *graph, bool static_only, td_arena *arena,
                         td_node_index *index, td_error *error) {
    size_t op_count = 0;
    td_op_list(&op_count);
    assert(op_count <= (size_t)64 * TD_OP_SET_WORDS);
    *index = (td_node_index){.graph = graph};
    if (static_only)
        index->eligibility =
            td_arena_alloc(arena, graph->node_count, sizeof *index->eligibility, error);
    index->nodes = td_arena_alloc(arena, graph->node_count, sizeof(td_node *), error);
    index->first = td_arena_alloc(arena, op_count + 2, sizeof(size_t), error);
    if (!index->nodes || !index->first || (static_only && !index->eligibility))
        return TD_RESOURCE_EXHAUSTED;

    /* A counting sort. Counts go two places up, so that their running sums leave each op's start
     * one place up. Placing the op's nodes moves that on to its end, which is the next op's start.
     */
    for (size_t i = 0; i < graph->node_count; i++) {
        size_t op = graph->nodes[i]->op_index;
        index->first[op + 2]++;
        index->present[op / 64] |= (uint64_t)1 << (op % 64);
    }
    for (size_t op = 0; op < op_count; op++)
        index->first[op + 2] += index->first[op + 1];
    for (size_t i = 0; i < graph->node_count; i++)
        index->nodes[index->first[graph->nodes[i]->op_index + 1]++] = graph->nodes[i];
    return TD_OK;
}
