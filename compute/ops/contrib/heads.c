#include "compute/ops/contrib/heads.h"

int64_t td_head_width(td_builder *builder, int64_t hidden, int64_t heads) {
    TD_REQUIRE_SIZES(builder, hidden > 0 && hidden % heads == 0, TD_SIZES(hidden, heads),
                     "the hidden size %" PRId64 " cannot be shared between %" PRId64 " heads",
                     hidden, heads);
    return hidden / heads;
}

td_value *td_split_heads(td_builder *builder, td_value *x, int64_t heads) {
    const int64_t *sizes = x->shape.sizes, width = td_head_width(builder, sizes[2], heads);
    x = td_reshape(builder, x, TD_SHAPE(sizes[0], sizes[1], heads, width));
    return td_move_axis(builder, x, TD_TOKEN_AXIS, TD_HEAD_AXIS);
}

td_attr td_scale_attr(const td_node *node) {
    td_attr scale = TD_FLOAT("scale", td_attr_float(node->attrs, "scale"));
    if (scale.real == 0)
        scale.type = TD_ATTR_ABSENT;
    return scale;
}

void td_require_attention_bias(td_builder *builder, const td_node *node, int position,
                               const td_shape *scores) {
    const td_value *bias = node->inputs[position];
    if (!bias)
        return;
    td_require_rank(builder, node, position, 4);
    td_shape shape = *scores;
    for (int axis = TD_BATCH_AXIS; axis <= TD_HEAD_AXIS; axis++)
        if (bias->shape.sizes[axis] == 1)
            shape.sizes[axis] = 1;
    td_require_shape(builder, node, position, shape);
}
