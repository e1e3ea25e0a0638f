/* RotaryEmbedding, which looks up its angles and then expands into the internal op
 *
 *     RotatePairs(X, cos, sin; interleaved, num_heads)
 *
 * X is [batch, heads, length, width], or [batch, length, heads * width]. The cosines and sines are
 * [batch or 1, length, pairs]. The first 2 * pairs elements of each head are rotated, and the rest
 * are copied. A pair is two neighbours if `interleaved`, and otherwise lies `pairs` apart.
 *
 * Where the target has no kernel for RotatePairs, it expands into plain ops in turn. */
#include "compute/ops/common/expansion.h"

enum { X, COS, SIN, POSITION_IDS };

/* X's shape with an axis for the heads, before or after that of the length. */
static td_shape shape_by_heads(td_builder *builder, const td_node *node) {
    const td_shape *x = &node->inputs[X]->shape;
    if (x->rank == 4)
        return *x;
    TD_REQUIRE(builder, x->rank == 3, "X has rank %d and needs rank 3 or 4", x->rank);
    int64_t heads = td_attr_int(node->attrs, "num_heads");
    TD_REQUIRE(builder, heads > 0, "an X of rank 3 needs num_heads");
    TD_REQUIRE_SIZES(builder, x->sizes[2] % heads == 0, TD_SIZES(x->sizes[2], heads),
                     "the hidden size %" PRId64 " cannot be shared between %" PRId64 " heads",
                     x->sizes[2], heads);
    return td_checked_shape(builder,
                            TD_SHAPE(x->sizes[0], x->sizes[1], heads, x->sizes[2] / heads));
}

static int length_axis(const td_node *node) {
    return node->inputs[X]->shape.rank - 2;
}

/* ---- RotatePairs in plain ops ---- */

/* The two elements of a pair lie along an axis of their own, before or after that of pairs. */
typedef struct {
    td_shape by_heads, paired;
    td_shape factors; /* of cosines and sines that broadcast against one element of each pair */
    int within;
    int64_t rotated;
} pairing;

static pairing pairing_of(td_builder *builder, const td_node *node) {
    const int64_t *angles = node->inputs[COS]->shape.sizes;
    const bool interleaved = td_attr_int(node->attrs, "interleaved");
    const int across = interleaved ? 3 : 4;
    pairing p = {shape_by_heads(builder, node), .factors = TD_SHAPE(angles[0], 1, 1, 1, 1),
                 .within = interleaved ? 4 : 3, .rotated = 2 * angles[2]};
    p.paired = TD_SHAPE(p.by_heads.sizes[0], p.by_heads.sizes[1], p.by_heads.sizes[2], 2, 2);
    p.paired.sizes[across] = p.factors.sizes[across] = angles[2];
    p.factors.sizes[length_axis(node)] = angles[1];
    return p;
}

/* The first or the second element of each pair, of a value that is shaped like X. */
static td_value *element_of_pairs(td_builder *builder, const pairing *p, td_value *x, int which) {
    x = td_slice(builder, td_reshape(builder, x, p->by_heads), 3, 0, p->rotated);
    return td_slice(builder, td_reshape(builder, x, p->paired), p->within, which, which + 1);
}

/* a * b op c * d */
static td_value *two_products(td_builder *builder, td_value *a, td_value *b, const char *op,
                              td_value *c, td_value *d) {
    return TD_OP(builder, op, TD_OP(builder, "Mul", a, b), TD_OP(builder, "Mul", c, d));
}

static void expand_rotate_pairs(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X];
    if (td_target_has_kernel(&builder->target, "RotatePairs", x->dtype))
        return;
    const pairing p = pairing_of(builder, node);
    td_value *u = element_of_pairs(builder, &p, x, 0), *v = element_of_pairs(builder, &p, x, 1);
    td_value *cosine = td_reshape(builder, node->inputs[COS], p.factors);
    td_value *sine = td_reshape(builder, node->inputs[SIN], p.factors);
    td_value *halves[] = {two_products(builder, u, cosine, "Sub", v, sine),
                          two_products(builder, u, sine, "Add", v, cosine)};
    const int64_t *sizes = p.by_heads.sizes;
    td_value *y = td_reshape(builder, td_concat(builder, p.within, halves, 2),
                             TD_SHAPE(sizes[0], sizes[1], sizes[2], p.rotated));
    if (p.rotated < sizes[3]) {
        td_value *rest =
            td_slice(builder, td_reshape(builder, x, p.by_heads), 3, p.rotated, sizes[3]);
        y = td_concat(builder, 3, TD_VALUES(y, rest));
    }
    outputs[0] = td_reshape(builder, y, x->shape);
}

static void rotate_pairs_gradient(td_builder *builder, const td_node *node,
                                  td_value *const *output_gradients, td_value **input_gradients) {
    td_value *const *in = node->inputs, *dy = output_gradients[0];
    input_gradients[X] = TD_OP_WITH(builder, "RotatePairs", node->attrs, dy, in[COS],
                                    TD_OP(builder, "Neg", in[SIN]));
    const pairing p = pairing_of(builder, node);
    td_value *u = element_of_pairs(builder, &p, in[X], 0);
    td_value *v = element_of_pairs(builder, &p, in[X], 1);
    td_value *du = element_of_pairs(builder, &p, dy, 0), *dv = element_of_pairs(builder, &p, dy, 1);
    td_value *terms[] = {[COS] = two_products(builder, du, u, "Add", dv, v),
                         [SIN] = two_products(builder, dv, u, "Sub", du, v)};
    for (int i = COS; i <= SIN; i++)
        input_gradients[i] =
            td_reshape(builder, td_sum_to(builder, terms[i], p.factors), in[i]->shape);
}

/* ---- RotaryEmbedding ---- */

/* A cache's entry for each position, as [batch or 1, length, pairs]. */
static td_value *look_up(td_builder *builder, const td_node *node, int cache, int64_t pairs) {
    td_value *values = node->inputs[cache], *ids = node->inputs[POSITION_IDS];
    const int64_t *x = node->inputs[X]->shape.sizes, length = x[length_axis(node)];
    const td_value *with_batch_axis = ids ? ids : node->inputs[COS];
    const int64_t batch = with_batch_axis->shape.sizes[0] == 1 ? 1 : x[0];
    if (!ids) {
        td_require_shape(builder, node, cache, TD_SHAPE(batch, length, pairs));
        return values;
    }
    td_require_shape(builder, node, POSITION_IDS, TD_SHAPE(batch, length));
    td_require_shape(builder, node, cache, TD_SHAPE(values->shape.sizes[0], pairs));
    return TD_OP(builder, "Gather", values, ids);
}

static void expand_rotary_embedding(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_shape by_heads = shape_by_heads(builder, node);
    const int64_t head = by_heads.sizes[3],
                  asked = td_attr_int(node->attrs, "rotary_embedding_dim");
    const int64_t width = asked > 0 ? asked : head;
    TD_REQUIRE_SIZES(builder, width <= head && width % 2 == 0, TD_SIZES(width, head),
                     "%" PRId64 " elements of a head of %" PRId64 " cannot be rotated in pairs",
                     width, head);
    td_value *x = node->inputs[X];
    td_value *cosine = td_widen_half(builder, look_up(builder, node, COS, width / 2));
    td_value *sine = td_widen_half(builder, look_up(builder, node, SIN, width / 2));
    const td_attr *attrs = TD_ATTRS(TD_INT("interleaved", td_attr_int(node->attrs, "interleaved")),
                                    TD_INT("num_heads", td_attr_int(node->attrs, "num_heads")));
    td_value *y =
        TD_OP_WITH(builder, "RotatePairs", attrs, td_widen_half(builder, x), cosine, sine);
    outputs[0] = td_cast(builder, y, x->dtype);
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
    {"RotatePairs",
     .inputs = {{"X", TD_FLOATS}, {"cos", 0, TD_SAME_DTYPE}, {"sin", 0, TD_SAME_DTYPE}},
     .outputs = {{"Y"}}, .attrs = {{TD_INT("interleaved", 0)}, {TD_INT("num_heads", 0)}},
     .flags = TD_OP_INTERNAL, .shape = td_shape_like_input, .expand = expand_rotate_pairs,
     .gradient = rotate_pairs_gradient},
};
TD_REGISTER_OPS(ops);
