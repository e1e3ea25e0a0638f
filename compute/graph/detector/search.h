/* The detector's inner interface, for running many patterns over one graph. A prepared pattern may
 * be shared by any threads. An index lies in its arena, serves one job, and holds until the graph
 * is tidied again. */
#pragma once

#include "compute/graph/detector/pattern.h"

#define TD_OP_SET_WORDS 8

/* A pattern with its lists of ops resolved. */
typedef struct {
    const td_pattern *pattern;
    int node_count, edge_count;
    uint64_t ops[TD_PATTERN_NODES][TD_OP_SET_WORDS]; /* a bit for each op's index */
} td_prepared_pattern;

/* Refuses a pattern that is empty or not connected, or has an edge between nodes of one kind. */
TD_MUST_USE td_status td_pattern_prepare(const td_pattern *pattern, td_prepared_pattern *prepared,
                                         td_error *error);

/* A graph's nodes by op: those of op i are [first[i], first[i + 1]), in the graph's order. */
typedef struct {
    const td_graph *graph;
    td_value *const *variables; /* of a loaded graph: values that a pattern may match too */
    size_t variable_count;
    td_node **nodes;
    size_t *first;
    uint64_t present[TD_OP_SET_WORDS]; /* a bit for each op that has a node */
    /* By node id: whether it is static, filled in when first needed. NULL if any node may match. */
    enum td_eligibility { TD_UNASKED, TD_ELIGIBLE, TD_INELIGIBLE } * eligibility;
} td_node_index;

/* With `static_only`, only static nodes (td_node_is_static) can match. */
TD_MUST_USE td_status td_index_nodes(const td_graph *graph, bool static_only, td_arena *arena,
                                     td_node_index *index, td_error *error);

/* `*exhausted` tells that the budget ran out, and so that there may be more matches. */
TD_MUST_USE td_status td_search(td_job *job, const td_prepared_pattern *prepared,
                                const td_node_index *index, td_arena *arena, td_matches *matches,
                                bool *exhausted);
