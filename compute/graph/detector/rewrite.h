/* Applies a client's replacement to the matches of a pattern in a loaded graph. The result is a
 * description, to be loaded and checked like any other. */
#pragma once

#include "compute/graph/detector/pattern.h"

typedef struct {
    const td_pattern *pattern;
    const char *const *ids; /* of the pattern's nodes */

    /* A name here is a pattern id, which stands for what that matched; or one that these nodes
     * assign or `variables` lists, which is made anew for each match, as "NAME.N" for the lowest N
     * that are free; or else a name of the graph's. An op that is the id of an op node stands for
     * the matched op and, unless the node has attributes of its own, for its attributes. */
    const td_node_desc *nodes;
    size_t node_count;
    const td_variable_desc *variables;
    size_t variable_count;
} td_replacement;

/* Deletes each match's intermediate ops, and its other ops but inputs whose output the replacement
 * assigns. `desc` has only the new variables, and points into the arena and both arguments. */
TD_MUST_USE td_status td_rewrite(td_job *job, const td_loaded_graph *graph,
                                 const td_replacement *replacement, td_arena *arena,
                                 td_graph_desc *desc, size_t *rewritten);
