/* MultiHeadAttention, and the two ops that project their input to queries, keys and values first:
 * Attention and QAttention. They differ in how they come by those, and then all call `attend`.
 *
 * A padding mask adds `mask_filter_value` to a hidden key's score, so a query whose keys are all
 * padding still attends to them. Causality hides keys outright. */
#include "compute/ops/contrib/heads.h"
#include "compute/ops/shape/in_range.h"

#include <math.h>

#define BYTES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))

enum { Q, K, V };
enum { NO_INPUT = -1 };

typedef struct {
    td_value *operands[3]; /* the keys and values are split, and begin with the past ones */
    int64_t past_length;
    int mask, bias; /* the positions of those inputs; the op may have no bias */
} attention;

/* ---- Masks ---- */

/* A list begins with the end of each sample's keys. If it is twice as long as the batch, their
 * starts follow. If it has 3 * batch + 2 entries, the rest are offsets that only GPUs use. */
static td_value *is_within_lengths(td_builder *builder, const td_node *node, int position,
                                   int64_t batch, int64_t keys) {
    td_value *list = node->inputs[position];
    const char *name = node->op->inputs[position].name;
    const int64_t count = list->shape.sizes[0];
    TD_REQUIRE_SIZES(builder, count == batch || count == 2 * batch || count == (3 * batch) + 2,
                     TD_SIZES(count, batch), "%s has %" PRId64 " lengths, for a batch of %" PRId64,
                     name, count, batch);
    const bool has_starts = count == 2 * batch;
    td_value *bounds = td_in_range(
        builder, td_slice(builder, list, 0, 0, has_starts ? count : batch), name, 0, keys);
    bounds = td_along(builder, bounds, TD_BATCH_AXIS, 4);
    td_value *places = td_arange(builder, keys);
    td_value *before_end = TD_OP(builder, "Less", places, td_slice(builder, bounds, 0, 0, batch));
    if (!has_starts)
        return before_end;
    td_value *starts = td_slice(builder, bounds, 0, batch, count);
    return TD_OP(builder, "And", before_end, TD_OP(builder, "GreaterOrEqual", places, starts));
}

/* Whether each key is no padding, in a shape that broadcasts to the scores; NULL if none is. */
static td_value *is_unpadded(td_builder *builder, const td_node *node, int position,
                             const td_shape *scores) {
    td_value *mask = node->inputs[position];
    if (!mask)
        return NULL;
    const int64_t batch = scores->sizes[0], queries = scores->sizes[2], keys = scores->sizes[3];
    const int rank = mask->shape.rank;
    if (rank == 1)
        return is_within_lengths(builder, node, position, batch, keys);
    if (rank == 4)
        td_build_fail(builder, TD_UNSUPPORTED, "a %s of rank 4 is not supported",
                      node->op->inputs[position].name);
    /* One flag for all keys shifts their scores alike, which softmax does not notice. */
    if (rank == 2 && mask->shape.sizes[1] == 1) {
        td_require_shape(builder, node, position,
                         TD_SHAPE(mask->shape.sizes[0] == 1 ? 1 : batch, 1));
        return NULL;
    }
    td_require_shape(builder, node, position,
                     rank == 3 ? TD_SHAPE(batch, queries, keys) : TD_SHAPE(batch, keys));
    mask = td_reshape(builder, mask, TD_SHAPE(batch, 1, rank == 3 ? queries : 1, keys));
    return td_with_number(builder, "Greater", mask, 0);
}

/* What the padding mask and the attention bias add to the scores, or NULL. */
static td_value *additive_mask(td_builder *builder, const td_node *node, const attention *a) {
    const int64_t *q = a->operands[Q]->shape.sizes, *k = a->operands[K]->shape.sizes;
    const td_shape scores = TD_SHAPE(q[0], k[TD_HEAD_AXIS], q[1], k[TD_TOKEN_AXIS]);
    td_value *bias = a->bias == NO_INPUT ? NULL : node->inputs[a->bias];
    if (bias)
        td_require_attention_bias(builder, node, a->bias, &scores);
    td_value *is_kept = is_unpadded(builder, node, a->mask, &scores);
    if (!is_kept)
        return bias;
    const td_dtype dtype = td_working_dtype(a->operands[Q]->dtype);
    td_value *mask =
        TD_OP(builder, "Where", is_kept, td_scalar(builder, dtype, 0),
              td_scalar(builder, dtype, td_attr_float(node->attrs, "mask_filter_value")));
    return bias ? TD_OP(builder, "Add", mask, td_cast(builder, bias, dtype)) : mask;
}

/* ---- Attention itself ---- */

/* In unidirectional attention, a query sees the past and the new keys up to its own place. But the
 * last query sees all keys, which makes a difference if there are fewer queries than new keys. Only
 * then does this add to the mask. Otherwise it sets `right_window`, the greatest distance from a
 * query to a key that it sees. */
static td_value *hide_later_keys(td_builder *builder, const attention *a, td_value *mask,
                                 int64_t *right_window) {
    const int64_t queries = a->operands[Q]->shape.sizes[1];
    const int64_t keys = a->operands[K]->shape.sizes[TD_TOKEN_AXIS];
    if (queries <= 1)
        return mask;
    if (queries >= keys - a->past_length) {
        *right_window = a->past_length;
        return mask;
    }
    td_value *newest = td_plus(builder, td_arange(builder, queries - 1), (double)a->past_length);
    newest = td_concat(builder, 0, TD_VALUES(newest, TD_INT_LIST(builder, keys - 1)));
    td_value *is_seen = TD_OP(builder, "LessOrEqual", td_arange(builder, keys),
                              td_along(builder, newest, TD_TOKEN_AXIS, 4));
    return mask ? TD_OP(builder, "Where", is_seen, mask, td_number(builder, mask, -INFINITY))
                : is_seen;
}

/* Unless `scores` is NULL, it gets the masked scores. */
static td_value *attend(td_builder *builder, const td_node *node, const attention *a,
                        td_value **scores) {
    enum { RESULT, SCORES = 3, AFTER_MASKING = 2 };
    const int64_t heads = td_attr_int(node->attrs, "num_heads");
    td_value *mask = additive_mask(builder, node, a), *results[SCORES + 1];
    int64_t right_window = -1;
    if (td_attr_int(node->attrs, "unidirectional"))
        mask = hide_later_keys(builder, a, mask, &right_window);
    const td_attr *attrs = TD_ATTRS(TD_INT("q_num_heads", heads), TD_INT("kv_num_heads", heads),
                                    td_scale_attr(node), TD_INT("right_window_size", right_window),
                                    TD_INT("qk_matmul_output_mode", AFTER_MASKING));
    td_emit_many(builder, "MixedAttention", attrs,
                 TD_VALUES(a->operands[Q], a->operands[K], a->operands[V], mask), results,
                 scores ? SCORES + 1 : 1);
    if (scores)
        *scores = results[SCORES];
    return results[RESULT];
}

/* ---- MultiHeadAttention ---- */

enum { BIAS = 3, KEY_PADDING_MASK, ATTENTION_BIAS, PAST_KEY, PAST_VALUE };
enum { OUTPUT, PRESENT_KEY, PRESENT_VALUE, QK };

/* Takes [batch, tokens, heads, count, width] apart, into `count` of [batch, tokens, hidden]. */
static void unpack(td_builder *builder, const td_node *node, int position, int64_t count,
                   td_value **parts) {
    td_value *packed = node->inputs[position];
    const int64_t *sizes = packed->shape.sizes, heads = td_attr_int(node->attrs, "num_heads");
    td_require_shape(builder, node, position, TD_SHAPE(sizes[0], sizes[1], heads, count, sizes[4]));
    for (int64_t i = 0; i < count; i++)
        parts[i] = td_reshape(builder, td_slice(builder, packed, 3, i, i + 1),
                              TD_SHAPE(sizes[0], sizes[1], heads * sizes[4]));
}

/* Each has rank 3, except keys and values that are given split into heads. */
static void read_operands(td_builder *builder, const td_node *node, td_value *operands[3]) {
    for (int i = Q; i <= V; i++)
        operands[i] = node->inputs[i];
    if (!operands[K]) {
        td_require_together(builder, node, K, V);
        unpack(builder, node, Q, 3, operands);
        return;
    }
    td_require_rank(builder, node, Q, 3);
    if (!operands[V]) {
        unpack(builder, node, K, 2, operands + K);
        return;
    }
    for (int i = K; i <= V; i++)
        td_require_rank(builder, node, i, operands[K]->shape.rank == 4 ? 4 : 3);
}

static int64_t hidden_size(const td_value *x) {
    const int64_t *sizes = x->shape.sizes;
    return x->shape.rank == 4 ? sizes[TD_HEAD_AXIS] * sizes[TD_WIDTH_AXIS] : sizes[2];
}

/* Keys and values that are already split come from a cache, and have their bias. */
static void add_bias_and_split(td_builder *builder, const td_node *node, td_value *operands[3]) {
    td_value *bias = node->inputs[BIAS];
    const int64_t heads = td_attr_int(node->attrs, "num_heads");
    td_require_shape(
        builder, node, BIAS,
        TD_SHAPE(hidden_size(operands[Q]) + hidden_size(operands[K]) + hidden_size(operands[V])));
    int64_t first = 0;
    for (int i = Q; i <= V && operands[i]->shape.rank == 3; i++) {
        td_value *x = operands[i];
        int64_t end = first + hidden_size(x);
        if (bias)
            x = TD_OP(builder, "Add", x, td_slice(builder, bias, 0, first, end));
        operands[i] = i == Q ? x : td_split_heads(builder, x, heads);
        first = end;
    }
}

static void expand_multi_head(td_builder *builder, const td_node *node, td_value **outputs) {
    attention a = {.mask = KEY_PADDING_MASK, .bias = ATTENTION_BIAS};
    read_operands(builder, node, a.operands);
    add_bias_and_split(builder, node, a.operands);
    td_require_together(builder, node, PAST_KEY, PAST_VALUE);
    for (int i = 0; i < 2 && node->inputs[PAST_KEY]; i++) {
        td_shape shape = a.operands[K + i]->shape;
        shape.sizes[TD_TOKEN_AXIS] = a.past_length =
            node->inputs[PAST_KEY]->shape.sizes[TD_TOKEN_AXIS];
        td_require_shape(builder, node, PAST_KEY + i, shape);
        a.operands[K + i] = td_concat(builder, TD_TOKEN_AXIS,
                                      TD_VALUES(node->inputs[PAST_KEY + i], a.operands[K + i]));
    }
    outputs[OUTPUT] = attend(builder, node, &a, td_wants_output(node, QK) ? &outputs[QK] : NULL);
    outputs[PRESENT_KEY] = a.operands[K];
    outputs[PRESENT_VALUE] = a.operands[V];
}

/* ---- Attention and QAttention ---- */

/* The widths of the queries, keys and values, which lie side by side in `total` columns. */
static void projected_sizes(td_builder *builder, const td_node *node, int64_t total,
                            int64_t sizes[3]) {
    const td_attr *given = td_attr_find(node->attrs, "qkv_hidden_sizes");
    const bool is_given = given && given->ints.count > 0;
    TD_REQUIRE(builder, !is_given || given->ints.count == 3, "qkv_hidden_sizes needs three sizes");
    for (int i = Q; i <= V; i++)
        sizes[i] = is_given ? TD_MIN(given->ints.items[i], TD_MAX_ELEMENTS) : total / 3;
    const int64_t sum = sizes[Q] + sizes[K] + sizes[V];
    TD_REQUIRE_SIZES(builder, sum == total, TD_SIZES(sum, total),
                     "the weights have %" PRId64 " columns, but Q, K and V take %" PRId64, total,
                     sum);
}

/* The past and the present hold the keys and then the values, along a first axis. */
static td_value *extend_past(td_builder *builder, const td_node *node, int position, attention *a) {
    td_value *present = td_stack(builder, 0, a->operands + K, 2), *past = node->inputs[position];
    if (!past)
        return present;
    const int tokens = 1 + TD_TOKEN_AXIS;
    td_shape shape = present->shape;
    shape.sizes[tokens] = a->past_length = past->shape.sizes[tokens];
    td_require_shape(builder, node, position, shape);
    present = td_concat(builder, tokens, TD_VALUES(past, present));
    shape = a->operands[K]->shape;
    shape.sizes[TD_TOKEN_AXIS] += a->past_length;
    for (int i = 0; i < 2; i++)
        a->operands[K + i] = td_reshape(builder, td_slice(builder, present, 0, i, i + 1), shape);
    return present;
}

static void attend_to_projection(td_builder *builder, const td_node *node, td_value *projection,
                                 attention *a, int past, td_value **outputs) {
    enum { PRESENT = 1 };
    const int64_t heads = td_attr_int(node->attrs, "num_heads");
    int64_t sizes[3], first = 0;
    projected_sizes(builder, node, projection->shape.sizes[2], sizes);
    for (int i = Q; i <= V; first += sizes[i++]) {
        td_value *part = td_slice(builder, projection, 2, first, first + sizes[i]);
        a->operands[i] = i == Q ? part : td_split_heads(builder, part, heads);
    }
    if (node->inputs[past] || td_wants_output(node, PRESENT))
        outputs[PRESENT] = extend_past(builder, node, past, a);
    outputs[OUTPUT] = attend(builder, node, a, NULL);
}

enum { INPUT, WEIGHTS, INPUT_BIAS };

static void expand_attention(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { MASK_INDEX = 3, PAST, SCORES_BIAS };
    td_require_rank(builder, node, INPUT, 3);
    td_require_rank(builder, node, WEIGHTS, 2);
    td_value *product = TD_OP(builder, "MatMul", node->inputs[INPUT], node->inputs[WEIGHTS]);
    attention a = {.mask = MASK_INDEX, .bias = SCORES_BIAS};
    attend_to_projection(builder, node, td_add_bias(builder, product, node, INPUT_BIAS), &a, PAST,
                         outputs);
}

static void expand_quantized(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { INPUT_SCALE = 3, WEIGHT_SCALE, MASK_INDEX, INPUT_ZERO_POINT, WEIGHT_ZERO_POINT, PAST };
    td_value *const *in = node->inputs;
    td_require_rank(builder, node, INPUT, 3);
    td_require_rank(builder, node, WEIGHTS, 2);
    td_value *projection = TD_OP(builder, "com.microsoft.MatMulIntegerToFloat", in[INPUT],
                                 in[WEIGHTS], td_scalar_input(builder, node, INPUT_SCALE),
                                 in[WEIGHT_SCALE], td_scalar_input(builder, node, INPUT_ZERO_POINT),
                                 in[WEIGHT_ZERO_POINT], in[INPUT_BIAS]);
    attention a = {.mask = MASK_INDEX, .bias = NO_INPUT};
    attend_to_projection(builder, node, projection, &a, PAST, outputs);
}

// clang-format off
#define FLOATS(name) {name, TD_FLOATS, TD_SAME_DTYPE}
#define OPTIONAL_FLOATS(name) {name, TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE}
#define OPTIONAL_INTEGERS(name) {name, TD_INDICES, TD_OPTIONAL}
#define ATTRS                                                                                      \
    {TD_REQUIRED_ATTR("num_heads", TD_ATTR_INT), TD_POSITIVE}, {TD_FLOAT("scale", 0)},             \
    {TD_FLOAT("mask_filter_value", -10000)}, {TD_INT("unidirectional", 0), .range = TD_FLAG}
#define GPU_ATTRS {TD_INT("do_rotary", 0)}, {TD_INT("past_present_share_buffer", 0)}
// clang-format on

static const td_op ops[] = {
    {"com.microsoft.MultiHeadAttention",
     .inputs = {{"query", TD_FLOATS},
                OPTIONAL_FLOATS("key"),
                OPTIONAL_FLOATS("value"),
                OPTIONAL_FLOATS("bias"),
                OPTIONAL_INTEGERS("key_padding_mask"),
                OPTIONAL_FLOATS("attention_bias"),
                OPTIONAL_FLOATS("past_key"),
                OPTIONAL_FLOATS("past_value"),
                OPTIONAL_INTEGERS("past_sequence_length"),
                OPTIONAL_INTEGERS("cache_indirection")},
     .outputs = {{"output"},
                 {"present_key", 0, TD_OPTIONAL},
                 {"present_value", 0, TD_OPTIONAL},
                 {"qk", 0, TD_OPTIONAL}},
     .attrs = {ATTRS}, .expand = expand_multi_head,
     TD_LACKS("past_sequence_length|cache_indirection")},
    {"com.microsoft.Attention",
     .inputs = {{"input", TD_FLOATS},
                FLOATS("weights"),
                OPTIONAL_FLOATS("bias"),
                OPTIONAL_INTEGERS("mask_index"),
                OPTIONAL_FLOATS("past"),
                OPTIONAL_FLOATS("attention_bias"),
                OPTIONAL_INTEGERS("past_sequence_length")},
     .outputs = {{"output"}, {"present", 0, TD_OPTIONAL}},
     .attrs = {ATTRS,
               GPU_ATTRS,
               {TD_INT("rotary_embedding_dim", 0)},
               {TD_OPTIONAL_ATTR("qkv_hidden_sizes", TD_ATTR_INTS), TD_POSITIVE}},
     .expand = expand_attention,
     TD_LACKS("past_sequence_length|past_present_share_buffer|do_rotary|rotary_embedding_dim")},
    {"com.microsoft.QAttention",
     .inputs = {{"input", BYTES},
                {"weight", BYTES},
                {"bias", TD_FLOATS},
                FLOATS("input_scale"),
                FLOATS("weight_scale"),
                OPTIONAL_INTEGERS("mask_index"),
                {"input_zero_point", BYTES, TD_OPTIONAL},
                {"weight_zero_point", BYTES, TD_OPTIONAL},
                OPTIONAL_FLOATS("past")},
     .outputs = {{"output"}, {"present", 0, TD_OPTIONAL}}, .attrs = {ATTRS, GPU_ATTRS},
     .dtype_slot = INPUT_BIAS, .expand = expand_quantized,
     TD_LACKS("past_present_share_buffer|do_rotary")},
};
TD_REGISTER_OPS(ops);
