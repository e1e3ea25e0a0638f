/* What ONNX Runtime's attention ops share. Each ends in MixedAttention
 * (compute/ops/nn/attention.c), with queries of the shape [batch, tokens, hidden], and keys and
 * values of the shape [batch, heads, tokens, width]. Passes fold the transposes and slices that
 * make those into the strides of the attention, so they copy nothing. */
#pragma once

#include "compute/ops/contrib/contrib.h"

enum { TD_BATCH_AXIS, TD_HEAD_AXIS, TD_TOKEN_AXIS, TD_WIDTH_AXIS };

/* The width of each head, if `heads` of them share `hidden`. */
int64_t td_head_width(td_builder *builder, int64_t hidden, int64_t heads);

/* From [batch, tokens, heads * width] to [batch, heads, tokens, width]. */
td_value *td_split_heads(td_builder *builder, td_value *x, int64_t heads);

/* The node's `scale`, as an attribute of Attention. 0 stands for the default. */
td_attr td_scale_attr(const td_node *node);

/* The input at `position`, if present, must be [batch or 1, heads or 1, queries, keys]. */
void td_require_attention_bias(td_builder *builder, const td_node *node, int position,
                               const td_shape *scores);
