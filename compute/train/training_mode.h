/* What in a graph's description depends on whether it is being trained. All that these functions
 * make is in the arena, and refers to the description, which has been loaded before. */
#pragma once

#include "protocol/base/arena.h"
#include "protocol/base/map.h"
#include "protocol/graph_desc.h"

/* Puts each node whose attribute `trains` is set into training mode, and gives each Constant its
 * `training_float`, in subgraphs and functions too. */
TD_MUST_USE td_status td_desc_for_training(td_graph_desc *desc, td_arena *arena, td_error *error);

/* Turns off every Dropout, and makes every BatchNormalization use its running statistics, in
 * subgraphs and functions too. `trains` stays, so the result can be trained again. */
TD_MUST_USE td_status td_desc_for_inference(td_graph_desc *desc, td_arena *arena, td_error *error);

/* If the node is a BatchNormalization in training mode, names its new running statistics, and
 * records in `newest` the name of the new value under that of each statistic. Call it on a graph's
 * nodes in order: one that `trains` continues from what an earlier one made of its statistics, as
 * a layer that is called twice does. `number` makes the names unique. */
TD_MUST_USE td_status td_node_keep_statistics(td_node_desc *node, size_t number, td_arena *arena,
                                              td_map *newest, td_error *error);
