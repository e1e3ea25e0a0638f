/* Recognises attention where a graph spells it out, and folds the copies around it into its
 * strides:
 *
 *     Product(SoftmaxRows(Product(Q, K) * scale + mask), V)  ->  TiledAttention(Q, K, V, mask)
 *     TiledAttention(Transpose(Q), ...)                      ->  TiledAttention(Q, ...)
 *
 * The pattern matches only the softmax and the second product, since exporters scale and mask the
 * scores in many ways. The handler traces the scores back to the first product, and then joins the
 * loops of the two products into those of the attention. */
#include "compute/ops/nn/attention.h"

#include "compute/graph/detector/pattern.h"
#include "compute/ops/math/product.h"
#include "compute/passes/strides.h"

/* Bounds the ops between the scores and the softmax. */
#define MAX_SCORE_OPS 12

/* FIRST gives BETWEEN, and LAST gives RESULT. A guard, Where(IsNaN(w), 0, w), may lie between. */
enum { FIRST, BETWEEN, LAST, RESULT, IS_NAN, NANS, WHERE, GUARDED };

static bool is_regular(const td_loops *loops, const td_loops *before) {
    (void)before;
    return td_attention_is_regular(loops);
}

static bool absorb_operands(td_attention *attention, bool slices) {
    td_attention_geometry *g = &attention->geometry;
    bool changed = false;
    for (int operand = 0; operand < TD_ATTENTION_INPUTS; operand++) {
        const td_absorption rules = {slices, operand <= TD_K ? &g->scale : NULL, is_regular};
        if (attention->inputs[operand])
            changed |= td_absorb_input(&g->loops, operand, &attention->inputs[operand], &rules);
    }
    return changed;
}

/* ---- Recognition ---- */

/* A mask, and the shape of the scores where it meets them. */
typedef struct {
    td_value *value;
    const td_shape *scores;
} traced_mask;

typedef struct {
    td_attention attention;
    traced_mask masks[TD_ATTENTION_INPUTS];
} score_trace;

static const td_node *trace_scores(score_trace *trace, const td_value *scores, int ops_left);

/* Tries each operand of an Add as the scores, with the other as the mask. Being a product does not
 * tell them apart, since a mask may be one too. */
static const td_node *trace_addition(score_trace *trace, const td_node *add, int ops_left) {
    for (int side = 0; side < 2 && !trace->masks[TD_MASK].value; side++) {
        score_trace trial = *trace;
        trial.masks[TD_MASK] = (traced_mask){add->inputs[1 - side], &add->outputs[0]->shape};
        trial.attention.geometry.fills_last = trace->masks[TD_CHOICE].value != NULL;
        const td_node *product = trace_scores(&trial, add->inputs[side], ops_left);
        if (product) {
            *trace = trial;
            return product;
        }
    }
    return NULL;
}

/* Follows the scores back to the Product that made them, and notes the scale and the masks on the
 * way; NULL if it meets anything else. TiledAttention scales before it masks, so going backwards,
 * no mask may follow a scale. */
static const td_node *trace_scores(score_trace *trace, const td_value *scores, int ops_left) {
    td_attention_geometry *g = &trace->attention.geometry;
    if (ops_left == 0 || !td_has_one_reader(scores) ||
        td_shape_count(&scores->shape) !=
            g->loops.sizes[TD_QUERIES] * g->loops.sizes[TD_KEYS] * td_loops_batch_count(&g->loops))
        return NULL;
    const td_node *node = scores->producer;
    if (td_node_is(node, "Product"))
        return node;
    if (td_node_is(node, "View"))
        return trace_scores(trace, node->inputs[0], ops_left - 1);
    if (td_node_is(node, "Add"))
        return g->scale == 1 ? trace_addition(trace, node, ops_left - 1) : NULL;
    if (td_node_is(node, "Where")) {
        if (g->scale != 1 || trace->masks[TD_CHOICE].value)
            return NULL;
        g->fill_where = td_is_scalar(node->inputs[1], &g->fill);
        if (!g->fill_where && !td_is_scalar(node->inputs[2], &g->fill))
            return NULL;
        trace->masks[TD_CHOICE] = (traced_mask){node->inputs[0], &scores->shape};
        return trace_scores(trace, node->inputs[g->fill_where ? 2 : 1], ops_left - 1);
    }
    const td_value *unscaled = td_scaled_operand(node, &g->scale);
    return unscaled ? trace_scores(trace, unscaled, ops_left - 1) : NULL;
}

/* Whether an operand is row-major over the batch, and then `rows` and `columns`. */
static bool is_row_major(const td_loops *loops, int operand, int rows, int columns) {
    const int64_t *strides = loops->operands[operand].strides;
    int64_t expected = loops->sizes[columns];
    if (!td_loops_are_adjacent(loops, operand, columns) ||
        (loops->sizes[rows] > 1 && strides[rows] != expected))
        return false;
    expected *= loops->sizes[rows];
    for (int loop = loops->count - 1; loop >= loops->fixed; loop--) {
        if (strides[loop] != expected)
            return false;
        expected *= loops->sizes[loop];
    }
    return true;
}

/* Splits the batch loops of two products, whose batches are equally large, until they match. */
static bool align_batches(td_loops *a, td_loops *b) {
    for (int loop = a->fixed; loop < a->count && loop < b->count; loop++) {
        td_loops *coarse = a->sizes[loop] > b->sizes[loop] ? a : b;
        int64_t size = TD_MIN(a->sizes[loop], b->sizes[loop]);
        if (coarse->sizes[loop] % size != 0 ||
            (coarse->sizes[loop] > size &&
             !td_loops_split(coarse, loop, coarse->sizes[loop] / size)))
            return false;
    }
    return a->count == b->count;
}

/* Copies the strides of a product's operand `from` to an operand of the attention. `roles` gives
 * the attention's loop for the product's rows, columns and depth. The batch loops move up by one,
 * since attention has one more fixed loop. */
static void take_operand(td_loops *loops, int operand, const td_loops *product, int from,
                         const int roles[TD_PRODUCT_LOOPS]) {
    loops->operands[operand].offset = product->operands[from].offset;
    loops->count = product->count + 1;
    for (int loop = 0; loop < product->count; loop++) {
        int to = loop < TD_PRODUCT_LOOPS ? roles[loop] : loop + 1;
        loops->sizes[to] = product->sizes[loop];
        loops->operands[operand].strides[to] = product->operands[from].strides[loop];
    }
}

static const int scoring_roles[] = {TD_QUERIES, TD_KEYS, TD_KEY_WIDTH};
static const int mixing_roles[] = {TD_QUERIES, TD_VALUE_WIDTH, TD_KEYS};

static bool join_products(td_attention *attention, const td_node *scoring, const td_node *mixing) {
    td_loops first = td_product_loops(scoring->attrs), second = td_product_loops(mixing->attrs);
    if (td_loops_are_empty(&first) || !is_row_major(&first, TD_Y, TD_ROWS, TD_COLUMNS) ||
        first.sizes[TD_ROWS] != second.sizes[TD_ROWS] ||
        first.sizes[TD_COLUMNS] != second.sizes[TD_DEPTH] || !align_batches(&first, &second) ||
        first.count == TD_MAX_LOOPS)
        return false;
    td_loops *loops = &attention->geometry.loops;
    take_operand(loops, TD_Q, &first, TD_A, scoring_roles);
    take_operand(loops, TD_K, &first, TD_B, scoring_roles);
    take_operand(loops, TD_V, &second, TD_B, mixing_roles);
    take_operand(loops, TD_ATTENDED, &second, TD_Y, mixing_roles);
    for (int operand = TD_MASK; operand <= TD_CHOICE; operand++)
        take_operand(loops, operand, &first, TD_Y, scoring_roles);
    for (int loop = loops->fixed; loop < loops->count; loop++)
        if (loops->operands[TD_ATTENDED].strides[loop] == 0)
            return false;
    attention->inputs[TD_Q] = scoring->inputs[TD_A];
    attention->inputs[TD_K] = scoring->inputs[TD_B];
    attention->inputs[TD_V] = mixing->inputs[TD_B];
    attention->shape = mixing->outputs[0]->shape;
    return true;
}

/* A mask starts out with the strides of the scores, and follows its broadcast from there. */
static bool place_masks(score_trace *trace) {
    td_loops *loops = &trace->attention.geometry.loops;
    for (int operand = TD_MASK; operand <= TD_CHOICE; operand++) {
        const traced_mask *mask = &trace->masks[operand];
        td_walk walk = {0};
        trace->attention.inputs[operand] = mask->value;
        if (!mask->value) {
            loops->operands[operand] = (td_access){0};
            continue;
        }
        td_shape_strides(&mask->value->shape, mask->scores->rank, walk.strides);
        if (!td_loops_follow(loops, operand, *mask->scores, walk))
            return false;
    }
    return true;
}

/* For a target that has no tiled kernel. Emits the attention in plain ops again, with the copies of
 * Q and K folded into the products, and their scale applied to the scores instead. Float16 is left
 * alone, since its unscaled scores might overflow. */
static bool emit_untiled(td_builder *builder, td_value *old, td_attention *attention) {
    if (old->dtype == TD_FLOAT16 || !td_attention_is_regular(&attention->geometry.loops))
        return false;
    const td_attention before = *attention;
    absorb_operands(attention, false);
    if (attention->inputs[TD_Q] == before.inputs[TD_Q] &&
        attention->inputs[TD_K] == before.inputs[TD_K])
        return false;
    td_value *scores =
        td_attention_masked(builder, attention, td_attention_scores(builder, attention));
    td_value *weights = td_attention_weights(builder, attention, scores);
    td_value_replace(old, td_attention_mix(builder, attention, weights));
    return true;
}

static bool recognise(td_builder *builder, const td_bound *match, td_guard guard) {
    const td_node *softmax = match[FIRST].node, *mixing = match[LAST].node;
    const td_shape *shape = &softmax->outputs[0]->shape;
    const td_loops second = td_product_loops(mixing->attrs);
    if (td_loops_are_empty(&second) || second.count == TD_MAX_LOOPS ||
        second.sizes[TD_DEPTH] != shape->sizes[shape->rank - 1] ||
        !is_row_major(&second, TD_A, TD_ROWS, TD_DEPTH) ||
        mixing->inputs[TD_B] == mixing->inputs[TD_A])
        return false;
    score_trace trace = {.attention.geometry = {.loops = {.fixed = TD_ATTENTION_LOOPS},
                                                .scale = 1,
                                                .earliest = -TD_NO_WINDOW,
                                                .latest = TD_NO_WINDOW,
                                                .guard = guard}};
    take_operand(&trace.attention.geometry.loops, TD_V, &second, TD_B, mixing_roles);
    const td_node *scoring = trace_scores(&trace, softmax->inputs[0], MAX_SCORE_OPS);
    /* Constant keys or values are weights, which products of their own can pack. */
    if (!scoring || scoring->inputs[TD_B]->constant || mixing->inputs[TD_B]->constant ||
        !join_products(&trace.attention, scoring, mixing) || !place_masks(&trace))
        return false;
    if (!td_attention_can_tile(builder, &trace.attention))
        return !td_target_has_kernel(&builder->target, "TiledAttention", TD_FLOAT32) &&
               emit_untiled(builder, match[RESULT].value, &trace.attention);
    absorb_operands(&trace.attention, false);
    td_value *outputs[2];
    td_emit_attention(builder, &trace.attention, outputs);
    td_value_replace(match[RESULT].value, outputs[0]);
    return true;
}

static bool recognise_plain(td_builder *builder, const td_bound *match) {
    return recognise(builder, match, TD_GUARD_NONE);
}

static bool recognise_guarded(td_builder *builder, const td_bound *match) {
    double zero = 1;
    return td_is_scalar(match[WHERE].node->inputs[1], &zero) && zero == 0 &&
           recognise(builder, match, TD_GUARD_ALL);
}

/* ---- Copies ---- */

static bool replace(td_builder *builder, const td_node *old, td_value *y,
                    const td_attention *attention) {
    td_value *outputs[2];
    td_emit_attention(builder, attention, outputs);
    td_value_replace(y, outputs[0]);
    if (old->outputs[1])
        td_value_replace(old->outputs[1], outputs[1]);
    return true;
}

static bool absorb_inputs(td_builder *builder, const td_bound *match, bool slices) {
    td_attention attention = td_attention_of(match[FIRST].node);
    return absorb_operands(&attention, slices) &&
           replace(builder, match[FIRST].node, match[BETWEEN].value, &attention);
}

static bool absorb_transposes(td_builder *builder, const td_bound *match) {
    return absorb_inputs(builder, match, false);
}

static bool absorb_slices(td_builder *builder, const td_bound *match) {
    return absorb_inputs(builder, match, true);
}

static bool absorb_output(td_builder *builder, const td_bound *match) {
    td_attention attention = td_attention_of(match[FIRST].node);
    attention.shape = match[RESULT].value->shape;
    return td_absorb_output(&attention.geometry.loops, TD_ATTENDED, match[LAST].node) &&
           td_attention_is_regular(&attention.geometry.loops) &&
           replace(builder, match[FIRST].node, match[RESULT].value, &attention);
}

#define INNER_OP(names)                                                                            \
    { TD_OP_NODE, TD_ROLE_INTERMEDIATE, names }
#define INNER_VALUE                                                                                \
    { TD_VALUE_NODE, TD_ROLE_INTERMEDIATE }
#define TWO(first, last)                                                                           \
    [FIRST] = INNER_OP(first), [BETWEEN] = INNER_VALUE, [LAST] = INNER_OP(last),                   \
    [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}
#define IN_A_ROW .edges = {{FIRST, BETWEEN, 0}, {BETWEEN, LAST, 0}, {LAST, RESULT, 0}}
#define ALONE                                                                                      \
    .nodes = {[FIRST] = {TD_OP_NODE, TD_ROLE_NONE, "TiledAttention"},                              \
              [BETWEEN] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},                                        \
    .edges = {{FIRST, BETWEEN, 0}}

static const td_pattern patterns[] = {
    {"attention", TD_SIMPLIFY, .rank = 1, .handle = recognise_plain,
     .nodes = {TWO("SoftmaxRows", "Product")}, IN_A_ROW},
    {"attention with a guard", TD_SIMPLIFY, .rank = 1, .handle = recognise_guarded,
     .nodes = {TWO("SoftmaxRows", "Product"), [IS_NAN] = INNER_OP("IsNaN"), [NANS] = INNER_VALUE,
               [WHERE] = INNER_OP("Where"), [GUARDED] = INNER_VALUE},
     .edges = {{FIRST, BETWEEN, 0},
               {BETWEEN, IS_NAN, 0},
               {IS_NAN, NANS, 0},
               {NANS, WHERE, 0},
               {BETWEEN, WHERE, 2},
               {WHERE, GUARDED, 0},
               {GUARDED, LAST, TD_A},
               {LAST, RESULT, 0}}},
    {"attention of split heads", TD_SIMPLIFY, .rank = 1, .handle = absorb_transposes, ALONE},
    {"attention with merged heads", TD_SIMPLIFY, .rank = 1, .handle = absorb_output,
     .nodes = {TWO("TiledAttention", TD_REORDERING_OPS)}, IN_A_ROW},
    {"attention of slices", TD_FUSE, .handle = absorb_slices, ALONE},
};
TD_REGISTER_PATTERNS(patterns);
