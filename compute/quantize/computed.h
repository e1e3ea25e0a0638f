/* Weights that a graph computes from stored ones. PyTorch's default exporter leaves many: it
 * reorders a recurrent layer's gates, splits a packed projection, and applies a weight norm, all
 * with nodes. Such a weight is evaluated once and quantized, and what computed it is removed.
 * For the job of the draft. */
#pragma once

#include "compute/quantize/readers.h"

/* What is known of each value of one graph. */
typedef struct {
    td_draft *draft;
    td_draft_graph *graph;
    struct td_value_facts *facts; /* by id, in the draft's arena */
} td_computed_weights;

/* What is computed from a tensor that matches one of `skip` does not count. */
TD_MUST_USE td_status td_find_computed_weights(td_draft *draft, td_draft_graph *graph,
                                               td_strings skip, td_computed_weights *found);

/* If the value may be such a weight, `*tensor` is a new reference to it; otherwise NULL. */
TD_MUST_USE td_status td_evaluate_weight(const td_computed_weights *found, const td_value *value,
                                         td_tensor **tensor);

/* Whether one of the readers multiplies it by a constant, which is done once and in float32. */
bool td_feeds_constant(const td_computed_weights *found, const td_weight_uses *uses);

/* Notes that nothing reads the value any longer. */
void td_note_replaced(const td_computed_weights *found, const td_value *value);

/* Removes the nodes and variables that only the replaced values needed. */
TD_MUST_USE td_status td_remove_computations(const td_computed_weights *found);
