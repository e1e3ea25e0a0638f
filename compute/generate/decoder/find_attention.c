/* The fused ops expand into TiledAttention, which is first spelled out, so there is one form to
 * match. Each product whose right operand is a cache and whose left one is a softmax is then an
 * attention's last. The match goes back from there through the softmax, the masks and the scale to
 * the first product. Exporters copy and repeat heads in many ways, so each operand is followed
 * through its copies, as strides, and only those are checked. */
#include "compute/generate/decoder/find_attention.h"

#include "compute/core/schema.h"
#include "compute/generate/decoder/side_graph.h"
#include "compute/graph/builder/driver.h"
#include "compute/ops/math/product.h"
#include "compute/ops/nn/attention.h"
#include "compute/passes/strides.h"

/* Bounds each search backwards. */
#define MOST_OPS_BACK 32

enum { TOKEN_AXIS = 2 }; /* of a cache */

/* One attention, as far as it has been matched. */
typedef struct {
    td_trace *trace;
    td_builder *builder;
    const td_node *mixing, *softmax;
    int64_t key_count; /* in the probe */
    td_cached_layer layer;
    td_mask_rule mask;
} match;

#define REQUIRE(m, condition, reason)                                                              \
    ((condition) ? (void)0 : td_refuse_node((m)->builder, (m)->softmax, reason))

static td_value *input_of(const td_node *node, size_t position) {
    return td_value_current(node->inputs[position]);
}

static bool is_produced_by(const td_value *value, const char *ops) {
    return value->producer && td_is_one_of(value->producer->op->name, ops);
}

/* Whether the node gives its operand's elements in their order, or floats for its floats. */
static bool passes_on(const td_node *node) {
    if (td_node_is(node, "Cast"))
        return td_dtype_in(node->inputs[0]->dtype, TD_FLOATS) &&
               td_dtype_in(node->outputs[0]->dtype, TD_FLOATS);
    return td_node_is(node, "View") || td_node_is(node, "StopGradient");
}

static td_value *behind_views(td_value *value) {
    while (value->producer && passes_on(value->producer))
        value = input_of(value->producer, 0);
    return value;
}

static bool is_scalar_of(const td_value *value, double wanted) {
    double scalar = 0;
    return td_is_scalar(value, &scalar) && scalar == wanted;
}

static bool is_hiding(const td_value *value, double *bias) {
    return td_is_scalar(value, bias) && *bias <= TD_HIDING_BIAS;
}

/* What a multiplication by a number, which changes no shape, multiplies; or NULL. */
static td_value *unscaled(const td_value *value, double *scale) {
    double product = *scale;
    td_value *operand = value->producer ? td_scaled_operand(value->producer, &product) : NULL;
    if (!operand || !td_dtype_in(value->dtype, TD_FLOATS))
        return NULL;
    *scale = product;
    return td_value_current(operand);
}

/* ---- The operands of the two products ---- */

/* A product, with its B followed back to what that is a copy of. */
typedef struct {
    td_loops loops;
    td_value *source;
    double scale;
} followed;

static followed follow_copies(const td_node *product) {
    followed f = {td_product_loops(product->attrs), input_of(product, TD_B), 1};
    for (int back = 0; back < MOST_OPS_BACK; back++) {
        f.source = behind_views(f.source);
        td_value *earlier = unscaled(f.source, &f.scale);
        if (!earlier && is_produced_by(f.source, "Expand|StridedRead|Transpose")) {
            const td_strided copy = td_strided_of_node(f.source->producer);
            if (td_loops_follow(&f.loops, TD_B, copy.shape, copy.from))
                earlier = input_of(f.source->producer, 0);
        }
        if (!earlier)
            break;
        f.source = earlier;
    }
    return f;
}

/* The past that the value extends by the new token; or NULL. */
static const td_trace_parameter *extended_past(const td_trace *trace, const td_value *value) {
    if (!is_produced_by(value, "AppendToCache|Concat"))
        return NULL;
    const td_trace_parameter *past =
        td_trace_parameter_of(trace, behind_views(input_of(value->producer, 0)));
    return past && past->present ? past : NULL;
}

/* The side value, if it depends on the feeds alone; or NULL. */
static td_trace_value *encoder_value(const td_trace *trace, const td_value *value) {
    const td_trace_parameter *parameter = td_trace_parameter_of(trace, value);
    return parameter && parameter->value->depends == TD_ON_FEEDS ? parameter->value : NULL;
}

/* Where the operands start for one query head. Those run over the batch, and then over the rows. */
static void locate_head(const td_loops *loops, int64_t head, int64_t offsets[TD_LOOP_OPERANDS]) {
    td_loops_locate(loops, head / loops->sizes[TD_ROWS], offsets);
    for (int operand = TD_A; operand <= TD_Y; operand++)
        offsets[operand] +=
            head % loops->sizes[TD_ROWS] * loops->operands[operand].strides[TD_ROWS];
}

/* Checks that A and Y have the heads one after another, and that B serves them in equal groups.
 * Returns where B's heads lie, and gives the number of them. */
static td_encoder_operand check_heads(const match *m, const followed *f, int key_loop,
                                      int64_t *key_heads) {
    const td_loops *loops = &f->loops;
    const int64_t heads = m->layer.heads, *strides = loops->operands[TD_B].strides;
    REQUIRE(m,
            td_loops_batch_count(loops) * loops->sizes[TD_ROWS] == heads &&
                loops->sizes[key_loop] == m->key_count &&
                td_loops_are_adjacent(loops, TD_A, TD_DEPTH) &&
                td_loops_are_adjacent(loops, TD_Y, TD_COLUMNS),
            "its products do not take one row for each head");
    td_encoder_operand b = {.count = td_shape_count(&f->source->shape),
                            .offset = loops->operands[TD_B].offset,
                            .key_stride = strides[key_loop],
                            .width_stride = strides[key_loop == TD_DEPTH ? TD_COLUMNS : TD_DEPTH]};
    int64_t group = heads, at[TD_LOOP_OPERANDS];
    for (int64_t head = 0; head < heads; head++) {
        locate_head(loops, head, at);
        if (head > 0 && group == heads && at[TD_B] != b.offset) {
            group = head;
            b.head_stride = at[TD_B] - b.offset;
        }
        REQUIRE(m,
                at[TD_A] == head * loops->sizes[TD_DEPTH] &&
                    at[TD_Y] == head * loops->sizes[TD_COLUMNS] && heads % group == 0 &&
                    at[TD_B] == b.offset + (head / group * b.head_stride),
                "its heads are not in order");
    }
    *key_heads = heads / group;
    return b;
}

/* The earliest value that has these elements side by side, from `*column` on. */
static td_value *with_columns(td_value *value, int64_t *column) {
    for (int back = 0; back < MOST_OPS_BACK && is_produced_by(value, "StridedRead|Transpose|View");
         back++) {
        if (!td_node_is(value->producer, "View")) {
            td_strided copy = td_strided_of_node(value->producer);
            td_strided_simplify(&copy);
            if (copy.shape.rank != 1 || copy.from.strides[0] != 1)
                break;
            *column += copy.from.offset;
        }
        value = input_of(value->producer, 0);
    }
    return value;
}

/* A float16 cache need not be rounded. */
static td_value *as_operand(const match *m, td_value *value, int64_t *column) {
    value = with_columns(value, column);
    return value->unrounded ? td_value_current(value->unrounded)
                            : td_cast(m->builder, value, TD_FLOAT32);
}

/* Checks that the product reads all of a cache, which the graph then gives as its present. Returns
 * what holds the new token's heads. */
static td_value *new_heads(match *m, const followed *f, td_encoder_operand b, int operand) {
    const td_trace_parameter *past = extended_past(m->trace, f->source);
    REQUIRE(m, past != NULL, "its keys or values are not a past and the new token's");
    const td_node *append = f->source->producer;
    const int64_t width = operand == TD_CACHED_K ? m->layer.key_width : m->layer.value_width;
    td_shape shape = TD_SHAPE(1, m->layer.key_heads, m->key_count, width);
    REQUIRE(m,
            td_shape_equal(&f->source->shape, &shape) && b.offset == 0 && b.key_stride == width &&
                (width == 1 || b.width_stride == 1) &&
                (m->layer.key_heads == 1 || b.head_stride == m->key_count * width),
            "it does not read its cache as [batch, heads, tokens, width]");
    shape.sizes[TOKEN_AXIS]--;
    REQUIRE(m,
            td_shape_equal(&past->value->in_step->shape, &shape) &&
                td_shape_equal(&append->inputs[0]->shape, &shape) &&
                (append->input_count == 2 || !td_node_is(append, "Concat")),
            "it does not extend its cache by one token");
    REQUIRE(m,
            past->present->in_step &&
                behind_views(td_value_current(past->present->in_step)) == f->source &&
                (operand == TD_CACHED_K || past->present->kept == m->mask.kept),
            "the graph's present is not the cache that it reads");
    m->mask.kept = past->present->kept;
    int64_t *column = &m->layer.columns[operand - TD_CACHED_Q];
    *column = td_attr_int_or(append->attrs, "first_column", 0);
    return as_operand(m, input_of(append, 1), column);
}

/* ---- Masks ---- */

/* A fused op's window hides no key in the probes unless it is very short, so it is read from the
 * op.
 */
static int64_t window_of(const td_node *origin) {
    enum { PAST_KEY = 4 };
    if (origin && td_node_is(origin, "com.microsoft.GroupQueryAttention"))
        return TD_MAX(0, td_attr_int(origin->attrs, "local_window_size"));
    if (origin && td_node_is(origin, "Attention") && origin->inputs[PAST_KEY])
        return TD_MIN(td_attr_int(origin->attrs, "left_window_size"), TD_MAX_ELEMENTS) + 1;
    return 0;
}

/* A constant, which only a fused op makes, must leave alone every key in the window. */
static void check_constant_mask(const match *m, const td_value *mask, int kind) {
    const int64_t count = td_shape_count(&mask->shape), window = m->mask.window;
    for (int64_t i = 0; i < count; i++) {
        const bool is_in_window =
            count == 1 || window == 0 || i % m->key_count >= m->key_count - window;
        const bool is_set = td_tensor_double(mask->constant, i) != 0;
        REQUIRE(m, !is_in_window || is_set == (kind == TD_HIDES_IF_FALSE),
                "a constant masks its scores");
    }
}

static void add_term(match *m, td_value *mask, int kind, double number) {
    const td_shape *shape = &mask->shape;
    const int64_t count = td_shape_count(shape), heads = count / m->key_count;
    REQUIRE(m,
            count == 1 || (shape->sizes[shape->rank - 1] == m->key_count &&
                           (heads == 1 || heads == m->layer.heads)),
            "a mask has neither one row of keys nor one for each head");
    mask = behind_views(mask);
    if (kind != TD_ADDS && is_produced_by(mask, "Greater") &&
        is_scalar_of(input_of(mask->producer, 1), 0))
        mask = behind_views(input_of(mask->producer, 0));
    if (td_is_readable_constant(mask)) {
        check_constant_mask(m, mask, kind);
        return;
    }
    const td_trace_parameter *side = td_trace_parameter_of(m->trace, mask);
    REQUIRE(m, side && !side->present && count > 1 && m->mask.term_count < TD_MOST_MASK_TERMS,
            "its mask does not follow from the position and the feeds alone");
    m->mask.terms[m->mask.term_count++] =
        (td_mask_term){td_side_slot(m->trace, side->value, true), heads, kind, (float)number};
}

/* If the node is Where(condition, x, a hiding number), or the other way round, it adds that term
 * and returns x. Otherwise NULL. */
static td_value *add_choice(match *m, const td_value *value) {
    const td_node *where = td_produced_by(value, "Where");
    double bias = 0;
    for (size_t hiding = 1; where && hiding <= 2; hiding++)
        if (is_hiding(input_of(where, hiding), &bias)) {
            add_term(m, input_of(where, 0), hiding == 1 ? TD_HIDES_IF_TRUE : TD_HIDES_IF_FALSE,
                     bias);
            return input_of(where, 3 - hiding);
        }
    return NULL;
}

/* A fused op's expansion may have chosen among its masks, and added them up. */
static void add_bias(match *m, td_value *bias, double factor, int ops_left) {
    const td_value *made = behind_views(bias);
    REQUIRE(m, ops_left > 0, "its mask takes too many ops");
    td_value *chosen = add_choice(m, made);
    if (chosen) {
        add_bias(m, chosen, factor, ops_left / 2);
    } else if (is_produced_by(made, "Add")) {
        add_bias(m, input_of(made->producer, 0), factor, ops_left / 2);
        add_bias(m, input_of(made->producer, 1), factor, ops_left / 2);
    } else {
        add_term(m, bias, TD_ADDS, factor);
    }
}

/* ---- From the softmax back to the first product ---- */

/* Where(is the row all hidden, 0, x), which keeps NaN out of a row that sees no key. */
static td_value *behind_guard(td_value *value) {
    value = behind_views(value);
    const td_node *where = td_produced_by(value, "Where");
    if (!where || !is_scalar_of(input_of(where, 1), 0))
        return value;
    const td_value *test = input_of(where, 0);
    const bool guards = is_produced_by(test, "IsNaN") ||
                        (is_produced_by(test, "Equal") &&
                         is_produced_by(behind_views(input_of(test->producer, 0)), "Reduce"));
    return guards ? behind_views(input_of(where, 2)) : value;
}

/* Whether a product is behind the value, as it is behind scores and not behind a mask. */
static bool is_scores(td_value *value, int ops_left) {
    value = behind_views(value);
    if (ops_left == 0 || !is_produced_by(value, "Add|Div|Maximum|Mul|Tanh|Where"))
        return is_produced_by(value, "Product");
    for (size_t i = 0; i < value->producer->input_count; i++)
        if (is_scores(input_of(value->producer, i), ops_left - 1))
            return true;
    return false;
}

/* What the op that gives the scores was applied to, having noted what it does. */
static td_value *undo_score_op(match *m, const td_value *scores) {
    enum { MOST_OPS_BEHIND_MASK = 8 };
    const td_node *node = scores->producer;
    td_value *earlier = unscaled(scores, &m->layer.scale);
    double bound = 0;
    if (earlier)
        return earlier;
    if (is_produced_by(scores, "Maximum") && is_hiding(input_of(node, 1), &bound))
        return input_of(node, 0);
    REQUIRE(m, m->layer.cap == 0, "it masks its scores before it caps them");
    if (is_produced_by(scores, "Tanh")) {
        m->layer.cap = m->layer.scale;
        m->layer.scale = 1;
        return input_of(node, 0);
    }
    if (is_produced_by(scores, "Add")) {
        const size_t side = is_scores(input_of(node, 0), MOST_OPS_BEHIND_MASK) ? 0 : 1;
        add_bias(m, input_of(node, 1 - side), m->layer.scale, MOST_OPS_BACK);
        return input_of(node, side);
    }
    earlier = add_choice(m, scores);
    REQUIRE(m, earlier != NULL, "its scores are more than scaled, capped and masked");
    return earlier;
}

static const td_node *find_scoring(match *m) {
    td_value *scores = behind_guard(input_of(m->softmax, 0));
    for (int back = 0; !is_produced_by(scores, "Product"); back++) {
        REQUIRE(m, back < MOST_OPS_BACK, "its scores take too many ops");
        scores = behind_views(undo_score_op(m, scores));
    }
    REQUIRE(m, td_shape_count(&scores->shape) == m->layer.heads * m->key_count,
            "its heads share their scores");
    return scores->producer;
}

/* ---- One attention ---- */

static td_value *find_queries(match *m, const td_node *scoring) {
    td_value *queries = input_of(scoring, TD_A);
    for (int back = 0; back < MOST_OPS_BACK; back++) {
        queries = with_columns(queries, &m->layer.columns[0]);
        td_value *earlier = unscaled(queries, &m->layer.scale);
        if (!earlier)
            break;
        queries = earlier;
    }
    return as_operand(m, queries, &m->layer.columns[0]);
}

static size_t add_mask(td_cache_layout *layout, const td_mask_rule *mask) {
    size_t index = 0;
    while (index < layout->mask_count && !td_mask_rules_equal(&layout->masks[index], mask))
        index++;
    if (index == layout->mask_count)
        layout->masks[layout->mask_count++] = *mask;
    return index;
}

static size_t encoder_slot(const match *m, const followed *f) {
    td_trace_value *value = encoder_value(m->trace, f->source);
    REQUIRE(m, value != NULL, "only one of its keys and its values is an encoder's");
    return td_side_slot(m->trace, value, false);
}

static void replace_attention(match *m, const followed *values, td_cache_layout *layout) {
    td_cached_layer *layer = &m->layer;
    const td_node *scoring = find_scoring(m);
    const followed keys = follow_copies(scoring);
    int64_t value_heads = 0;
    td_encoder_operand k = check_heads(m, &keys, TD_COLUMNS, &layer->key_heads);
    td_encoder_operand v = check_heads(m, values, TD_DEPTH, &value_heads);
    REQUIRE(m, value_heads == layer->key_heads && values->scale == 1,
            "its values do not match its keys");
    layer->key_width = keys.loops.sizes[TD_DEPTH];
    layer->value_width = values->loops.sizes[TD_COLUMNS];
    layer->scale *= keys.scale;

    td_value *inputs[] = {m->builder->graph.inputs[TD_ROWS_PARAMETER], find_queries(m, scoring),
                          NULL, NULL};
    m->mask.is_encoders = encoder_value(m->trace, values->source) != NULL;
    if (m->mask.is_encoders) {
        k.slot = encoder_slot(m, &keys);
        v.slot = encoder_slot(m, values);
    } else {
        inputs[TD_CACHED_K] = new_heads(m, &keys, k, TD_CACHED_K);
        inputs[TD_CACHED_V] = new_heads(m, values, v, TD_CACHED_V);
    }
    int64_t *floats = m->mask.is_encoders ? &layout->encoder_block_floats : &layout->block_floats;
    layer->block_offset = *floats;
    layer->mask = (int64_t)add_mask(layout, &m->mask);
    *floats += layer->key_heads * td_floats_per_cached_head(layer);
    REQUIRE(m, *floats <= INT32_MAX, "a block of its cache would be too large");
    if (m->mask.is_encoders)
        layout->encoder_layers[layout->encoder_layer_count++] =
            (td_encoder_layer){*layer, m->key_count, k, v};

    td_value *old = m->mixing->outputs[0], *y = td_emit_cached_attention(m->builder, layer, inputs);
    td_value_replace(old, td_cast(m->builder, td_reshape(m->builder, y, old->shape), old->dtype));
}

static void spell_out(td_builder *builder, const td_node *tiled) {
    td_attention attention = td_attention_of(tiled);
    td_builder_emit_for(builder, tiled, NULL);
    td_value *masked =
        td_attention_masked(builder, &attention, td_attention_scores(builder, &attention));
    td_value_replace(tiled->outputs[0],
                     td_attention_mix(builder, &attention, TD_OP(builder, "Softmax", masked)));
}

static size_t count_softmaxes(const td_graph *graph) {
    size_t count = 0;
    for (size_t i = 0; i < graph->node_count; i++)
        count += td_node_is(graph->nodes[i], "Product") &&
                 is_produced_by(behind_guard(input_of(graph->nodes[i], TD_A)), "SoftmaxRows");
    return count;
}

void td_find_attention(td_trace *trace, td_cache_layout *layout) {
    td_builder *builder = trace->builder;
    const td_graph *graph = &builder->graph;
    for (size_t i = 0; i < graph->node_count; i++)
        if (td_node_is(graph->nodes[i], "TiledAttention"))
            spell_out(builder, graph->nodes[i]);
    td_builder_tidy(builder);

    const size_t most = count_softmaxes(graph);
    *layout = (td_cache_layout){.masks = td_build_alloc(builder, most, sizeof(td_mask_rule)),
                                .encoder_layers =
                                    td_build_alloc(builder, most, sizeof(td_encoder_layer))};
    for (size_t i = 0, count = graph->node_count; i < count; i++) {
        const td_node *node = graph->nodes[i];
        const td_value *weights =
            td_node_is(node, "Product") ? behind_guard(input_of(node, TD_A)) : NULL;
        if (!weights || !is_produced_by(weights, "SoftmaxRows") ||
            td_shape_count(&weights->shape) == 0)
            continue;
        const followed values = follow_copies(node);
        if (!extended_past(trace, values.source) && !encoder_value(trace, values.source))
            continue;
        match m = {trace, builder, node, weights->producer,
                   weights->shape.sizes[weights->shape.rank - 1]};
        m.layer =
            (td_cached_layer){.heads = td_shape_count(&weights->shape) / m.key_count, .scale = 1};
        m.mask.window = window_of(node->origin);
        td_builder_emit_for(builder, node, "attention over a cache");
        replace_attention(&m, &values, layout);
    }
    td_builder_emit_for(builder, NULL, NULL);
}
