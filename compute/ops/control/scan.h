/* What Scan shares with SequenceMap. */
#pragma once

#include "compute/graph/graph.h"

/* Refuses a `body` that does not take all the node's inputs, or give all its outputs. */
TD_MUST_USE td_status td_check_body(const td_node *node, td_error *error);
