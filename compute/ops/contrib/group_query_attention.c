/* GroupQueryAttention: one step of a decoder's attention, with its cache of keys and values.
 *
 * The samples of a batch may differ in length, and the cache may be longer than what it holds:
 *
 *     0                    start          start + tokens     total            capacity
 *     | kept from the past | the new tokens | zeros ...........|................|
 *
 * `total` is total_sequence_length, and the capacity is that or the length of the past, whichever
 * is greater. Both are known when planning. A sample's length, seqlens_k + 1, is known only in a
 * run, and its start follows from that:
 *
 *     in a prompt, whose tokens are all of `total`    0; a shorter sample is padded on the right
 *     with query_seqlens                              its length less its query_seqlens
 *     otherwise                                       its length less the tokens
 *
 * The expansion takes four steps: it rotates the queries and keys by their positions, appends the
 * keys and values to the cache (AppendToCache), works out which keys each query sees, and ends in
 * an attention, in which a head of keys serves its group of queries without a copy.
 *
 * With sliding_window_cache, the cache keeps its size and holds only a sample's latest tokens. The
 * last three steps then work on a longer copy, in which places count from the first token held. */
#include "compute/ops/contrib/heads.h"
#include "compute/ops/nn/cache.h"
#include "compute/ops/shape/in_range.h"

#include <math.h>

enum {
    Q,
    K,
    V,
    PAST_KEY,
    PAST_VALUE,
    SEQLENS_K,
    TOTAL_SEQUENCE_LENGTH,
    COS_CACHE,
    SIN_CACHE,
    POSITION_IDS,
    ATTENTION_BIAS,
    HEAD_SINK,
    Q_NORM_WEIGHT = 14,
    K_NORM_WEIGHT,
    QUERY_SEQLENS,
};
enum { OUTPUT, PRESENT_KEY, PRESENT_VALUE };

/* The queries, keys or values of the new tokens: some columns of a [batch, tokens, any]. */
typedef struct {
    td_value *source;
    int64_t first, count;
} columns;

typedef struct {
    const td_node *node;
    int64_t batch, tokens, heads, key_heads, width;
    int64_t past_length, total, capacity;
    int64_t window; /* how many keys a query sees, with its own; 0 for all */
    bool is_prompt, slides;

    columns operands[3];
    td_value *lasts, *starts; /* int64 [batch]. The first is seqlens_k */
} step;

static td_value *sliced(td_builder *builder, columns part) {
    return td_slice(builder, part.source, 2, part.first, part.first + part.count);
}

/* ---- Reading the node ---- */

static void read_operands(td_builder *builder, step *s) {
    const td_node *node = s->node;
    td_value *query = node->inputs[Q];
    td_require_rank(builder, node, Q, 3);
    td_require_together(builder, node, K, V);
    s->batch = query->shape.sizes[0];
    s->tokens = query->shape.sizes[1];
    s->heads = TD_MIN(td_attr_int(node->attrs, "num_heads"), TD_MAX_ELEMENTS);
    s->key_heads = td_attr_int(node->attrs, "kv_num_heads");
    TD_REQUIRE(builder, s->heads % s->key_heads == 0,
               "%" PRId64 " query heads do not share %" PRId64 " key heads evenly", s->heads,
               s->key_heads);

    const bool is_packed = !node->inputs[K];
    td_require_rank(builder, node, K, 3);
    if (!is_packed && s->tokens > 0 && node->inputs[K]->shape.sizes[1] == 0)
        td_build_fail(builder, TD_UNSUPPORTED,
                      "a key of length 0, which shares another layer's cache, is not supported");
    s->width = td_head_width(builder, query->shape.sizes[2],
                             s->heads + (is_packed ? 2 * s->key_heads : 0));
    int64_t first = 0;
    for (int i = Q; i <= V; i++) {
        int64_t hidden = (i == Q ? s->heads : s->key_heads) * s->width;
        if (!is_packed)
            td_require_shape(builder, node, i, TD_SHAPE(s->batch, s->tokens, hidden));
        s->operands[i] =
            is_packed ? (columns){query, first, hidden} : (columns){node->inputs[i], 0, hidden};
        first += hidden;
    }
}

static void read_cache_sizes(td_builder *builder, step *s) {
    const td_node *node = s->node;
    td_require_together(builder, node, PAST_KEY, PAST_VALUE);
    td_require_rank(builder, node, PAST_KEY, 4);
    if (node->inputs[PAST_KEY])
        s->past_length = node->inputs[PAST_KEY]->shape.sizes[TD_TOKEN_AXIS];
    /* An empty past may have any width, since files often leave that size free. */
    for (int i = PAST_KEY; i <= PAST_VALUE; i++)
        if (s->past_length > 0 || (node->inputs[i] && td_shape_count(&node->inputs[i]->shape) > 0))
            td_require_shape(builder, node, i,
                             TD_SHAPE(s->batch, s->key_heads, s->past_length, s->width));

    s->total = td_sizing_int_or(builder, node, TOTAL_SEQUENCE_LENGTH, 0);
    s->slides = td_attr_int(node->attrs, "sliding_window_cache");
    const bool is_only_a_bound = node->inputs[QUERY_SEQLENS] != NULL;
    const bool fits = is_only_a_bound || s->slides || s->total <= s->past_length + s->tokens;
    TD_REQUIRE_SIZES(
        builder, s->total >= s->tokens && fits, TD_SIZES(s->total - s->tokens, s->past_length),
        "total_sequence_length is %" PRId64 ", with %" PRId64 " new tokens and a past of %" PRId64,
        s->total, s->tokens, s->past_length);
    s->capacity = TD_MAX(s->total, s->past_length);
    s->is_prompt = s->total == s->tokens && !is_only_a_bound;
}

static void read_window(td_builder *builder, step *s) {
    const int64_t size = td_attr_int(s->node->attrs, "local_window_size");
    TD_REQUIRE(builder, size == -1 || size > 0,
               "local_window_size is %" PRId64 ", but must be -1 or above 0", size);
    TD_REQUIRE(builder,
               td_attr_int(s->node->attrs, "causal") ||
                   (size < 0 && !s->node->inputs[QUERY_SEQLENS]),
               "local_window_size and query_seqlens need causal attention");
    s->window = size > 0 && size < s->total ? size : 0;
    if (!s->slides)
        return;
    TD_REQUIRE(builder, size > 0, "sliding_window_cache needs a local_window_size");
    TD_REQUIRE_SIZES(builder, s->past_length >= size, TD_SIZES(s->past_length, size),
                     "a sliding cache of %" PRId64 " tokens cannot hold a window of %" PRId64,
                     s->past_length, size);
    if (s->node->inputs[ATTENTION_BIAS])
        td_build_fail(builder, TD_UNSUPPORTED,
                      "attention_bias is not supported with a sliding cache");
}

/* The input at `position`, which has a number in [low, high] for each sample, as int64 [batch]. */
static td_value *per_sample(td_builder *builder, const step *s, int position, int64_t low,
                            int64_t high) {
    const td_shape *shape = &s->node->inputs[position]->shape;
    TD_REQUIRE_SIZES(builder, td_shape_count(shape) == s->batch,
                     TD_SIZES(td_shape_sum(shape), s->batch),
                     "%s has the shape %s, for a batch of %" PRId64,
                     s->node->op->inputs[position].name, td_shape_text(shape).text, s->batch);
    return td_reshape(builder, td_input_in_range(builder, s->node, position, low, high),
                      TD_SHAPE(s->batch));
}

/* The checks here are all that keeps AppendToCache within its operands. */
static void read_lengths(td_builder *builder, step *s) {
    const bool is_padded = s->is_prompt || s->node->inputs[QUERY_SEQLENS];
    s->lasts = per_sample(builder, s, SEQLENS_K, is_padded ? 0 : s->tokens - 1, s->total - 1);
    if (s->is_prompt) {
        s->starts = td_filled(builder, TD_INT64, TD_SHAPE(s->batch), 0);
    } else if (!is_padded) {
        s->starts = td_affine(builder, s->lasts, 1, (double)(1 - s->tokens));
    } else {
        td_value *counts = per_sample(builder, s, QUERY_SEQLENS, 0, s->tokens);
        td_value *starts = TD_OP(builder, "Sub", td_plus(builder, s->lasts, 1), counts);
        const int64_t latest =
            s->slides ? s->total : TD_MIN(s->past_length, s->capacity - s->tokens);
        s->starts = td_in_range(builder, starts, "seqlens_k + 1 - query_seqlens", 0, latest);
    }
}

/* ---- Queries and keys ---- */

/* The RMS norm of each head of the queries or the keys. */
static void normalize(td_builder *builder, step *s, int operand) {
    const td_node *node = s->node;
    const int weight = operand == Q ? Q_NORM_WEIGHT : K_NORM_WEIGHT;
    td_require_shape(builder, node, weight, TD_SHAPE(s->width));
    const td_attr *own =
        td_attr_get(node->attrs, operand == Q ? "q_norm_epsilon" : "k_norm_epsilon");
    const double epsilon = own ? own->real : td_attr_float(node->attrs, "qk_norm_epsilon");
    td_value *x = sliced(builder, s->operands[operand]);
    const int64_t hidden = x->shape.sizes[2];
    td_value *heads =
        td_reshape(builder, x, TD_SHAPE(s->batch, s->tokens, hidden / s->width, s->width));
    td_value *y = TD_OP_WITH(builder, "RMSNormalization", TD_ATTRS(TD_FLOAT("epsilon", epsilon)),
                             heads, node->inputs[weight]);
    s->operands[operand] = (columns){td_reshape(builder, y, x->shape), 0, hidden};
}

/* int64 [batch, tokens], counting on from a number for each sample, or one for all. */
static td_value *counting_from(td_builder *builder, const step *s, td_value *firsts) {
    td_value *column = td_along(builder, firsts, 0, 2);
    return s->tokens == 1 ? column : TD_OP(builder, "Add", column, td_arange(builder, s->tokens));
}

/* In a prompt, only the first of position_ids counts. If their rows are longer than the tokens,
 * ONNX Runtime reads them as one list, in which each sample's ids follow those of the one before.
 */
static td_value *positions_of(td_builder *builder, const step *s) {
    const td_node *node = s->node;
    if (!node->inputs[POSITION_IDS])
        return counting_from(builder, s, s->starts);
    td_value *ids = node->inputs[POSITION_IDS];
    td_require_rank(builder, node, POSITION_IDS, 2);
    td_require_shape(builder, node, POSITION_IDS,
                     TD_SHAPE(s->batch, TD_MAX(s->tokens, ids->shape.sizes[1])));
    ids = td_first_elements(builder, ids, TD_SHAPE(s->batch, s->tokens));
    ids = td_in_range(builder, ids, "position_ids", 0, node->inputs[COS_CACHE]->shape.sizes[0] - 1);
    if (!s->is_prompt)
        return ids;
    return counting_from(builder, s, td_slice(builder, td_slice(builder, ids, 0, 0, 1), 1, 0, 1));
}

static td_value *rotated(td_builder *builder, const step *s, td_value *x, td_value *cosines,
                         td_value *sines) {
    const td_attr *attrs =
        TD_ATTRS(TD_INT("num_heads", x->shape.sizes[2] / s->width),
                 TD_INT("interleaved", td_attr_int(s->node->attrs, "rotary_interleaved")),
                 TD_INT("rotary_embedding_dim", 2 * cosines->shape.sizes[2]));
    return TD_OP_WITH(builder, "RotaryEmbedding", attrs, x, cosines, sines);
}

/* Packed operands are rotated whole, which costs less than taking them apart. The values are still
 * read from the original. */
static void rotate(td_builder *builder, step *s) {
    const td_node *node = s->node;
    td_value *cosines = node->inputs[COS_CACHE], *sines = node->inputs[SIN_CACHE];
    TD_REQUIRE(builder, cosines && sines, "do_rotary needs cos_cache and sin_cache");
    td_require_rank(builder, node, COS_CACHE, 2);
    td_require_shape(builder, node, SIN_CACHE, cosines->shape);
    td_value *positions = positions_of(builder, s);
    cosines = TD_OP(builder, "Gather", cosines, positions);
    sines = TD_OP(builder, "Gather", sines, positions);
    columns *q = &s->operands[Q], *k = &s->operands[K];
    const bool is_packed = k->source == q->source;
    q->source = rotated(builder, s, q->source, cosines, sines);
    k->source = is_packed ? q->source : rotated(builder, s, k->source, cosines, sines);
}

/* ---- The cache ---- */

/* The present keys or values. */
static td_value *append_to_cache(td_builder *builder, const step *s, int operand) {
    const columns new = s->operands[operand];
    td_value *past = s->node->inputs[operand == K ? PAST_KEY : PAST_VALUE];
    if (s->past_length == 0)
        past =
            td_filled(builder, new.source->dtype, TD_SHAPE(s->batch, s->key_heads, 0, s->width), 0);
    const td_attr *attrs =
        TD_ATTRS(TD_INT("length", s->capacity), TD_INT("first_column", new.first));
    return TD_OP_WITH(builder, "AppendToCache", attrs, past, new.source, s->starts);
}

/* How many of its first tokens a sample of each length has dropped from a sliding cache. A full
 * cache drops at once all that the next token's window does not need. */
static td_value *dropped_at(td_builder *builder, const step *s, td_value *lengths) {
    const int64_t at_once = s->past_length - td_attr_int(s->node->attrs, "local_window_size") + 1;
    td_value *excess = td_plus(builder, lengths, (double)(at_once - 1 - s->past_length));
    td_value *times =
        td_with_number(builder, "Div", td_with_number(builder, "Max", excess, 0), (double)at_once);
    return td_times(builder, times, (double)at_once);
}

/* Makes the step one on a cache that has room for all the new tokens, and begins with the first
 * that the past holds. Returns how many tokens each sample must then drop. */
static td_value *unslide(td_builder *builder, step *s) {
    td_value *before = dropped_at(builder, s, s->starts);
    td_value *after = dropped_at(builder, s, td_plus(builder, s->lasts, 1));
    s->starts = TD_OP(builder, "Sub", s->starts, before);
    s->lasts = TD_OP(builder, "Sub", s->lasts, before);
    s->capacity = s->past_length + s->tokens;
    s->total = TD_MIN(s->total, s->capacity);
    return TD_OP(builder, "Sub", after, before);
}

/* What follows the tokens that a sample keeps is unspecified. */
static td_value *slide(td_builder *builder, const step *s, td_value *cache, td_value *dropped) {
    td_value *places = td_along(builder, td_arange(builder, s->past_length), TD_TOKEN_AXIS, 4);
    places = TD_OP(builder, "Add", places, td_along(builder, dropped, TD_BATCH_AXIS, 4));
    return td_gather_tokens(builder, cache,
                            td_with_number(builder, "Min", places, (double)(s->capacity - 1)));
}

/* ---- Which keys a query sees ---- */

/* The operands of the attention. Causality is a bound on the distance from a query to a key
 * wherever it can be, so that `is_visible` needs only one row for each sample. */
typedef struct {
    td_value *keys, *values; /* [batch, key heads, total, width] */
    td_value *is_visible;
    int64_t left_window, right_window; /* -1 for none */
} view;

/* Whether each key is among the last `window`, or any number if that is 0, up to `newest`. That is
 * int64 [batch] or [batch, tokens]. */
static td_value *is_up_to(td_builder *builder, const step *s, td_value *newest, int64_t window) {
    const int64_t rows = newest->shape.rank == 2 ? s->tokens : 1;
    newest = td_reshape(builder, newest, TD_SHAPE(s->batch, 1, rows, 1));
    td_value *places = td_arange(builder, s->total);
    td_value *is_visible = TD_OP(builder, "LessOrEqual", places, newest);
    if (window == 0)
        return is_visible;
    td_value *is_recent =
        TD_OP(builder, "Greater", places, td_plus(builder, newest, -(double)window));
    return TD_OP(builder, "And", is_visible, is_recent);
}

/* Several tokens that follow a past lie at a place that only a run knows. So a second copy of them
 * goes at the very end, where causality is a fixed bound, and the gap before that is hidden. */
static void move_new_tokens_last(td_builder *builder, const step *s, view *v) {
    const int64_t first_new = s->total - s->tokens;
    td_value **caches[] = {[K] = &v->keys, [V] = &v->values};
    for (int i = K; i <= V; i++) {
        td_value *old = td_slice(builder, *caches[i], TD_TOKEN_AXIS, 0, first_new);
        td_value *new = td_split_heads(builder, sliced(builder, s->operands[i]), s->key_heads);
        *caches[i] = td_concat(builder, TD_TOKEN_AXIS, TD_VALUES(old, new));
    }
    td_value *is_new =
        td_with_number(builder, "GreaterOrEqual", td_arange(builder, s->total), (double)first_new);
    td_value *is_old = is_up_to(builder, s, td_plus(builder, s->starts, -1), 0);
    v->is_visible = TD_OP(builder, "Or", is_old, is_new);
    v->right_window = first_new;
}

static view view_of_cache(td_builder *builder, const step *s, td_value *keys, td_value *values) {
    td_value *const *in = s->node->inputs;
    view v = {td_slice(builder, keys, TD_TOKEN_AXIS, 0, s->total),
              td_slice(builder, values, TD_TOKEN_AXIS, 0, s->total), NULL, -1, -1};
    if (s->tokens == 1 || !td_attr_int(s->node->attrs, "causal")) {
        v.is_visible = is_up_to(builder, s, s->lasts, s->window);
    } else if (s->is_prompt) {
        v.is_visible = is_up_to(builder, s, s->lasts, 0);
        v.left_window = s->window - 1;
        v.right_window = 0;
    } else if (s->window == 0 && !in[ATTENTION_BIAS] && !in[QUERY_SEQLENS]) {
        move_new_tokens_last(builder, s, &v);
    } else {
        v.is_visible = is_up_to(builder, s, counting_from(builder, s, s->starts), s->window);
    }
    return v;
}

/* ---- Attention ---- */

/* A sink is one more score in each softmax, which has no value. So it only takes a share of the
 * weight from the keys. Smoothing is a sink of 0. */
static bool has_sinks(const td_node *node) {
    return node->inputs[HEAD_SINK] || td_attr_int(node->attrs, "smooth_softmax") == 1;
}

static td_value *drain_into_sinks(td_builder *builder, const step *s, td_value *y,
                                  td_value *scores) {
    td_value *sinks = s->node->inputs[HEAD_SINK];
    td_require_shape(builder, s->node, HEAD_SINK, TD_SHAPE(s->heads));
    td_value *lead = TD_OP(builder, "ReduceLogSumExp", scores, TD_INT_LIST(builder, -1));
    if (sinks)
        lead = TD_OP(builder, "Sub", lead, td_along(builder, sinks, TD_HEAD_AXIS, 4));
    td_value *kept =
        td_move_axis(builder, TD_OP(builder, "Sigmoid", lead), TD_HEAD_AXIS, TD_TOKEN_AXIS);
    td_value *by_heads = td_reshape(builder, y, TD_SHAPE(s->batch, s->tokens, s->heads, s->width));
    return td_reshape(builder, TD_OP(builder, "Mul", by_heads, kept), y->shape);
}

static td_value *attend(td_builder *builder, const step *s, const view *v) {
    enum { RESULT, SCORES = 3, AFTER_MASKING = 2 };
    const td_node *node = s->node;
    td_value *mask = v->is_visible, *bias = node->inputs[ATTENTION_BIAS];
    td_require_attention_bias(builder, node, ATTENTION_BIAS,
                              &TD_SHAPE(s->batch, s->heads, s->tokens, s->total));
    if (bias)
        mask = TD_OP(builder, "Where", mask, bias, td_number(builder, bias, -INFINITY));
    const td_attr *attrs = TD_ATTRS(TD_INT("q_num_heads", s->heads), td_scale_attr(node),
                                    TD_FLOAT("softcap", td_attr_float(node->attrs, "softcap")),
                                    TD_INT("left_window_size", v->left_window),
                                    TD_INT("right_window_size", v->right_window),
                                    TD_INT("qk_matmul_output_mode", AFTER_MASKING));
    td_value *queries = sliced(builder, s->operands[Q]), *results[SCORES + 1];
    td_emit_many(builder, "MixedAttention", attrs, TD_VALUES(queries, v->keys, v->values, mask),
                 results, has_sinks(node) ? SCORES + 1 : 1);
    return has_sinks(node) ? drain_into_sinks(builder, s, results[RESULT], results[SCORES])
                           : results[RESULT];
}

static void expand_group_query(td_builder *builder, const td_node *node, td_value **outputs) {
    step s = {node};
    read_operands(builder, &s);
    read_cache_sizes(builder, &s);
    read_window(builder, &s);
    read_lengths(builder, &s);
    td_require_together(builder, node, Q_NORM_WEIGHT, K_NORM_WEIGHT);
    for (int i = Q; i <= K && node->inputs[Q_NORM_WEIGHT]; i++)
        normalize(builder, &s, i);
    if (td_attr_int(node->attrs, "do_rotary"))
        rotate(builder, &s);

    td_value *dropped = s.slides ? unslide(builder, &s) : NULL;
    td_value *keys = append_to_cache(builder, &s, K), *values = append_to_cache(builder, &s, V);
    view v = view_of_cache(builder, &s, keys, values);
    outputs[OUTPUT] = attend(builder, &s, &v);
    outputs[PRESENT_KEY] = dropped ? slide(builder, &s, keys, dropped) : keys;
    outputs[PRESENT_VALUE] = dropped ? slide(builder, &s, values, dropped) : values;
}

#define OPTIONAL_FLOATS(name)                                                                      \
    { name, TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE }

static const td_op ops[] = {
    {"com.microsoft.GroupQueryAttention",
     .inputs = {{"query", TD_FLOATS},
                OPTIONAL_FLOATS("key"),
                OPTIONAL_FLOATS("value"),
                OPTIONAL_FLOATS("past_key"),
                OPTIONAL_FLOATS("past_value"),
                {"seqlens_k", TD_INDICES},
                {"total_sequence_length", TD_ONLY(TD_INT32), TD_SIZING},
                OPTIONAL_FLOATS("cos_cache"),
                OPTIONAL_FLOATS("sin_cache"),
                {"position_ids", TD_INDICES, TD_OPTIONAL},
                OPTIONAL_FLOATS("attention_bias"),
                OPTIONAL_FLOATS("head_sink"),
                OPTIONAL_FLOATS("k_scale"),
                OPTIONAL_FLOATS("v_scale"),
                OPTIONAL_FLOATS("q_norm_weight"),
                OPTIONAL_FLOATS("k_norm_weight"),
                {"query_seqlens", TD_INDICES, TD_OPTIONAL}},
     .outputs = {{"output"},
                 {"present_key", 0, TD_OPTIONAL},
                 {"present_value", 0, TD_OPTIONAL},
                 {"output_qk", 0, TD_OPTIONAL}},
     .attrs = {{TD_REQUIRED_ATTR("num_heads", TD_ATTR_INT), TD_POSITIVE},
               {TD_REQUIRED_ATTR("kv_num_heads", TD_ATTR_INT), TD_POSITIVE},
               {TD_FLOAT("scale", 0)},
               {TD_FLOAT("softcap", 0)},
               {TD_INT("causal", 1), .range = TD_FLAG},
               {TD_INT("local_window_size", -1)},
               {TD_INT("do_rotary", 0), .range = TD_FLAG},
               {TD_INT("rotary_interleaved", 0), .range = TD_FLAG},
               {TD_INT("smooth_softmax", -1)},
               {TD_INT("qk_output", 0)},
               {TD_INT("sliding_window_cache", 0), .range = TD_FLAG},
               {TD_INT("kv_cache_bit_width", 0)},
               {TD_STRING("k_quant_type", "NONE")},
               {TD_STRING("v_quant_type", "NONE")},
               {TD_FLOAT("qk_norm_epsilon", 1e-6)},
               {TD_OPTIONAL_ATTR("q_norm_epsilon", TD_ATTR_FLOAT)},
               {TD_OPTIONAL_ATTR("k_norm_epsilon", TD_ATTR_FLOAT)}},
     .expand = expand_group_query,
     TD_LACKS("k_scale|v_scale|kv_cache_bit_width|k_quant_type|v_quant_type|qk_output")},
};
TD_REGISTER_OPS(ops);
