/* Asks whether the builder's target has a kernel for a node, before the node is emitted. A pass
 * must ask first, since once its handler has emitted anything, it cannot decline the match. */
#pragma once

#include "compute/graph/builder/builder.h"

/* Whether a kernel of the target's own (td_target_own_kernel) would take the node that td_emit_many
 * would make of these. It emits nothing. The inputs are sized, and there is one for each slot. */
bool td_would_support(td_builder *builder, const char *op, const td_attr *attrs,
                      td_value *const *inputs, size_t input_count, size_t output_count);

/* An input for td_would_support, in the place of one that is not emitted yet. */
static inline td_value td_placeholder(td_dtype dtype, td_shape shape) {
    return (td_value){.sized = true, .dtype = dtype, .shape = shape};
}
