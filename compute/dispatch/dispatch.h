/* Runs one node at once, with no plan: checks its operands, sizes its outputs, picks a kernel and
 * calls it. Eager ops and a plan's derived constants are computed this way. It never expands an op,
 * for which see compute/exec/eager.h. Called on the job. */
#pragma once

#include "compute/core/target.h"
#include "compute/graph/graph.h"

/* `operands` are borrowed: the node's inputs, NULL where absent, and then its captures. They may be
 * in any format and placement. `random` is the key for an op that runs subgraphs, or NULL.
 * `outputs`, all NULL before, gets a reference for each output that the node has, or none. */
TD_MUST_USE td_status td_dispatch(td_job *job, const td_target *target, const td_node *node,
                                  td_tensor *const *operands, td_tensor *random,
                                  td_tensor **outputs);

/* Whether that operand must be on the target's device before the node is computed. */
bool td_operand_goes_to_device(const td_target *target, const td_node *node, size_t position);

/* Gives the first output the ragged offsets that it takes from the inputs, if any. td_dispatch has
 * done so already. The call's `outputs` are references, and this may exchange the first. */
TD_MUST_USE td_status td_pass_offsets_on(td_call *call);

/* The call for a node, before a kernel's state and workspace are added. */
static inline td_call td_call_of(td_job *job, const td_node *node, td_tensor *const *inputs,
                                 td_tensor **outputs) {
    return (td_call){.op = node->op,
                     .attrs = node->attrs,
                     .job = job,
                     .error = &job->error,
                     .inputs = inputs,
                     .outputs = outputs,
                     .input_count = node->input_count,
                     .output_count = node->output_count,
                     .capture_count = node->capture_count,
                     .node = node};
}
