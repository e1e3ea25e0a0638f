/* Turns a client's description into a loaded graph: copies it, checks each node against its schema,
 * resolves the names and sorts the nodes. Shapes are checked later, by a builder. Runs on the
 * job's thread, and charges the job's account. */
#pragma once

#include "compute/graph/loaded_graph.h"

typedef struct {
    bool trusted;         /* internal ops, and '@' in any name, are allowed */
    td_strings variables; /* names besides those of the description's variables */
} td_load_options;

/* The values of the outermost variables are not copied. Whatever the status, `loaded` is then
 * cleared with td_loaded_root_clear, and must not move until then. */
TD_MUST_USE td_status td_graph_load(td_job *job, const td_graph_desc *desc,
                                    const td_load_options *options, td_loaded_root *loaded);

/* Loads a graph of one standalone node, in which any name may be read. */
TD_MUST_USE td_status td_node_load(td_job *job, const td_node_desc *desc, td_loaded_root *loaded);

void td_loaded_root_clear(td_loaded_root *loaded);
