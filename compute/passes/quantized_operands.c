#include "compute/passes/quantized_operands.h"

#include "compute/ops/quantized/quantize.h"

#include <math.h>

#define MOST_MOVES 8

bool td_is_per_tensor(const td_node *node, const char *op) {
    if (!node || !td_node_is(node, op) || !td_node_is_static(node))
        return false;
    const td_value *scale = node->inputs[TD_QUANTIZE_SCALE], *zero = node->inputs[TD_QUANTIZE_ZERO];
    return scale->dtype == TD_FLOAT32 && td_dtype_in(zero->dtype, TD_BYTES) &&
           td_shape_count(&scale->shape) == 1 && td_shape_count(&zero->shape) == 1 &&
           td_shape_equal(&node->inputs[TD_QUANTIZE_X]->shape, &node->outputs[0]->shape);
}

bool td_has_fixed_grid(const td_node *node, const char *op, td_grid *grid) {
    double scale, zero;
    if (!td_is_per_tensor(node, op) || !td_is_scalar(node->inputs[TD_QUANTIZE_SCALE], &scale) ||
        !td_is_scalar(node->inputs[TD_QUANTIZE_ZERO], &zero))
        return false;
    const float least = node->inputs[TD_QUANTIZE_ZERO]->dtype == TD_INT8 ? INT8_MIN : 0;
    *grid = (td_grid){(float)scale, (float)zero, least, least + UINT8_MAX};
    if (td_node_is(node, "Quantize")) {
        grid->low = (float)td_attr_float(node->attrs, "low");
        grid->high = (float)td_attr_float(node->attrs, "high");
    }
    return scale > 0 && isnormal(grid->scale) && isnormal(grid->scale * 256) &&
           isnormal(1 / grid->scale);
}

static bool only_moves(const td_node *node) {
    return td_node_is(node, "View") || td_node_is(node, "Transpose") ||
           td_node_is(node, "StridedRead");
}

/* A window of padding alone gives minus infinity, which no byte stands for. */
static bool is_byte_pool(const td_builder *builder, const td_node *node) {
    if (!td_node_is(node, "WindowMax") ||
        !td_target_has_kernel(&builder->target, "WindowMax", TD_UINT8))
        return false;
    const td_window window = td_window_of(node->attrs);
    return td_window_is_never_empty(&window);
}

const td_node *td_dequantize_under(const td_builder *builder, const td_value *value) {
    bool needs_order = false; /* the bytes must be ordered as their reals are */
    for (int moves = 0; moves <= MOST_MOVES; moves++) {
        const td_node *node = value->producer;
        td_grid grid;
        if (td_is_per_tensor(node, "Dequantize"))
            return !needs_order || td_has_fixed_grid(node, "Dequantize", &grid) ? node : NULL;
        if (!node || !td_node_is_static(node) || !(only_moves(node) || is_byte_pool(builder, node)))
            return NULL;
        needs_order |= !only_moves(node);
        value = node->inputs[0];
    }
    return NULL;
}

td_value *td_bytes_under(td_builder *builder, const td_value *value) {
    const td_node *node = value->producer;
    if (td_node_is(node, "Dequantize"))
        return node->inputs[TD_QUANTIZE_X];
    return TD_OP_WITH(builder, node->op->name, node->attrs,
                      td_bytes_under(builder, node->inputs[0]));
}
