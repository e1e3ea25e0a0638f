/* For the passes that fuse quantized graphs: what lies under a dequantized value. */
#pragma once

#include "compute/ops/quantized/integer_product.h"

/* Whether the node is that op, Quantize or Dequantize, between float32 and bytes, with one scale
 * and zero point for the whole tensor. Accepts NULL. */
bool td_is_per_tensor(const td_node *node, const char *op);

/* The same, for constants with a positive and normal scale; if so, it gives their grid. */
bool td_has_fixed_grid(const td_node *node, const char *op, td_grid *grid);

/* The per-tensor Dequantize that a value comes from, directly or through ops that could as well
 * have worked on its bytes, such as a Transpose. NULL if there is none. */
const td_node *td_dequantize_under(const td_builder *builder, const td_value *value);

/* For a value that has one: emits those ops on the bytes, and returns their result. */
td_value *td_bytes_under(td_builder *builder, const td_value *value);
