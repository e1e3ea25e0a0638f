/* For expansions of convolutions whose operands are, or become, bytes. */
#pragma once

#include "compute/graph/builder/builder.h"

/* The int32 sums of ConvInteger, channels-first. `node` has a convolution's attributes, and its
 * first two inputs have the shapes of `x` and `w`, which are checked here. The zero points are not:
 * each is NULL, or has one element, or one for each place along its tensor's first axis. */
td_value *td_convolve_bytes(td_builder *builder, const td_node *node, td_value *x, td_value *w,
                            td_value *x_zero, td_value *w_zero);
