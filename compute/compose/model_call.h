/* What a call of a model needs that a call of a plain function does not: checks of its arguments,
 * and care for its variables, marks and random numbers. */
#pragma once

#include "compute/compose/composition.h"

/* These come before and after the copying of the model's nodes. The copy's inputs start out as the
 * call's arguments. */
TD_MUST_USE td_status td_enter_model(td_graph_copy *copy, td_callee *callee);
TD_MUST_USE td_status td_leave_model(const td_graph_copy *copy);

/* These are for each node that is copied from a model, at any depth, and for each of its
 * attributes. The second returns false if the attribute is to be dropped. */
TD_MUST_USE td_status td_adjust_model_node(const td_graph_copy *copy, td_node_desc *node);
bool td_adjust_model_attr(const td_graph_copy *copy, td_attr *attr);

/* Once all calls are copied, adds the model's marks and updates to the composition's. */
TD_MUST_USE td_status td_finish_model(td_composition *composition, const td_callee *callee);
