/* Keeps the float16 values of a graph in float32 between its ops. For td_build. */
#pragma once

#include "compute/graph/builder/builder.h"

/* The `fusion` label of a node that widens a float16 value for the op that reads it. */
#define TD_WIDENING "widen float16"

/* As td_emit_again. A node that computes on float16 does so in float32, on operands that were never
 * rounded. Each output still has the dtype that the graph gives it. */
void td_emit_unrounded(td_builder *builder, const td_node *node, td_value *const *operands,
                       td_value **outputs);
