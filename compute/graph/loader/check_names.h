/* Checks the names in a client's node: its op, and the slots of its operands. For load.c. */
#pragma once

#include "compute/graph/graph.h"

/* Fails with TD_UNSUPPORTED, listing each op that the nodes, or graphs nested in them, use and
 * that is not registered. Internal ops count as registered only if `trusted`. */
TD_MUST_USE td_status td_check_ops(const td_graph_desc *desc, bool trusted, td_error *error);

/* Puts a node's inputs or outputs in schema order, with "" for absent ones, in the arena.
 * `side` is "input" or "output", for errors. */
TD_MUST_USE td_status td_order_names(const td_slot *slots, const char *side, td_operand_names given,
                                     td_arena *arena, td_strings *ordered, td_error *error);
