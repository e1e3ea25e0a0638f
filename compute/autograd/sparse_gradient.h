/* Gradients that cost only as much as what was read.
 *
 * Each trip of a loop often reads one part of a large value: a bag's rows, or a step of a series. A
 * dense gradient for each trip would take time in the square of the trips. So the gradient of such
 * a value "stays sparse": it is an unsized value whose tensor has the gradient's elements in any
 * shape, and may be row-sparse in that shape. For x[:, t] of a [batch, time, width], it is `batch`
 * rows of a [batch * time, width]. For td_build. */
#pragma once

#include "compute/graph/builder/builder.h"

/* The gradient of the first input of a static Gather or slice, given `dy`, as a FromRows node. NULL
 * for any other node. */
td_value *td_gradient_of_part(td_builder *builder, const td_node *node, td_value *dy);

/* The sum of two gradients that stay sparse. `earlier` may be NULL. */
td_value *td_add_sparsely(td_builder *builder, td_value *earlier, td_value *term);
