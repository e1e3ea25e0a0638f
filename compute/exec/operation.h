/* An operation is a client's single op, checked once, for td_node_run (eager.h) to run any number
 * of times. It never changes and is counted by reference, so any thread may use it. */
#pragma once

#include "compute/exec/eager.h"

typedef struct td_operation td_operation;

/* Checks a client's node against its op's schema, and runs nothing. The result is a loaded node,
 * whose operands are values that have only a name; names need not be distinct. Where `desc` lists
 * no outputs, the node gets a nameless one for each required slot; a variadic slot gets as many as
 * a subgraph returns or `num_outputs` says, else one. It copies what it needs of `desc`. */
TD_MUST_USE td_status td_operation_create(td_job *job, const td_node_desc *desc,
                                          td_operation **operation);

td_operation *td_operation_retain(td_operation *operation);
void td_operation_release(td_operation *operation);
const td_node *td_operation_node(const td_operation *operation);
