/* Gradients of functions that exporters spell out in several ops.
 *
 * The chain rule can meet an infinite slope, or 0 / 0, inside a function whose own gradient is
 * finite: the root in a standard deviation of equal numbers, or the quotient in atan2(1, 0). Such
 * functions are recognised by their last op, and get PyTorch's gradient. */
#pragma once

#include "compute/graph/builder/builder.h"

#define TD_MOST_PARTIALS 3

/* A term of the gradient of `value`, which is the node's input or comes before that. */
typedef struct {
    td_value *value, *gradient;
} td_partial;

/* Given `dy`, the gradient of the node's first output, fills in some of `partials`. False, with
 * nothing emitted, if the op's own rule applies. */
bool td_composite_gradient(td_builder *builder, const td_node *node, td_value *dy,
                           td_partial partials[TD_MOST_PARTIALS]);
