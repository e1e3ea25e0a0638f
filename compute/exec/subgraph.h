/* Runs a node's subgraph on tensors, through a plan that is cached for their types. */
#pragma once

#include "compute/core/call.h"
#include "compute/graph/loaded_graph.h"

/* For the `run` of the op that holds `graph`. `inputs` has one for each of the graph's, and
 * `outputs` gets a reference to each of its outputs, on the host, or all NULL. Runs with different
 * `iteration`s draw different random numbers. */
TD_MUST_USE td_status td_subgraph_run(const td_call *call, const td_loaded_graph *graph,
                                      int64_t iteration, td_tensor *const *inputs,
                                      td_tensor **outputs);
