/* Mixed precision, if the builder has a `product_dtype`. For float32 products and convolutions:
 *
 *     Op(a, b)  ->  Cast(Op(Cast(a, product_dtype), Cast(b, product_dtype)), float32)
 *
 * It comes after differentiation, so gradients, weights and everything else stay float32. */
#include "compute/graph/detector/pattern.h"

enum { OP, RESULT };

static bool is_float32(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return node->outputs[0]->dtype == TD_FLOAT32;
}

static bool narrow(td_builder *builder, const td_bound *match) {
    const td_node *node = match[OP].node;
    if (builder->product_dtype == TD_NO_DTYPE)
        return false;
    td_value *inputs[TD_MAX_SLOTS];
    for (size_t i = 0; i < node->input_count; i++)
        inputs[i] =
            node->inputs[i] ? td_cast(builder, node->inputs[i], builder->product_dtype) : NULL;
    td_value *result = td_emit(builder, node->op->name, node->attrs, inputs, node->input_count);
    td_value_replace(match[RESULT].value, td_cast(builder, result, TD_FLOAT32));
    return true;
}

static const td_pattern patterns[] = {
    {"mixed precision", TD_FUSE, -100, .handle = narrow,
     .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE,
                       "Product|Convolve|ConvolveTransposed|ConvolveFilterGradient", is_float32},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{OP, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
