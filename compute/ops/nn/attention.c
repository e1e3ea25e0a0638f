/* ONNX's Attention, which expands into TiledAttention (attention.h).
 *
 * Q, K and V may be stored with their heads outside the tokens or inside, and a key head may serve
 * a group of query heads. Both only change the strides, so nothing is copied, except to append K
 * and V to the KV cache. The causal flag and the sliding window become bounds on the distance from
 * a query to a key, and the other masks become one that is added to the scores.
 *
 * It is computed in plain ops instead if the node wants the scores or a soft cap, or if the target
 * has no tiled kernel for it.
 *
 * The internal MixedAttention is the same, but each operand may have rank 3 or 4 whatever the
 * others have. Y is laid out like Q. */
#include "compute/ops/nn/attention.h"

#include "compute/core/call.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/shape/strided.h"

#include <inttypes.h>
#include <math.h>

enum { MASK = 3, PAST_KEY, PAST_VALUE, LENGTHS };
enum { Y, PRESENT_KEY, PRESENT_VALUE, SCORES };
enum { BATCH, HEADS, TOKENS, WIDTH };

/* A value seen as [batch, heads, tokens, width], whatever order it is stored in. */
typedef struct {
    td_value *value;
    td_shape shape;
    bool heads_inside; /* it is [batch, tokens, heads * width] */
} heads;

static heads split_heads(td_builder *builder, const td_node *node, int input, const char *attr) {
    td_value *x = node->inputs[input];
    const int64_t *sizes = x->shape.sizes;
    const char *slot = node->op->inputs[input].name;
    int64_t count = td_attr_int(node->attrs, attr);
    bool fits_q =
        x->shape.rank == node->inputs[TD_Q]->shape.rank || td_node_is(node, "MixedAttention");
    if (!fits_q || x->shape.rank < 3 || x->shape.rank > 4)
        TD_BUILD_REFUSE(builder, "Q, K and V must all have rank 3 or all rank 4, but %s has %d",
                        slot, x->shape.rank);
    if (x->shape.rank == 4) {
        if (count != 0 && count != sizes[HEADS])
            TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(count, sizes[HEADS]),
                                  "%s is %" PRId64 ", but %s has %" PRId64 " heads", attr, count,
                                  slot, sizes[HEADS]);
        return (heads){x, x->shape};
    }
    if (count == 0)
        TD_BUILD_REFUSE(builder, "operands of rank 3 need the attribute %s", attr);
    if (sizes[2] % count != 0)
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(sizes[2], count),
                              "%s, of width %" PRId64 ", does not split into %" PRId64 " heads",
                              slot, sizes[2], count);
    td_shape shape = TD_SHAPE(sizes[0], count, sizes[1], sizes[2] / count);
    return (heads){x, td_checked_shape(builder, shape), true};
}

static td_shape stored_shape(const heads *x) {
    const int64_t *sizes = x->shape.sizes;
    return x->heads_inside ? TD_SHAPE(sizes[BATCH], sizes[TOKENS], sizes[HEADS], sizes[WIDTH])
                           : x->shape;
}

/* The whole cache: the past, if any, followed by the new tokens. */
static heads append_to_cache(td_builder *builder, heads x, td_value *past) {
    td_value *value = td_reshape(builder, x.value, stored_shape(&x));
    if (x.heads_inside)
        value = td_transpose(builder, value, (int64_t[]){0, 2, 1, 3});
    if (past)
        value = TD_OP_WITH(builder, "Concat", TD_ATTRS(TD_INT("axis", TOKENS)), past, value);
    return (heads){value, value->shape};
}

static void require_equal(td_builder *builder, const char *what, int64_t a, int64_t b) {
    if (a != b)
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(a, b), "%s differ: %" PRId64 " and %" PRId64, what,
                              a, b);
}

static void check_heads(td_builder *builder, const int64_t *q, const int64_t *k, const int64_t *v) {
    require_equal(builder, "the batch sizes of Q and K", q[BATCH], k[BATCH]);
    require_equal(builder, "the batch sizes of K and V", k[BATCH], v[BATCH]);
    require_equal(builder, "the head sizes of Q and K", q[WIDTH], k[WIDTH]);
    require_equal(builder, "the heads of K and V", k[HEADS], v[HEADS]);
    require_equal(builder, "the lengths of K and V", k[TOKENS], v[TOKENS]);
    if (k[HEADS] ? q[HEADS] % k[HEADS] != 0 : q[HEADS] != 0)
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(q[HEADS], k[HEADS]),
                              "%" PRId64 " query heads do not share %" PRId64 " key heads evenly",
                              q[HEADS], k[HEADS]);
}

/* The batch loops: each key head serves a group of query heads. */
enum { BY_BATCH = TD_ATTENTION_LOOPS, BY_KEY_HEAD, WITHIN_GROUP, LOOP_COUNT };

static void set_strides(td_loops *loops, int operand, const int64_t *strides, int tokens,
                        int width) {
    bool shared = operand == TD_K || operand == TD_V;
    int64_t *to = loops->operands[operand].strides;
    to[BY_BATCH] = strides[BATCH];
    to[BY_KEY_HEAD] = strides[HEADS] * (shared ? 1 : loops->sizes[WITHIN_GROUP]);
    to[WITHIN_GROUP] = shared ? 0 : strides[HEADS];
    to[tokens] = strides[TOKENS];
    to[width] = strides[WIDTH];
}

static void set_head_strides(td_loops *loops, int operand, const heads *x, int tokens, int width) {
    td_shape stored = stored_shape(x);
    td_walk walk = td_walk_whole(&stored);
    const int64_t *s = walk.strides;
    set_strides(loops, operand, x->heads_inside ? (const int64_t[]){s[0], s[2], s[1], s[3]} : s,
                tokens, width);
}

/* `attn_mask` as a float to add, as long as the keys. */
static td_value *additive_mask(td_builder *builder, td_value *mask, td_dtype dtype,
                               const td_shape *scores) {
    td_value *hidden = td_scalar(builder, dtype, -INFINITY);
    mask = mask->dtype == TD_BOOL
               ? TD_OP(builder, "Where", mask, td_scalar(builder, dtype, 0), hidden)
               : td_cast(builder, mask, dtype);
    td_shape padded = mask->shape, both;
    if (padded.rank > 0 && padded.sizes[padded.rank - 1] < scores->sizes[3]) {
        padded.sizes[padded.rank - 1] = scores->sizes[3];
        padded = td_checked_shape(builder, padded);
        mask = td_strided_write(builder, mask, hidden, padded, td_walk_whole(&padded));
    }
    if (td_shape_broadcast(&padded, scores, &both, builder->error) != TD_OK ||
        !td_shape_equal(&both, scores))
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(td_shape_sum(&padded), td_shape_sum(scores)),
                              "attn_mask, of shape %s, does not broadcast to the scores' %s",
                              td_shape_text(&padded).text, td_shape_text(scores).text);
    return mask;
}

static int64_t window_size(td_builder *builder, const td_attr *attrs, const char *name) {
    int64_t size = td_attr_int(attrs, name);
    if (size < -1)
        TD_BUILD_REFUSE(builder, "%s is %" PRId64 ", but must be -1 or more", name, size);
    return size < 0 || size > TD_MAX_ELEMENTS ? TD_NO_WINDOW : size;
}

/* Adds to the mask what `nonpad_kv_seqlen` hides. The sliding window then depends on each
 * sequence's length, which TiledAttention's bounds cannot express, so it joins the mask too. */
static td_value *mask_by_lengths(td_builder *builder, td_value *mask, td_value *lengths,
                                 const td_shape *scores, td_attention_geometry *g) {
    const int64_t batch = scores->sizes[0], queries = scores->sizes[2], keys = scores->sizes[3];
    if (td_shape_count(&lengths->shape) != batch)
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(td_shape_sum(&lengths->shape), batch),
                              "nonpad_kv_seqlen, of shape %s, needs %" PRId64 " lengths",
                              td_shape_text(&lengths->shape).text, batch);
    lengths = td_reshape(builder, lengths, TD_SHAPE(batch, 1, 1, 1));
    mask = TD_OP(builder, "Where", TD_OP(builder, "Less", td_arange(builder, keys), lengths), mask,
                 td_number(builder, mask, -INFINITY));
    if (g->earliest > -TD_NO_WINDOW || g->latest < TD_NO_WINDOW) {
        td_value *distances = TD_OP(builder, "Sub", td_key_distances(builder, queries, keys),
                                    td_plus(builder, lengths, -(double)queries));
        mask = td_within_window(builder, mask, distances, g->earliest, g->latest);
    }
    g->earliest = -TD_NO_WINDOW;
    g->latest = TD_NO_WINDOW;
    return mask;
}

static void add_masks(td_builder *builder, const td_node *node, const td_shape *scores,
                      td_attention *attention) {
    td_attention_geometry *g = &attention->geometry;
    td_dtype dtype = attention->inputs[TD_Q]->dtype;
    td_value *mask = node->inputs[MASK], *past = node->inputs[PAST_KEY];
    g->earliest = -window_size(builder, node->attrs, "left_window_size");
    g->latest = window_size(builder, node->attrs, "right_window_size");
    if (td_attr_int(node->attrs, "is_causal"))
        g->latest = 0;
    if (past && g->earliest > -TD_NO_WINDOW)
        g->earliest += past->shape.sizes[TOKENS];
    if (past && g->latest < TD_NO_WINDOW)
        g->latest += past->shape.sizes[TOKENS];
    if (mask)
        mask = additive_mask(builder, mask, dtype, scores);
    if (node->inputs[LENGTHS])
        mask = mask_by_lengths(builder, mask ? mask : td_scalar(builder, dtype, 0),
                               node->inputs[LENGTHS], scores, g);
    attention->inputs[TD_MASK] = mask;
    if (!mask)
        return;
    int64_t strides[4];
    td_shape_strides(&mask->shape, 4, strides);
    set_strides(&g->loops, TD_MASK, strides, TD_QUERIES, TD_KEYS);
}

/* Halves are computed in float32 whatever `softmax_precision` says, and rounded once. */
static td_dtype working_dtype(td_builder *builder, const td_node *node) {
    td_dtype precision = TD_FLOAT32;
    if (td_attr_get(node->attrs, "softmax_precision"))
        td_build_check(builder, td_attr_dtype(node->attrs, "softmax_precision", TD_FLOATS,
                                              &precision, builder->error));
    bool wide = precision == TD_FLOAT64 || node->inputs[TD_Q]->dtype == TD_FLOAT64 ||
                node->inputs[TD_V]->dtype == TD_FLOAT64;
    return wide ? TD_FLOAT64 : TD_FLOAT32;
}

/* How many of a group's heads can share one member of the batch, and still leave enough members to
 * keep the workers busy. */
static int64_t heads_to_join(const td_loops *loops) {
    enum { FEWEST_MEMBERS = 8, MOST_JOINED = 16 };
    int64_t count = TD_MIN(td_loops_batch_count(loops) / FEWEST_MEMBERS, MOST_JOINED);
    while (count > 1 && loops->sizes[WITHIN_GROUP] % count != 0)
        count--;
    return count;
}

/* With one token, heads of a group can be the queries of one attention, which then reads their keys
 * and values once. All those queries are at one position, so no bound may hide a key. */
static void join_heads_of_groups(td_attention_geometry *g) {
    td_loops *loops = &g->loops;
    const int64_t count = heads_to_join(loops);
    if (loops->sizes[TD_QUERIES] != 1 || count < 2 || g->earliest > 0 ||
        g->latest < loops->sizes[TD_KEYS] - 1)
        return;
    g->earliest = -TD_NO_WINDOW;
    g->latest = TD_NO_WINDOW;
    loops->sizes[TD_QUERIES] = count;
    loops->sizes[WITHIN_GROUP] /= count;
    for (int i = 0; i < TD_LOOP_OPERANDS; i++) {
        int64_t *strides = loops->operands[i].strides;
        strides[TD_QUERIES] = strides[WITHIN_GROUP];
        strides[WITHIN_GROUP] *= count;
    }
}

static td_attention describe_attention(td_builder *builder, const td_node *node,
                                       const heads *operands, const td_shape *scores) {
    const int64_t *q = operands[TD_Q].shape.sizes, *v = operands[TD_V].shape.sizes;
    heads y = operands[TD_Q];
    y.shape.sizes[WIDTH] = v[WIDTH];
    y.shape = td_checked_shape(builder, y.shape);
    td_attention attention = {
        .shape = y.heads_inside ? TD_SHAPE(q[BATCH], q[TOKENS], q[HEADS] * v[WIDTH]) : y.shape,
        .geometry = {.loops = {TD_ATTENTION_LOOPS,
                               LOOP_COUNT,
                               {q[TOKENS], v[TOKENS], q[WIDTH], v[WIDTH], q[BATCH], v[HEADS],
                                v[HEADS] ? q[HEADS] / v[HEADS] : 0}},
                     .scale = 1 / sqrt((double)TD_MAX(q[WIDTH], 1)),
                     .guard = TD_GUARD_HIDDEN_ROWS}};
    if (td_attr_get(node->attrs, "scale"))
        attention.geometry.scale = td_attr_float(node->attrs, "scale");
    for (int i = TD_Q; i <= TD_V; i++)
        attention.inputs[i] = td_cast(builder, operands[i].value, working_dtype(builder, node));
    td_loops *loops = &attention.geometry.loops;
    set_head_strides(loops, TD_Q, &operands[TD_Q], TD_QUERIES, TD_KEY_WIDTH);
    set_head_strides(loops, TD_K, &operands[TD_K], TD_KEYS, TD_KEY_WIDTH);
    set_head_strides(loops, TD_V, &operands[TD_V], TD_KEYS, TD_VALUE_WIDTH);
    set_head_strides(loops, TD_ATTENDED, &y, TD_QUERIES, TD_VALUE_WIDTH);
    add_masks(builder, node, scores, &attention);
    join_heads_of_groups(&attention.geometry);
    for (int loop = LOOP_COUNT - 1; loop >= BY_BATCH; loop--)
        if (loops->sizes[loop] == 1)
            td_loops_remove(loops, loop);
    return attention;
}

static td_value *capped(td_builder *builder, td_value *scores, double cap) {
    if (!(cap > 0))
        return scores;
    return td_times(builder, TD_OP(builder, "Tanh", td_times(builder, scores, 1 / cap)), cap);
}

/* Caps only the scores that the mask does not hide, so that a hidden key never regains any
 * weight. */
static td_value *capped_after_mask(td_builder *builder, td_value *masked, double cap) {
    if (!(cap > 0))
        return masked;
    const double lowest_float16 = -65504;
    td_value *is_hidden =
        TD_OP(builder, "Less", masked, td_number(builder, masked, lowest_float16 / 2));
    return TD_OP(builder, "Where", is_hidden, masked, capped(builder, masked, cap));
}

/* Attention in plain ops. `*shown` gets the stage that `qk_matmul_output_mode` names. */
static td_value *attend_in_stages(td_builder *builder, const td_node *node,
                                  const td_attention *attention, td_value **shown) {
    double cap = td_attr_float(node->attrs, "softcap");
    td_value *stages[4];
    stages[0] = td_attention_scores(builder, attention);
    /* ONNX caps first. Stored models may hold this attribute, so its meaning must not change. */
    if (td_attr_int(node->attrs, "mask_before_softcap")) {
        stages[1] = td_attention_masked(builder, attention, stages[0]);
        stages[2] = capped_after_mask(builder, stages[1], cap);
    } else {
        stages[1] = capped(builder, stages[0], cap);
        stages[2] = td_attention_masked(builder, attention, stages[1]);
    }
    stages[3] = td_attention_weights(builder, attention, stages[2]);
    *shown = stages[td_attr_int(node->attrs, "qk_matmul_output_mode")];
    return td_attention_mix(builder, attention, stages[3]);
}

static bool is_wanted(const td_node *node, size_t output) {
    return output < node->output_count && node->outputs[output];
}

static void check_options(td_builder *builder, const td_node *node) {
    if (!node->inputs[PAST_KEY] != !node->inputs[PAST_VALUE])
        TD_BUILD_REFUSE(builder, "past_key and past_value must be given together");
    if (node->inputs[PAST_KEY] && node->inputs[LENGTHS])
        TD_BUILD_REFUSE(builder, "nonpad_kv_seqlen cannot be given with past_key");
    int64_t mode = td_attr_int(node->attrs, "qk_matmul_output_mode");
    if (mode > 3)
        TD_BUILD_REFUSE(builder, "qk_matmul_output_mode is %" PRId64 ", but must be 0 to 3", mode);
}

static void expand_attention(td_builder *builder, const td_node *node, td_value **outputs) {
    check_options(builder, node);
    heads operands[3];
    for (int i = TD_Q; i <= TD_V; i++)
        operands[i] = split_heads(builder, node, i, i == TD_Q ? "q_num_heads" : "kv_num_heads");
    for (int i = 0; i < 2; i++)
        if (node->inputs[PAST_KEY] || is_wanted(node, PRESENT_KEY + i)) {
            operands[TD_K + i] =
                append_to_cache(builder, operands[TD_K + i], node->inputs[PAST_KEY + i]);
            outputs[PRESENT_KEY + i] = operands[TD_K + i].value;
        }
    const int64_t *q = operands[TD_Q].shape.sizes, *k = operands[TD_K].shape.sizes;
    check_heads(builder, q, k, operands[TD_V].shape.sizes);
    td_shape scores = td_checked_shape(builder, TD_SHAPE(q[BATCH], q[HEADS], q[TOKENS], k[TOKENS]));
    td_attention attention = describe_attention(builder, node, operands, &scores);

    td_dtype dtype = node->inputs[TD_Q]->dtype;
    td_value *results[2];
    if (is_wanted(node, SCORES) || td_attr_float(node->attrs, "softcap") > 0 ||
        !td_attention_can_tile(builder, &attention))
        results[0] = attend_in_stages(builder, node, &attention, &results[1]);
    else
        td_emit_attention(builder, &attention, results);
    outputs[Y] = td_cast(builder, results[0], dtype);
    if (is_wanted(node, SCORES))
        outputs[SCORES] = td_cast(builder, td_reshape(builder, results[1], scores), dtype);
}

// clang-format off
#define DEFINITION                                                                                 \
    .inputs = {{"Q", TD_FLOATS},                                                                   \
               {"K", TD_FLOATS, TD_SAME_DTYPE},                                                    \
               {"V", TD_FLOATS},                                                                   \
               {"attn_mask", TD_ALL_DTYPES, TD_OPTIONAL},                                          \
               {"past_key", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE},                               \
               {"past_value", TD_FLOATS, TD_OPTIONAL},                                             \
               {"nonpad_kv_seqlen", TD_ONLY(TD_INT64), TD_OPTIONAL}},                              \
    .outputs = {{"Y"},                                                                             \
                {"present_key", 0, TD_OPTIONAL},                                                   \
                {"present_value", 0, TD_OPTIONAL},                                                 \
                {"qk_matmul_output", 0, TD_OPTIONAL}},                                             \
    .attrs = {{TD_INT("is_causal", 0), .range = TD_FLAG},                                          \
              {TD_OPTIONAL_ATTR("q_num_heads", TD_ATTR_INT), TD_POSITIVE},                         \
              {TD_OPTIONAL_ATTR("kv_num_heads", TD_ATTR_INT), TD_POSITIVE},                        \
              {TD_OPTIONAL_ATTR("scale", TD_ATTR_FLOAT)},                                          \
              {TD_FLOAT("softcap", 0)},                                                            \
              {TD_OPTIONAL_ATTR("softmax_precision", TD_ATTR_INT)},                                \
              {TD_INT("qk_matmul_output_mode", 0), .range = TD_NOT_NEGATIVE},                      \
              {TD_INT("left_window_size", -1)},                                                    \
              {TD_INT("right_window_size", -1)},                                                   \
              {TD_INT("mask_before_softcap", 0), .range = TD_FLAG}},                               \
    .expand = expand_attention
// clang-format on

static const td_op ops[] = {
    {"Attention", DEFINITION},
    {"MixedAttention", DEFINITION, .flags = TD_OP_INTERNAL},
};
TD_REGISTER_OPS(ops);
