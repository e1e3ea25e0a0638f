/* Gradients of a node or graph that has already run. It is emitted again with the tensors that it
 * read as constants, and differentiated. Only the gradients are evaluated, so of the forward work
 * only what they need is done a second time. Runs on the job's thread. */
#pragma once

#include "compute/graph/builder/builder.h"

/* What ran: either a node or a loaded graph. It borrows everything. */
typedef struct {
    const td_node *node;
    const td_loaded_graph *graph;
    const td_value **results; /* the graph's values that were fetched */
    size_t result_count;      /* of those, or of the node's outputs */

    td_tensor **operands; /* the node's, or the graph's inputs and variables; NULL where absent */
    bool *wanted;         /* whether each needs its gradient */
    size_t operand_count;

    td_tensor *random;   /* the state that it ran with, or NULL */
    const char *variant; /* of kernels, or NULL for the default */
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
