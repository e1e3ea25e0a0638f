/* Looks into the branches of an If whose condition is not known yet. A branch is emitted into a
 * scratch builder, which is thrown away, so the graph that holds the If gains no node. Call these
 * within td_build. */
#pragma once

#include "compute/graph/builder/builder.h"

/* Emits the branch, and calls `visit` within the scratch builder's td_build, once its outputs are
 * set. What the branch captures keeps its type and its name, and a constant stays one.
 *
 * False if emitting or `visit` failed. That is no error, since it may be the very reason why the
 * branch is not taken. */
bool td_visit_branch(td_builder *builder, const td_node *node, const td_loaded_graph *branch,
                     void (*visit)(td_builder *scratch, void *context), void *context);

/* Sizes each output of the If to which both branches give the same type, so that what reads it can
 * be planned. */
void td_size_by_branches(td_builder *builder, const td_node *node);

/* The graph that a loaded node stands for: a Call's, or the branch that an If takes if `condition`,
 * which may be NULL, is a constant. Otherwise NULL. */
const td_loaded_graph *td_inlined_graph(const td_node *node, const td_value *condition);
