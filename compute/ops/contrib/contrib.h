/* Shorthands for the expansions of ONNX Runtime's own ops, which it calls contrib ops. They are
 * registered under qualified names, such as com.microsoft.Gelu, and mean what its CPU kernels
 * compute. Like all that takes a builder, these functions fail by not returning. */
#pragma once

#include "compute/ops/common/expansion.h"

static inline bool td_wants_output(const td_node *node, size_t position) {
    return position < node->output_count && node->outputs[position];
}

/* Within an op's braces: `TD_LACKS("k_scale|qk_output")` names inputs and attributes that are not
 * implemented. A node is refused as it is loaded if it has such an input, or such an attribute that
 * is not 0 or "NONE". */
#define TD_LACKS(names) .check = td_refuse_lacking, .details = (names)
TD_MUST_USE td_status td_refuse_lacking(const td_node *node, td_error *error);

/* The inputs at the two positions must both be present, or both absent. */
void td_require_together(td_builder *builder, const td_node *node, int first, int second);

/* The node's attributes, less those in `names`, such as "activation|activation_params". */
const td_attr *td_attrs_without(td_builder *builder, const td_node *node, const char *names);

/* The size of the last axis, which `x` must have. */
int64_t td_last_size(td_builder *builder, const td_value *x);

/* The elements of `x` in order, as many as fill `shape`. It must have enough. */
td_value *td_first_elements(td_builder *builder, td_value *x, td_shape shape);

/* `x` plus the input at `position`, if present: a vector as long as the last axis of `x`. */
td_value *td_add_bias(td_builder *builder, td_value *x, const td_node *node, int position);

/* An image of a node that has the attribute `channels_last`, as [N, C, spatial...]; and back. */
td_value *td_from_node_layout(td_builder *builder, const td_node *node, td_value *x);
td_value *td_to_node_layout(td_builder *builder, const td_node *node, td_value *x);

/* The input at `position` as int64. A run fails and names it unless it is within [low, high]. */
td_value *td_input_in_range(td_builder *builder, const td_node *node, int position, int64_t low,
                            int64_t high);
