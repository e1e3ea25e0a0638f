/* The Replay node, which puts off a node's gradients until the graph runs. It is for a node whose
 * rule needs what only a run will tell. replay_backward.c runs it. For td_build. */
#pragma once

#include "compute/graph/builder/builder.h"

/* What a Replay node needs of the node that it stands for. It lives as long as their graph. The
 * Replay node's inputs are the operands and then the seeds, less those that are absent. */
typedef struct {
    /* Empty. The node's attribute `of` refers to it, as Call's does to a function, and run_replay
     * casts it back to the recipe. So it must come first. */
    td_loaded_graph graph;
    td_node node;          /* a copy, which passes leave alone */
    bool *wanted, *sparse; /* by operand; see td_computation */
    bool *present;         /* by operand, and then by seed */
} td_replay_recipe;

/* Each wanted operand gets an unsized gradient. */
void td_emit_replay(td_builder *builder, const td_node *node, const bool *wanted,
                    const bool *sparse, td_value *const *seeds, td_value **gradients);
