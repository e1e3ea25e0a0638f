/* TiledAttention (attention.h): its attributes, the same computation in plain ops, and its
 * gradient. The plain form serves targets and sizes that have no tiled kernel. The gradient is one
 * AttentionGradient node if the target has that kernel, and otherwise recomputes the weights in
 * plain ops. A mask's gradient always comes from the plain ops. */
#include "compute/ops/nn/attention.h"

#include "compute/core/call.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/kernel_query.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/math/product.h"
#include "compute/ops/math/reduce.h"
#include "compute/ops/shape/strided.h"

#include <math.h>

static const td_loop_names names = {
    TD_ATTENTION_LOOPS,
    {"q_strides", "k_strides", "v_strides", "mask_strides", "choice_strides", "y_strides"}};

/* The two loops that each matrix moves along. */
static const int matrix_loops[][2] = {[TD_Q] = {TD_QUERIES, TD_KEY_WIDTH},
                                      [TD_K] = {TD_KEYS, TD_KEY_WIDTH},
                                      [TD_V] = {TD_KEYS, TD_VALUE_WIDTH},
                                      [TD_ATTENDED] = {TD_QUERIES, TD_VALUE_WIDTH}};

td_attention_geometry td_attention_read(const td_attr *attrs) {
    td_ints window = td_attr_ints(attrs, "window");
    return (td_attention_geometry){.loops = td_loops_read(attrs, &names),
                                   .scale = td_attr_float(attrs, "scale"),
                                   .fill = td_attr_float(attrs, "fill"),
                                   .fill_where = td_attr_int(attrs, "fill_where"),
                                   .fills_last = td_attr_int(attrs, "fills_last"),
                                   .earliest = window.count ? window.items[0] : -TD_NO_WINDOW,
                                   .latest = window.count ? window.items[1] : TD_NO_WINDOW,
                                   .guard = (td_guard)td_attr_int(attrs, "guard")};
}

td_attention td_attention_of(const td_node *node) {
    td_attention attention = {.geometry = td_attention_read(node->attrs),
                              .shape = td_loops_read_shape(node->attrs)};
    for (int i = 0; i < TD_ATTENTION_INPUTS; i++)
        attention.inputs[i] = node->inputs[i];
    return attention;
}

static bool has_window(const td_attention_geometry *g) {
    return g->earliest > -TD_NO_WINDOW || g->latest < TD_NO_WINDOW;
}

bool td_attention_is_regular(const td_loops *loops) {
    for (int operand = TD_Q; operand <= TD_V; operand++) {
        bool adjacent = false;
        for (int i = 0; i < 2; i++) {
            int loop = matrix_loops[operand][i];
            if (loops->sizes[loop] > 1 && loops->operands[operand].strides[loop] == 0)
                return false;
            adjacent |= td_loops_are_adjacent(loops, operand, loop);
        }
        if (!adjacent)
            return false;
    }
    for (int operand = TD_MASK; operand <= TD_CHOICE; operand++)
        if (loops->sizes[TD_KEYS] > 1 && loops->operands[operand].strides[TD_KEYS] > 1)
            return false;
    return td_loops_are_adjacent(loops, TD_ATTENDED, TD_VALUE_WIDTH) &&
           loops->sizes[TD_KEYS] <= TD_MAX_ROW && !td_loops_are_empty(loops) &&
           loops->count - loops->fixed + 2 <= TD_MAX_RANK &&
           TD_MAX(loops->sizes[TD_KEY_WIDTH], loops->sizes[TD_VALUE_WIDTH]) <= TD_MAX_HEAD_WIDTH;
}

/* The attributes borrow from `attention` and from `bounds`. */
static void write_attrs(td_loop_attrs *list, const td_attention *attention, int64_t bounds[2]) {
    const td_attention_geometry *g = &attention->geometry;
    bounds[0] = g->earliest;
    bounds[1] = g->latest;
    td_loops_write(list, &g->loops, &names, &attention->shape);
    list->attrs[list->count++] = (td_attr)TD_FLOAT("scale", g->scale);
    list->attrs[list->count++] = (td_attr)TD_INT("guard", g->guard);
    if (has_window(g))
        list->attrs[list->count++] = (td_attr)TD_INTS("window", bounds, 2);
    if (attention->inputs[TD_CHOICE]) {
        list->attrs[list->count++] = (td_attr)TD_FLOAT("fill", g->fill);
        list->attrs[list->count++] = (td_attr)TD_INT("fill_where", g->fill_where);
        list->attrs[list->count++] = (td_attr)TD_INT("fills_last", g->fills_last);
    }
}

bool td_attention_can_tile(td_builder *builder, const td_attention *attention) {
    if (!td_attention_is_regular(&attention->geometry.loops))
        return false;
    int64_t bounds[2];
    td_loop_attrs list = {0};
    write_attrs(&list, attention, bounds);
    return td_would_support(builder, "TiledAttention", list.attrs, attention->inputs,
                            TD_ATTENTION_INPUTS, 2);
}

void td_emit_attention(td_builder *builder, const td_attention *attention, td_value *outputs[2]) {
    int64_t bounds[2];
    td_loop_attrs list = {0};
    write_attrs(&list, attention, bounds);
    td_emit_many(builder, "TiledAttention", list.attrs, attention->inputs, TD_ATTENTION_INPUTS,
                 outputs, 2);
}

/* ---- In plain ops ---- */

static td_shape scores_shape(td_builder *builder, const td_loops *loops) {
    td_shape shape = {0};
    for (int loop = loops->fixed; loop < loops->count; loop++)
        shape.sizes[shape.rank++] = loops->sizes[loop];
    shape.sizes[shape.rank++] = loops->sizes[TD_QUERIES];
    shape.sizes[shape.rank++] = loops->sizes[TD_KEYS];
    return td_checked_shape(builder, shape);
}

/* The loop that an axis of the scores belongs to. */
static int loop_of(const td_loops *loops, int axis) {
    int batch = loops->count - loops->fixed;
    return axis < batch ? loops->fixed + axis : TD_QUERIES + axis - batch;
}

/* Stands for the contiguous scores among the operands. */
#define SCORES (-1)

/* Emits one of the products of attention or its gradient. `operands` names the operands of the
 * attention that are the Product's A, B and Y. Each moves along two loops: the one that A shares
 * with Y is the rows, the one that B shares with Y the columns, and the one that A shares with B
 * the depth. */
static td_value *contract(td_builder *builder, const td_attention *attention, const int operands[3],
                          td_value *a, td_value *b) {
    const td_loops *from = &attention->geometry.loops;
    td_shape shape = scores_shape(builder, from);
    td_walk whole = td_walk_whole(&shape);
    td_access scores = {0};
    for (int axis = 0; axis < shape.rank; axis++)
        scores.strides[loop_of(from, axis)] = whole.strides[axis];

    td_set moves_along[3];
    for (int i = TD_A; i <= TD_Y; i++)
        moves_along[i] = operands[i] == SCORES ? TD_ONLY(TD_QUERIES) | TD_ONLY(TD_KEYS)
                                               : TD_ONLY(matrix_loops[operands[i]][0]) |
                                                     TD_ONLY(matrix_loops[operands[i]][1]);
    const int roles[] = {[TD_ROWS] = __builtin_ctz(moves_along[TD_A] & moves_along[TD_Y]),
                         [TD_COLUMNS] = __builtin_ctz(moves_along[TD_B] & moves_along[TD_Y]),
                         [TD_DEPTH] = __builtin_ctz(moves_along[TD_A] & moves_along[TD_B])};

    td_product product = {.inputs = {a, b}, .loops = {TD_PRODUCT_LOOPS, from->count - 1}};
    for (int loop = 0; loop < product.loops.count; loop++) {
        int source = loop < TD_PRODUCT_LOOPS ? roles[loop] : loop + 1;
        product.loops.sizes[loop] = from->sizes[source];
        for (int i = TD_A; i <= TD_Y; i++) {
            const td_access *access =
                operands[i] == SCORES ? &scores : &from->operands[operands[i]];
            product.loops.operands[i].strides[loop] = access->strides[source];
            product.loops.operands[i].offset = access->offset;
        }
    }
    int y = operands[TD_Y];
    if (y == SCORES)
        product.shape = shape;
    else if (y == TD_ATTENDED)
        product.shape = attention->shape;
    else
        product.shape = attention->inputs[y]->shape;
    return td_emit_product(builder, &product);
}

/* A mask's shape on the axes of the scores, with 1 where it is broadcast, and its walk. */
static td_strided mask_walk(td_builder *builder, const td_attention *attention, int operand) {
    const td_loops *loops = &attention->geometry.loops;
    td_strided read = {scores_shape(builder, loops), {loops->operands[operand].offset}};
    for (int axis = 0; axis < read.shape.rank; axis++) {
        read.from.strides[axis] = loops->operands[operand].strides[loop_of(loops, axis)];
        if (read.from.strides[axis] == 0)
            read.shape.sizes[axis] = TD_MIN(1, read.shape.sizes[axis]);
    }
    return read;
}

static td_value *read_mask(td_builder *builder, const td_attention *attention, int operand) {
    td_strided read = mask_walk(builder, attention, operand);
    return td_strided_read(builder, attention->inputs[operand], read.shape, read.from);
}

static td_value *apply_choice(td_builder *builder, const td_attention *attention, td_value *x,
                              double fill) {
    if (!attention->inputs[TD_CHOICE])
        return x;
    td_value *choice = read_mask(builder, attention, TD_CHOICE), *by = td_number(builder, x, fill);
    return attention->geometry.fill_where ? TD_OP(builder, "Where", choice, by, x)
                                          : TD_OP(builder, "Where", choice, x, by);
}

td_value *td_key_distances(td_builder *builder, int64_t queries, int64_t keys) {
    td_value *rows = td_reshape(builder, td_arange(builder, queries), TD_SHAPE(queries, 1));
    return TD_OP(builder, "Sub", td_arange(builder, keys), rows);
}

td_value *td_within_window(td_builder *builder, td_value *scores, td_value *distances,
                           int64_t earliest, int64_t latest) {
    td_value *bounded =
        TD_OP(builder, "Clip", distances, td_number(builder, distances, (double)earliest),
              td_number(builder, distances, (double)latest));
    return TD_OP(builder, "Where", TD_OP(builder, "Equal", distances, bounded), scores,
                 td_number(builder, scores, -INFINITY));
}

td_value *td_attention_scores(td_builder *builder, const td_attention *attention) {
    td_value *scores = contract(builder, attention, (int[]){TD_Q, TD_K, SCORES},
                                attention->inputs[TD_Q], attention->inputs[TD_K]);
    return td_times(builder, scores, attention->geometry.scale);
}

td_value *td_attention_masked(td_builder *builder, const td_attention *attention,
                              td_value *scores) {
    const td_attention_geometry *g = &attention->geometry;
    if (!g->fills_last)
        scores = apply_choice(builder, attention, scores, g->fill);
    if (attention->inputs[TD_MASK])
        scores = TD_OP(builder, "Add", scores, read_mask(builder, attention, TD_MASK));
    if (g->fills_last)
        scores = apply_choice(builder, attention, scores, g->fill);
    if (!has_window(g))
        return scores;
    td_value *distances =
        td_key_distances(builder, g->loops.sizes[TD_QUERIES], g->loops.sizes[TD_KEYS]);
    return td_within_window(builder, scores, distances, g->earliest, g->latest);
}

td_value *td_attention_weights(td_builder *builder, const td_attention *attention,
                               td_value *masked) {
    td_guard guard = attention->geometry.guard;
    td_value *zero = td_number(builder, masked, 0), *hidden = NULL;
    if (guard == TD_GUARD_HIDDEN_ROWS) {
        /* The row is replaced before the softmax too, or its gradient would be NaN. */
        td_value *greatest = TD_OP(builder, "ReduceMax", masked, TD_INT_LIST(builder, -1));
        hidden = TD_OP(builder, "Equal", greatest, td_number(builder, masked, -INFINITY));
        masked = TD_OP(builder, "Where", hidden, zero, masked);
    }
    td_value *weights = TD_OP(builder, "Softmax", masked);
    if (guard == TD_GUARD_ALL)
        hidden = TD_OP(builder, "IsNaN", weights);
    return hidden ? TD_OP(builder, "Where", hidden, zero, weights) : weights;
}

td_value *td_attention_mix(td_builder *builder, const td_attention *attention, td_value *weights) {
    return contract(builder, attention, (int[]){SCORES, TD_V, TD_ATTENDED}, weights,
                    attention->inputs[TD_V]);
}

/* ---- The gradient ---- */

/* The tiled gradient writes rows of adjacent elements, each from one member of the batch. */
static bool suits_tiled_gradient(const td_loops *loops, int operand) {
    for (int loop = loops->fixed; loop < loops->count; loop++)
        if (loops->operands[operand].strides[loop] == 0)
            return false;
    return td_loops_are_adjacent(loops, operand, matrix_loops[operand][1]);
}

/* Gives each member of the batch a row-major copy of the operand, such as the keys that a group of
 * heads shares. Returns how the original is read, with a size of 1 where it is broadcast. */
static td_strided give_own_copies(td_builder *builder, td_attention *attention, int operand) {
    td_loops *loops = &attention->geometry.loops;
    td_access *access = &loops->operands[operand];
    const int batch_rank = loops->count - loops->fixed;
    td_strided read = {{.rank = batch_rank + 2}, {access->offset}};
    td_shape whole = read.shape;
    int axis_loops[TD_MAX_RANK];
    for (int axis = 0; axis < whole.rank; axis++) {
        const int loop = axis_loops[axis] =
            axis < batch_rank ? loops->fixed + axis : matrix_loops[operand][axis - batch_rank];
        whole.sizes[axis] = loops->sizes[loop];
        read.from.strides[axis] = access->strides[loop];
        read.shape.sizes[axis] = access->strides[loop] == 0 ? 1 : loops->sizes[loop];
    }
    td_value *distinct =
        td_strided_read(builder, attention->inputs[operand], read.shape, read.from);
    attention->inputs[operand] =
        td_broadcast_to(builder, distinct, td_checked_shape(builder, whole));
    *access = (td_access){0};
    for (int axis = 0; axis < whole.rank; axis++)
        access->strides[axis_loops[axis]] = td_walk_whole(&whole).strides[axis];
    return read;
}

/* False if the target has no kernel for it. */
static bool tiled_gradient(td_builder *builder, const td_node *node, td_value *gradient,
                           td_value **gradients) {
    td_attention attention = td_attention_of(node);
    const td_loops before = attention.geometry.loops;
    td_strided reads[TD_V + 1];
    for (int operand = TD_Q; operand <= TD_V; operand++)
        if (!suits_tiled_gradient(&before, operand))
            reads[operand] = give_own_copies(builder, &attention, operand);
    int64_t bounds[2];
    td_loop_attrs list = {0};
    write_attrs(&list, &attention, bounds);
    td_value *const *in = attention.inputs;
    td_value *operands[] = {in[TD_Q],      in[TD_K],         in[TD_V],         in[TD_MASK],
                            in[TD_CHOICE], node->outputs[0], node->outputs[1], gradient};
    if (!td_would_support(builder, "AttentionGradient", list.attrs, operands, TD_COUNT_OF(operands),
                          3))
        return false;
    td_emit_many(builder, "AttentionGradient", list.attrs, operands, TD_COUNT_OF(operands),
                 gradients, 3);
    for (int operand = TD_Q; operand <= TD_V; operand++) {
        if (suits_tiled_gradient(&before, operand))
            continue;
        td_value *sum = td_sum_to(builder, gradients[operand], reads[operand].shape);
        gradients[operand] =
            td_strided_write(builder, sum, NULL, node->inputs[operand]->shape, reads[operand].from);
    }
    return true;
}

static void plain_gradient(td_builder *builder, const td_attention *attention, td_value *gradient,
                           bool only_of_mask, td_value **gradients) {
    td_value *const *inputs = attention->inputs;
    td_value *masked =
        td_attention_masked(builder, attention, td_attention_scores(builder, attention));
    td_value *weights = td_attention_weights(builder, attention, masked);
    td_value *d_scores =
        contract(builder, attention, (int[]){TD_ATTENDED, TD_V, SCORES}, gradient, inputs[TD_V]);
    d_scores = TD_OP(builder, "SoftmaxGradient", d_scores, weights);
    td_value *unfilled = apply_choice(builder, attention, d_scores, 0);
    if (inputs[TD_MASK]) {
        td_strided read = mask_walk(builder, attention, TD_MASK);
        td_value *sum =
            td_sum_to(builder, attention->geometry.fills_last ? unfilled : d_scores, read.shape);
        gradients[TD_MASK] =
            td_strided_write(builder, sum, NULL, inputs[TD_MASK]->shape, read.from);
    }
    if (only_of_mask)
        return;
    d_scores = td_times(builder, unfilled, attention->geometry.scale);
    gradients[TD_Q] =
        contract(builder, attention, (int[]){SCORES, TD_K, TD_Q}, d_scores, inputs[TD_K]);
    gradients[TD_K] =
        contract(builder, attention, (int[]){SCORES, TD_Q, TD_K}, d_scores, inputs[TD_Q]);
    gradients[TD_V] =
        contract(builder, attention, (int[]){SCORES, TD_ATTENDED, TD_V}, weights, gradient);
}

static void attention_gradient(td_builder *builder, const td_node *node,
                               td_value *const *output_gradients, td_value **input_gradients) {
    td_attention attention = td_attention_of(node);
    bool tiled = tiled_gradient(builder, node, output_gradients[0], input_gradients);
    if (!tiled || node->inputs[TD_MASK])
        plain_gradient(builder, &attention, output_gradients[0], tiled, input_gradients);
}

static td_status attention_shape(td_call *call) {
    td_loops loops = td_loops_read(call->attrs, &names);
    td_shape shape = td_loops_read_shape(call->attrs);
    td_set_output(call, 0, td_input(call, TD_Q)->dtype, &shape);
    td_set_output(call, 1, TD_FLOAT32,
                  &TD_SHAPE(td_loops_batch_count(&loops), loops.sizes[TD_QUERIES], 2));
    return TD_OK;
}

static td_status gradient_shape(td_call *call) {
    for (size_t i = TD_Q; i <= TD_V; i++)
        td_set_output(call, i, td_input(call, i)->dtype, &td_input(call, i)->shape);
    return TD_OK;
}

// clang-format off
#define OPERANDS                                                                                   \
    {"Q"}, {"K", 0, TD_SAME_DTYPE}, {"V", 0, TD_SAME_DTYPE},                                       \
    {"mask", 0, TD_OPTIONAL | TD_SAME_DTYPE}, {"choice", TD_ONLY(TD_BOOL), TD_OPTIONAL}
#define ATTRS {                                                                                    \
    TD_LOOP_ATTRS,                                                                                 \
    TD_STRIDES_ATTR("q_strides"), TD_STRIDES_ATTR("k_strides"), TD_STRIDES_ATTR("v_strides"),      \
    TD_STRIDES_ATTR("mask_strides"), TD_STRIDES_ATTR("choice_strides"),                            \
    TD_STRIDES_ATTR("y_strides"),                                                                  \
    {TD_FLOAT("scale", 1)}, {TD_INT("guard", TD_GUARD_NONE)},                                      \
    {TD_OPTIONAL_ATTR("window", TD_ATTR_INTS)}, {TD_OPTIONAL_ATTR("fill", TD_ATTR_FLOAT)},         \
    {TD_OPTIONAL_ATTR("fill_where", TD_ATTR_INT)}, {TD_OPTIONAL_ATTR("fills_last", TD_ATTR_INT)}}
// clang-format on

static const td_op ops[] = {
    {.name = "TiledAttention",
     .inputs = {OPERANDS},
     .outputs = {{"Y"}, {"statistics"}},
     .attrs = ATTRS,
     .flags = TD_OP_INTERNAL,
     .shape = attention_shape,
     .gradient = attention_gradient},
    {.name = "AttentionGradient",
     .inputs = {OPERANDS, {"Y", 0, TD_SAME_DTYPE}, {"statistics"}, {"dY", 0, TD_SAME_DTYPE}},
     .outputs = {{"dQ"}, {"dK"}, {"dV"}},
     .attrs = ATTRS,
     .flags = TD_OP_INTERNAL,
     .shape = gradient_shape},
};
TD_REGISTER_OPS(ops);
