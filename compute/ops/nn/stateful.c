/* CausalConvWithState and LinearAttention: the layers of linear transformers, which carry a state
 * of fixed size from one call to the next. The convolution's state is its last inputs. Linear
 * attention's is a matrix S for each head, and it is unrolled over the tokens:
 *
 *     S = exp(decay) * S            if the rule is gated
 *     v = beta * (v - k S)          if it is a delta rule
 *     S = S + k' v
 *     output = scale * q S */
#include "compute/ops/common/expansion.h"

#include <math.h>
#include <string.h>

enum { INPUT, WEIGHT, BIAS, HISTORY };

static td_value *convolve_channels(td_builder *builder, const td_node *node, td_value *padded) {
    int64_t dilation = td_attr_int(node->attrs, "dilation");
    td_value *bias = node->inputs[BIAS] ? td_widen_half(builder, node->inputs[BIAS]) : NULL;
    td_value *y = TD_OP_WITH(
        builder, "Conv",
        TD_ATTRS(TD_INT("group", padded->shape.sizes[1]), TD_INTS("dilations", &dilation, 1)),
        td_widen_half(builder, padded), td_widen_half(builder, node->inputs[WEIGHT]), bias);
    if (!td_attr_is(node->attrs, "activation", "none"))
        y = TD_OP(builder, "Swish", y);
    return td_cast(builder, y, padded->dtype);
}

static void expand_causal_conv(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[INPUT], *history = node->inputs[HISTORY];
    td_require_rank(builder, node, INPUT, 3);
    td_require_rank(builder, node, WEIGHT, 3);
    const int64_t channels = x->shape.sizes[1], length = x->shape.sizes[2];
    const int64_t taps = node->inputs[WEIGHT]->shape.sizes[2];
    TD_REQUIRE(builder, taps > 0, "weight has size 0 along axis 2 and needs 1 or more");
    td_require_shape(builder, node, WEIGHT, TD_SHAPE(channels, 1, taps));
    td_require_shape(builder, node, BIAS, TD_SHAPE(channels));
    td_shape gaps =
        td_checked_shape(builder, TD_SHAPE(taps - 1, td_attr_int(node->attrs, "dilation")));
    const int64_t kept = td_shape_count(&gaps);
    td_shape state = td_checked_shape(builder, TD_SHAPE(x->shape.sizes[0], channels, kept));
    td_require_shape(builder, node, HISTORY, state);

    td_value *padded = td_concat(
        builder, 2, TD_VALUES(history ? history : td_filled(builder, x->dtype, state, 0), x));
    outputs[0] = td_shape_count(&x->shape) > 0 ? convolve_channels(builder, node, padded) : x;
    outputs[1] = td_slice(builder, padded, 2, length, length + kept);
}

enum { QUERY, KEY, VALUE, PAST_STATE, DECAY, BETA };
enum { OUTPUT, PRESENT_STATE, STATES };

typedef struct {
    int64_t batch, tokens, key_width, value_width;
    int64_t query_heads, key_heads, state_heads;
    td_dtype working;
} layer;

static int64_t head_width(td_builder *builder, const td_node *node, int input, int64_t heads) {
    td_require_rank(builder, node, input, 3);
    int64_t width = node->inputs[input]->shape.sizes[2];
    TD_REQUIRE_SIZES(builder, width > 0 && width % heads == 0, TD_SIZES(width, heads),
                     "%s, of width %" PRId64 ", does not split into %" PRId64 " heads",
                     node->op->inputs[input].name, width, heads);
    return width / heads;
}

static layer describe(td_builder *builder, const td_node *node) {
    layer l = {.query_heads = td_attr_int(node->attrs, "q_num_heads"),
               .key_heads = td_attr_int(node->attrs, "kv_num_heads"),
               .state_heads = td_attr_int(node->attrs, "v_num_heads"),
               .working = td_working_dtype(node->inputs[QUERY]->dtype)};
    TD_REQUIRE(builder, l.state_heads == 0 || l.query_heads == l.key_heads,
               "with v_num_heads, q_num_heads and kv_num_heads must be equal");
    l.state_heads = l.state_heads ? l.state_heads : l.key_heads;
    TD_REQUIRE_SIZES(builder, l.query_heads % l.key_heads == 0 && l.state_heads % l.key_heads == 0,
                     TD_SIZES(l.query_heads, l.state_heads),
                     "%" PRId64 " query heads and %" PRId64 " value heads do not share %" PRId64
                     " key heads evenly",
                     l.query_heads, l.state_heads, l.key_heads);
    l.key_width = head_width(builder, node, QUERY, l.query_heads);
    l.value_width = head_width(builder, node, VALUE, l.state_heads);
    l.batch = node->inputs[QUERY]->shape.sizes[0];
    l.tokens = node->inputs[QUERY]->shape.sizes[1];
    td_require_shape(builder, node, KEY, TD_SHAPE(l.batch, l.tokens, l.key_heads * l.key_width));
    td_require_shape(builder, node, VALUE,
                     TD_SHAPE(l.batch, l.tokens, l.state_heads * l.value_width));
    return l;
}

/* Checks a gate, which must be given just if the update rule's name contains `word`. Its width is
 * `other_width` or the number of state heads. */
static void check_gate(td_builder *builder, const td_node *node, int input, const char *word,
                       const layer *l, int64_t other_width) {
    const td_value *gate = node->inputs[input];
    const char *rule = td_attr_string(node->attrs, "update_rule");
    TD_REQUIRE(builder, !gate == !strstr(rule, word), "the update rule %s %s %s", rule,
               gate ? "takes no" : "needs", node->op->inputs[input].name);
    bool is_other = gate && gate->shape.rank == 3 && gate->shape.sizes[2] == other_width;
    td_require_shape(builder, node, input,
                     TD_SHAPE(l->batch, l->tokens, is_other ? other_width : l->state_heads));
}

/* For each token, an input's [batch, state heads, rows, columns]. Each of its own `heads` serves a
 * run of adjacent state heads. */
static td_value **by_token(td_builder *builder, const layer *l, td_value *x, int64_t heads,
                           int64_t rows, int64_t columns) {
    x = td_move_axis(builder, td_cast(builder, x, l->working), 1, 0);
    x = td_reshape(builder, x, TD_SHAPE(l->tokens, l->batch, heads, 1, rows * columns));
    td_shape repeated = x->shape;
    repeated.sizes[3] = l->state_heads / heads;
    x = td_broadcast_to(builder, x, td_checked_shape(builder, repeated));
    return td_unstack(
        builder,
        td_reshape(builder, x, TD_SHAPE(l->tokens, l->batch, l->state_heads, rows, columns)));
}

/* Fills `states` and `read` with the state after each token, and with q S. */
static void unroll_tokens(td_builder *builder, const td_node *node, const layer *l, td_value *state,
                          td_value **states, td_value **read) {
    td_value *const *in = node->inputs, **decays = NULL, **rates = NULL;
    td_value **queries =
        by_token(builder, l, in[QUERY], l->key_heads, l->query_heads / l->key_heads, l->key_width);
    td_value **keys = by_token(builder, l, in[KEY], l->key_heads, 1, l->key_width);
    td_value **values = by_token(builder, l, in[VALUE], l->state_heads, 1, l->value_width);
    if (in[DECAY])
        decays = by_token(builder, l, TD_OP(builder, "Exp", td_widen_half(builder, in[DECAY])),
                          l->state_heads, in[DECAY]->shape.sizes[2] / l->state_heads, 1);
    if (in[BETA])
        rates = by_token(builder, l, in[BETA], in[BETA]->shape.sizes[2], 1, 1);

    const td_shape column = TD_SHAPE(l->batch, l->state_heads, l->key_width, 1);
    for (int64_t t = 0; t < l->tokens; t++) {
        td_value *update = values[t];
        if (decays)
            state = TD_OP(builder, "Mul", state, decays[t]);
        if (rates) {
            td_value *recalled = TD_OP(builder, "MatMul", keys[t], state);
            update = TD_OP(builder, "Mul", TD_OP(builder, "Sub", update, recalled), rates[t]);
        }
        update = TD_OP(builder, "Mul", td_reshape(builder, keys[t], column), update);
        state = TD_OP(builder, "Add", state, update);
        states[t] = state;
        read[t] = TD_OP(builder, "MatMul", queries[t], state);
    }
}

/* Stacks a value for each token into `shape`, which begins [batch, tokens]. */
static td_value *over_tokens(td_builder *builder, const layer *l, td_value **parts,
                             td_shape shape) {
    shape = td_checked_shape(builder, shape);
    return l->tokens > 0
               ? td_reshape(builder, td_stack(builder, 1, parts, (size_t)l->tokens), shape)
               : td_filled(builder, l->working, shape, 0);
}

/* Unrolled, as Scan is. */
static void expand_linear_attention(td_builder *builder, const td_node *node, td_value **outputs) {
    const layer l = describe(builder, node);
    const td_shape shape =
        td_checked_shape(builder, TD_SHAPE(l.batch, l.state_heads, l.key_width, l.value_width));
    td_require_shape(builder, node, PAST_STATE, shape);
    check_gate(builder, node, DECAY, "gated", &l, l.state_heads * l.key_width);
    check_gate(builder, node, BETA, "delta", &l, 1);

    td_dtype dtype = node->inputs[QUERY]->dtype;
    td_value *past = node->inputs[PAST_STATE];
    past = past ? past : td_filled(builder, dtype, shape, 0);
    td_value **states = td_build_alloc(builder, (size_t)l.tokens, sizeof(td_value *));
    td_value **read = td_build_alloc(builder, (size_t)l.tokens, sizeof(td_value *));
    unroll_tokens(builder, node, &l, td_cast(builder, past, l.working), states, read);

    double scale = td_attr_float(node->attrs, "scale");
    scale = scale != 0 ? scale : 1 / sqrt((double)l.key_width);
    td_shape heads =
        td_checked_shape(builder, TD_SHAPE(TD_MAX(l.query_heads, l.state_heads), l.value_width));
    td_value *y =
        over_tokens(builder, &l, read, TD_SHAPE(l.batch, l.tokens, td_shape_count(&heads)));
    outputs[OUTPUT] = td_cast(builder, td_times(builder, y, scale), dtype);
    outputs[PRESENT_STATE] =
        l.tokens > 0 ? td_cast(builder, states[l.tokens - 1], past->dtype) : past;
    if (node->output_count > STATES && node->outputs[STATES]) {
        td_shape all = TD_SHAPE(l.batch, l.tokens, l.state_heads, l.key_width, l.value_width);
        outputs[STATES] = td_cast(builder, over_tokens(builder, &l, states, all), past->dtype);
    }
}

static const td_op ops[] = {
    {"CausalConvWithState",
     .inputs = {{"input", TD_FLOATS},
                {"weight", TD_FLOATS, TD_SAME_DTYPE},
                {"bias", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE},
                {"past_state", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"output"}, {"present_state"}},
     .attrs = {{TD_STRING("activation", "none"), .choices = "none|silu|swish"},
               {TD_INT("dilation", 1), .range = TD_POSITIVE}},
     .expand = expand_causal_conv},
    {"LinearAttention",
     .inputs = {{"query", TD_FLOATS},
                {"key", TD_FLOATS, TD_SAME_DTYPE},
                {"value", TD_FLOATS, TD_SAME_DTYPE},
                {"past_state", TD_FLOATS, TD_OPTIONAL},
                {"decay", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE},
                {"beta", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"output"}, {"present_state"}, {"states", 0, TD_OPTIONAL}},
     .attrs = {{TD_REQUIRED_ATTR("q_num_heads", TD_ATTR_INT), TD_POSITIVE},
               {TD_REQUIRED_ATTR("kv_num_heads", TD_ATTR_INT), TD_POSITIVE},
               {TD_INT("v_num_heads", 0), .range = TD_NOT_NEGATIVE},
               {TD_STRING("update_rule", "gated_delta"),
                .choices = "linear|gated|delta|gated_delta"},
               {TD_FLOAT("scale", 0)},
               {TD_INT("chunk_size", 64)}},
     .expand = expand_linear_attention},
};
TD_REGISTER_OPS(ops);
