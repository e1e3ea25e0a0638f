/* Gradients of a node or graph that has already run. It is emitted again with the tensors that it
 * read as constants, and differentiated. Only the gradients are evaluated, so of the forward work
 * only what they need is done a second time. Runs on the job's thread. */
#pragma once

#include "compute/autograd/backward_rule.h"

static inline const td_value *td_computation_operand(const td_loaded_graph *graph,
                                                     size_t position) {
    return position < graph->ir.input_count ? graph->ir.inputs[position]
                                            : graph->variables[position - graph->ir.input_count];
}

/* `seeds` has the gradient of each result, or NULL. `gradients` gets a reference for each wanted
 * operand that one reaches, and NULL for the rest. */
TD_MUST_USE td_status td_replay_backward(td_job *job, const td_computation *computation,
                                         td_tensor *const *seeds, td_tensor **gradients);
