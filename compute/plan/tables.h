/* Tables that a graph computes from small constants alone, such as the biases of relative positions
 * or a causal mask. They depend on the plan's shapes, so plans cannot share them as they do the
 * tensors of constants.h. A plan keeps its own, if they are small and take several steps. */
#pragma once

#include "compute/graph/builder/builder.h"

/* Computes such tables and makes them constants, which leaves their nodes to be dropped. False if
 * there is none. Call it within td_build, on a tidy graph. */
bool td_fold_tables(td_builder *builder);

/* Makes a node's output the constant that it was found to be, and takes over that reference. */
void td_make_constant(td_builder *builder, td_value *output, td_tensor *result);
