/* What in a graph's description depends on whether it is being trained. All that these functions
 * make is in the arena, and refers to the description, which has been loaded before. */
#pragma once

#include "protocol/arena.h"
#include "protocol/graph_desc.h"

/* Turns off every Dropout, and makes every BatchNormalization use its running statistics, in
 * subgraphs and functions too. */
TD_MUST_USE td_status td_desc_for_inference(td_graph_desc *desc, td_arena *arena, td_error *error);

/* If the node is a BatchNormalization in training mode, names both of its new running statistics,
 * and sets the two `updates` that would keep them. Otherwise it leaves everything as it is.
 * `number` makes the names unique. */
TD_MUST_USE td_status td_node_keep_statistics(td_node_desc *node, size_t number, td_arena *arena,
                                              td_update_desc *updates, td_error *error);
