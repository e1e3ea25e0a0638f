/* The pattern detector, and the table of patterns that makes up the passes.
 *
 * A pattern is a small connected graph of op nodes and value nodes, each with a predicate. The
 * detector finds its one-to-one matches in a tidy graph, drops the invalid ones and then those that
 * overlap an earlier one, and only then are handlers called. Patterns are constant data, which any
 * thread may read. */
#pragma once

#include "compute/graph/builder/builder.h"

#define TD_PATTERN_NODES 32
#define TD_PATTERN_EDGES 48

typedef enum {
    /* Recognises what exporters spell out, and absorbs data movement. Runs before a graph is
     * differentiated, and again after, so all that it emits must have a gradient. */
    TD_SIMPLIFY,
    /* Merges steps. Runs last. */
    TD_FUSE,
} td_stage;

typedef enum {
    /* No other match may share it. */
    TD_ROLE_NONE,
    /* Matches may share a node that both declare input or output. Two inputs of one match may bind
     * the same value. */
    TD_ROLE_INPUT,
    TD_ROLE_OUTPUT,
    /* It will be deleted, so a match is invalid if anything outside it uses the node. */
    TD_ROLE_INTERMEDIATE,
} td_role;

typedef struct td_pattern_node {
    enum { TD_NO_NODE, TD_OP_NODE, TD_VALUE_NODE } kind;
    td_role role;
    const char *ops; /* of an op node: "Add" or "Add|Sub"; NULL for any */

    /* Either may be NULL. Their first argument never is. */
    bool (*op_is)(const td_node *node, const struct td_pattern_node *self);
    bool (*value_is)(const td_value *value, const struct td_pattern_node *self);
    const void *details; /* for the predicate */
} td_pattern_node;

/* From a value to an op that reads it, or from an op to a value that it produces, by their places
 * in `nodes`. The two inputs of a commutative op match either way round. */
typedef struct {
    int from, to;
    int port; /* a position among the op's inputs or outputs, or TD_ANY_PORT */
} td_pattern_edge;
#define TD_ANY_PORT (-1)

/* What each of a pattern's nodes is bound to. */
typedef union {
    td_node *node;
    td_value *value;
} td_bound;

typedef struct td_pattern {
    const char *name; /* which graph.explain shows on the steps that it made */
    td_stage stage;

    /* A stage applies all its patterns of the lowest rank until none matches, then those of the
     * next, and so on; within a rank, in the order of their names. */
    int rank;

    td_pattern_node nodes[TD_PATTERN_NODES]; /* up to the first TD_NO_NODE */
    td_pattern_edge edges[TD_PATTERN_EDGES]; /* up to the first whose `from` is its `to` */

    /* A condition on the whole match, or NULL; it is tested before overlaps are dropped. */
    bool (*accept)(const td_bound *match);

    /* Emits the replacement and calls td_value_replace, or returns false having emitted nothing.
     * New nodes take the place of the match's last op. It must make progress, since a stage runs
     * until nothing changes. Uses are as they were before the first handler of this sweep ran. */
    bool (*handle)(td_builder *builder, const td_bound *match);
} td_pattern;

/* In passes, an op node matches only nodes that are static (td_node_is_static).
 *
 *     enum { X, FIRST, MIDDLE, SECOND, Y };
 *     {.name = "double negation", .stage = TD_SIMPLIFY, .handle = drop_both,
 *      .nodes = {[X] = {TD_VALUE_NODE, TD_ROLE_INPUT},
 *                [FIRST] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Neg"},
 *                [MIDDLE] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE},
 *                [SECOND] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Neg"},
 *                [Y] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
 *      .edges = {{X, FIRST, 0}, {FIRST, MIDDLE, 0}, {MIDDLE, SECOND, 0}, {SECOND, Y, 0}}}
 *
 * An op's operands need not all appear in the pattern, but an intermediate op's outputs that are
 * in use must. */
#define TD_REGISTER_PATTERNS(array) TD_REGISTER(td_pattern_tables, array)

int td_pattern_node_count(const td_pattern *pattern);
int td_pattern_edge_count(const td_pattern *pattern);

typedef struct {
    td_bound *bound; /* `count` rows of td_pattern_node_count each, earliest match first */
    size_t count;
    size_t before_overlaps; /* how many matches were valid */
} td_matches;

/* Only reads the graph, and allocates in `arena`. Fails if the pattern is malformed, or if the
 * search passes a budget of steps that grows with the graph. */
TD_MUST_USE td_status td_pattern_match(td_job *job, const td_pattern *pattern,
                                       const td_loaded_graph *graph, td_arena *arena,
                                       td_matches *matches);

/* Whether one of a pattern's nodes could bind that node or value; false for NULL. */
bool td_pattern_accepts_op(const td_pattern_node *wanted, const td_node *node);
bool td_pattern_accepts_value(const td_pattern_node *wanted, const td_value *value);
