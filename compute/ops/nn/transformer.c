/* RotaryEmbedding and the gated linear units, which expand into plain ops. */
#include "compute/ops/common/expansion.h"

enum { X, COS_CACHE, SIN_CACHE, POSITION_IDS };

/* X as [batch, heads, length, width] if it has rank 4, else as [batch, length, heads, width]. */
static td_value *split_heads(td_builder *builder, const td_node *node) {
    td_value *x = node->inputs[X];
    const int64_t *sizes = x->shape.sizes;
    if (x->shape.rank == 4)
        return x;
    TD_REQUIRE(builder, x->shape.rank == 3, "X has rank %d and needs rank 3 or 4", x->shape.rank);
    int64_t heads = td_attr_int(node->attrs, "num_heads");
    TD_REQUIRE(builder, heads > 0, "an X of rank 3 needs num_heads");
    TD_REQUIRE_SIZES(builder, sizes[2] % heads == 0, TD_SIZES(sizes[2], heads),
                     "the hidden size %" PRId64 " cannot be shared between %" PRId64 " heads",
                     sizes[2], heads);
    return td_reshape(builder, x, TD_SHAPE(sizes[0], sizes[1], heads, sizes[2] / heads));
}

/* A cache's entry for each position, as [batch or 1, length, pairs]. */
static td_value *look_up(td_builder *builder, const td_node *node, int cache, int64_t length,
                         int64_t pairs) {
    td_value *values = node->inputs[cache], *ids = node->inputs[POSITION_IDS];
    int64_t batch = node->inputs[X]->shape.sizes[0];
    const td_value *with_batch_axis = ids ? ids : values;
    if (with_batch_axis->shape.sizes[0] == 1)
        batch = 1;
    if (!ids) {
        td_require_shape(builder, node, cache, TD_SHAPE(batch, length, pairs));
        return values;
    }
    td_require_shape(builder, node, POSITION_IDS, TD_SHAPE(batch, length));
    td_require_shape(builder, node, cache, TD_SHAPE(values->shape.sizes[0], pairs));
    return TD_OP(builder, "Gather", values, ids);
}

static void expand_rotary_embedding(td_builder *builder, const td_node *node, td_value **outputs) {
    td_dtype dtype = node->inputs[X]->dtype, working = td_working_dtype(dtype);
    td_value *x = td_cast(builder, split_heads(builder, node), working);
    const int64_t *sizes = x->shape.sizes;
    int length_axis = node->inputs[X]->shape.rank == 4 ? 2 : 1;
    int64_t width = td_attr_int(node->attrs, "rotary_embedding_dim");
    width = width > 0 ? width : sizes[3];
    TD_REQUIRE_SIZES(builder, width <= sizes[3] && width % 2 == 0, TD_SIZES(width, sizes[3]),
                     "%" PRId64 " elements of a head of %" PRId64 " cannot be rotated in pairs",
                     width, sizes[3]);

    /* The two elements of a pair lie along an axis of their own, before or after that of pairs. */
    bool interleaved = td_attr_int(node->attrs, "interleaved");
    int within = interleaved ? 4 : 3, across = interleaved ? 3 : 4;
    td_shape paired = TD_SHAPE(sizes[0], sizes[1], sizes[2], 2, 2);
    paired.sizes[across] = width / 2;
    td_value *factors[2];
    for (int i = 0; i < 2; i++) {
        td_value *entries = look_up(builder, node, COS_CACHE + i, sizes[length_axis], width / 2);
        td_shape shape = TD_SHAPE(entries->shape.sizes[0], 1, 1, 1, 1);
        shape.sizes[length_axis] = sizes[length_axis];
        shape.sizes[across] = width / 2;
        factors[i] = td_cast(builder, td_reshape(builder, entries, shape), working);
    }

    td_value *pairs = td_reshape(builder, td_slice(builder, x, 3, 0, width), paired);
    td_value *u = td_slice(builder, pairs, within, 0, 1),
             *v = td_slice(builder, pairs, within, 1, 2);
    td_value *cosine = factors[0], *sine = factors[1];
    td_value *rotated[] = {
        TD_OP(builder, "Sub", TD_OP(builder, "Mul", u, cosine), TD_OP(builder, "Mul", v, sine)),
        TD_OP(builder, "Add", TD_OP(builder, "Mul", u, sine), TD_OP(builder, "Mul", v, cosine)),
    };
    td_value *y = td_reshape(builder, td_concat(builder, within, rotated, 2),
                             TD_SHAPE(sizes[0], sizes[1], sizes[2], width));
    if (width < sizes[3])
        y = td_concat(builder, 3, TD_VALUES(y, td_slice(builder, x, 3, width, sizes[3])));
    outputs[0] = td_cast(builder, td_reshape(builder, y, node->inputs[X]->shape), dtype);
}

/* `details` is the gate's activation, which has the op's attributes. */
static void expand_gated(td_builder *builder, const td_node *node, td_value **outputs) {
    td_require_shape(builder, node, 1, node->inputs[0]->shape);
    td_dtype dtype = node->inputs[0]->dtype, working = td_working_dtype(dtype);
    td_value *gate = TD_OP_WITH(builder, node->op->details, node->attrs,
                                td_cast(builder, node->inputs[0], working));
    td_value *y = TD_OP(builder, "Mul", gate, td_cast(builder, node->inputs[1], working));
    outputs[0] = td_cast(builder, y, dtype);
}

static const td_op ops[] = {
    {"RotaryEmbedding",
     .inputs = {{"X", TD_FLOATS},
                {"cos_cache", TD_FLOATS, TD_SAME_DTYPE},
                {"sin_cache", TD_FLOATS, TD_SAME_DTYPE},
                {"position_ids", TD_INDICES, TD_OPTIONAL}},
     .outputs = {{"Y"}},
     .attrs = {{TD_INT("interleaved", 0), .range = TD_FLAG},
               {TD_OPTIONAL_ATTR("num_heads", TD_ATTR_INT), TD_NOT_NEGATIVE},
               {TD_INT("rotary_embedding_dim", 0), .range = TD_NOT_NEGATIVE}},
     .expand = expand_rotary_embedding},
    {"SwiGLU", .inputs = {{"A", TD_FLOATS}, {"B", TD_FLOATS, TD_SAME_DTYPE}}, .outputs = {{"Y"}},
     .attrs = {{TD_FLOAT("alpha", 1)}}, .expand = expand_gated, .details = "Swish"},
    {"GeGLU", .inputs = {{"A", TD_FLOATS}, {"B", TD_FLOATS, TD_SAME_DTYPE}}, .outputs = {{"Y"}},
     .attrs = {{TD_STRING("approximate", "none"), .choices = "none|tanh"}}, .expand = expand_gated,
     .details = "Gelu"},
};
TD_REGISTER_OPS(ops);
