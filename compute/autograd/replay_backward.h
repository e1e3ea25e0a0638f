/* Gradients of a node or graph that has already run. It is built again on the tensors that it read,
 * and differentiated; of its own work, only what the gradients need is done a second time. */
#pragma once

#include "compute/graph/builder/builder.h"

/* It borrows everything. */
typedef struct {
    const td_node *node;          /* or else */
    const td_loaded_graph *graph; /* a loaded one, */
    const td_value **results;     /* and which of its values were fetched */
    size_t result_count;          /* of those, or of the node's outputs */

    td_tensor **operands; /* the node's, or the graph's inputs and variables; NULL where absent */
    bool *wanted;         /* whether each needs its gradient */
    size_t operand_count;

    td_tensor *random; /* the state that it ran with, or NULL */
    const char *variant;
    bool optimize;
} td_computation;

static inline const td_value *td_computation_operand(const td_loaded_graph *graph,
                                                     size_t position) {
    return position < graph->ir.input_count ? graph->ir.inputs[position]
                                            : graph->variables[position - graph->ir.input_count];
}

/* `seeds` has the gradient of each result, or NULL. `gradients` gets a reference for each wanted
 * operand that one reaches, and NULL for the rest. */
TD_MUST_USE td_status td_replay_backward(td_job *job, const td_computation *computation,
                                         td_tensor *const *seeds, td_tensor **gradients);

/* For a node whose rule has to wait for what only a run will tell: emits one that does the above
 * when the graph runs. Each wanted operand gets an unsized gradient. */
void td_emit_replay(td_builder *builder, const td_node *node, const bool *wanted,
                    td_value *const *seeds, td_value **gradients);
