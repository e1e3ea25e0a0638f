/* Deep copies of descriptions, for load.c. */
#pragma once

#include "compute/graph/loaded_graph.h"

/* Copies into `loaded`'s arena. Each tensor attribute gets its `loaded` tensor, which the literal
 * then points into. The outermost graph's variables are left out, and a nested graph's become
 * Constant nodes. Refuses a graph past the limits on size and depth. */
TD_MUST_USE td_status td_copy_graph_desc(td_job *job, const td_graph_desc *desc,
                                         td_loaded_root *loaded, const td_graph_desc **copy);
TD_MUST_USE td_status td_copy_node_desc(td_job *job, const td_node_desc *desc,
                                        td_loaded_root *loaded, td_node_desc *copy);
