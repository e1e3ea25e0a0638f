#include "compute/ops/contrib/heads.h"

int64_t td_head_width(td_builder *builder, int64_t hidden, int64_t heads) {
    TD_REQUIRE_SIZES(builder, hidden > 0 && hidden % heads == 0, TD_SIZES(hidden, heads),
                     "the hidden size %" PRId64 " cannot be shared between %" PRId64 " heads",
                     hidden, heads);
    return hidden / heads;
}

/* Swaps the axes of heads and tokens. A decoder's single token needs only a view. */
static td_value *swap_middle_axes(td_builder *builder, td_value *x) {
    const int64_t *sizes = x->shape.sizes;
    if (sizes[1] == 1 || sizes[2] == 1)
        return td_reshape(builder, x, TD_SHAPE(sizes[0], sizes[2], sizes[1], sizes[3]));
    return td_move_axis(builder, x, 1, 2);
}

td_value *td_split_heads(td_builder *builder, td_value *x, int64_t heads) {
    const int64_t *sizes = x->shape.sizes, width = td_head_width(builder, sizes[2], heads);
    return swap_middle_axes(builder,
                            td_reshape(builder, x, TD_SHAPE(sizes[0], sizes[1], heads, width)));
}

td_value *td_merge_heads(td_builder *builder, td_value *x) {
    x = swap_middle_axes(builder, x);
    const int64_t *sizes = x->shape.sizes;
    return td_reshape(builder, x, TD_SHAPE(sizes[0], sizes[1], sizes[2] * sizes[3]));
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
