/* Fuses into a Product (compute/ops/math/product.h) the ops around it:
 *
 *     Product(Transpose(a), b), Transpose(Product(a, b))     ->  a Product with other strides
 *     activation(Product(a, b) * scale + shift + residual)   ->  a Product with an epilogue
 *     Product(x, w1), Product(x, w2), ...                    ->  Projections(x, w1, w2, ...)
 *
 * Slices and broadcasts of an operand fold into the strides too, but only when fusing, since the
 * Product then has no gradient. The products of the last line, such as attention's Q, K and V, are
 * called siblings. */
#include "compute/ops/math/product.h"

#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/kernel_query.h"
#include "compute/ops/quantized/weights.h"
#include "compute/passes/polynomial.h"
#include "compute/passes/strides.h"

enum { PRODUCT, Y, READER, RESULT };

static bool replace(td_builder *builder, td_value *old, const td_product *product) {
    td_value_replace(old, td_emit_product(builder, product));
    return true;
}

static bool has_epilogue(const td_node *node) {
    return node->inputs[TD_PRODUCT_SCALE] || node->inputs[TD_PRODUCT_SHIFT] ||
           node->inputs[TD_PRODUCT_RESIDUAL] || td_attr_get(node->attrs, "activation");
}

/* ---- Copies ---- */

/* Breaking a large product into many small ones would cost more than the copy does. */
static bool keeps_its_speed(const td_loops *loops, const td_loops *before) {
    if (!td_product_is_regular(loops))
        return false;
    td_loops merged = td_product_merged(*loops), old = td_product_merged(*before);
    for (int loop = 0; loop < TD_PRODUCT_LOOPS; loop++)
        if (merged.sizes[loop] < TD_MIN(old.sizes[loop], 64))
            return false;
    return true;
}

/* An epilogue's scale and shift have an element for each column, so the columns must not change. */
static bool keeps_its_epilogue(const td_loops *loops, const td_loops *before) {
    return keeps_its_speed(loops, before) && td_product_merged(*loops).sizes[TD_COLUMNS] ==
                                                 td_product_merged(*before).sizes[TD_COLUMNS];
}

/* A narrow weight is read as it is stored only by a product without a batch. */
static bool gains_no_batch(const td_loops *loops, const td_loops *before) {
    return keeps_its_epilogue(loops, before) &&
           td_product_merged(*loops).count <= td_product_merged(*before).count;
}

static bool has_narrow_weight(const td_builder *builder, const td_product *product) {
    return td_is_narrow_weight(product->inputs[TD_B]) && td_keeps_weights_narrow(builder);
}

static bool absorb_inputs(td_builder *builder, const td_bound *match, bool slices) {
    td_product product = td_product_of(match[PRODUCT].node);
    td_absorption rules = {
        slices, NULL, has_epilogue(match[PRODUCT].node) ? keeps_its_epilogue : keeps_its_speed};
    if (has_narrow_weight(builder, &product))
        rules.suits = gains_no_batch;
    bool changed = false;
    for (int operand = TD_A; operand <= TD_B; operand++)
        changed |= td_absorb_input(&product.loops, operand, &product.inputs[operand], &rules);
    return changed && replace(builder, match[Y].value, &product);
}

static bool absorb_transposes(td_builder *builder, const td_bound *match) {
    return absorb_inputs(builder, match, false);
}

static bool absorb_slices(td_builder *builder, const td_bound *match) {
    return absorb_inputs(builder, match, true);
}

static bool reads_a_copy(const td_node *node, const td_pattern_node *self) {
    (void)self;
    static const td_pattern_node copy = {TD_OP_NODE, .ops = "View|Transpose|StridedRead|Expand"};
    return td_pattern_accepts_op(&copy, node->inputs[TD_A]->producer) ||
           td_pattern_accepts_op(&copy, node->inputs[TD_B]->producer);
}

static bool absorb_output(td_builder *builder, const td_bound *match) {
    td_product product = td_product_of(match[PRODUCT].node);
    const td_loops before = product.loops;
    if (!td_node_is(match[READER].node, "View")) {
        if (has_epilogue(match[PRODUCT].node) ||
            !td_absorb_output(&product.loops, TD_Y, match[READER].node) ||
            !keeps_its_speed(&product.loops, &before))
            return false;
        /* A weight can only be packed as the right operand. */
        const bool is_narrow = has_narrow_weight(builder, &product);
        if ((product.inputs[TD_B]->constant || is_narrow) &&
            !td_loops_are_adjacent(&product.loops, TD_Y, TD_COLUMNS))
            return false;
        if (is_narrow && !gains_no_batch(&product.loops, &before))
            return false;
    }
    product.shape = match[RESULT].value->shape;
    return replace(builder, match[RESULT].value, &product);
}

/* ---- The epilogue ---- */

/* A product of constants is computed once, which an epilogue's other operands would prevent. */
static bool takes_epilogue(const td_node *node, const td_pattern_node *self) {
    (void)self;
    if (td_attr_get(node->attrs, "activation") ||
        (node->inputs[TD_A]->constant && node->inputs[TD_B]->constant))
        return false;
    td_loops merged = td_product_merged(td_product_loops(node->attrs));
    return !td_loops_are_empty(&merged) && td_loops_are_adjacent(&merged, TD_Y, TD_COLUMNS);
}

static td_value *combined(td_builder *builder, const char *op, td_value *old, td_value *x) {
    return old ? TD_OP(builder, op, old, x) : x;
}

/* Whether the target would support the product with an epilogue input of that shape at
 * `position`. */
static bool supports_input(td_builder *builder, td_product product, int position, td_shape shape) {
    td_value input = td_placeholder(product.inputs[TD_A]->dtype, shape);
    product.inputs[position] = &input;
    return td_product_is_supported(builder, &product);
}

/* Adds `term` to each row of the product, or multiplies each by it. */
static void absorb_by_column(td_builder *builder, td_value **inputs, bool adds, td_value *term,
                             int64_t columns) {
    term = td_reshape(builder, term, TD_SHAPE(td_shape_count(&term->shape)));
    term = td_broadcast_to(builder, term, TD_SHAPE(columns));
    if (!adds)
        inputs[TD_PRODUCT_SCALE] = combined(builder, "Mul", inputs[TD_PRODUCT_SCALE], term);
    if (adds || inputs[TD_PRODUCT_SHIFT])
        inputs[TD_PRODUCT_SHIFT] =
            combined(builder, adds ? "Add" : "Mul", inputs[TD_PRODUCT_SHIFT], term);
}

static bool absorb_arithmetic(td_builder *builder, const td_bound *match) {
    const td_node *reader = match[READER].node;
    td_value *y = match[Y].value, *result = match[RESULT].value;
    td_value *other = td_other_input(reader, y);
    td_product product = td_product_of(match[PRODUCT].node);
    td_value **inputs = product.inputs;
    int64_t columns = td_product_merged(product.loops).sizes[TD_COLUMNS];
    int64_t count = td_shape_count(&y->shape);
    if (other == y || td_shape_count(&result->shape) != count || inputs[TD_PRODUCT_RESIDUAL])
        return false;
    product.shape = result->shape;
    bool adds = td_node_is(reader, "Add");
    /* If the epilogue has a scale or a shift already, the new term must be combined with it. That
     * is done only for a constant, which is combined once, and only in float32, where combining
     * rounds no more coarsely than the epilogue does. */
    bool combines = other->constant && y->dtype == TD_FLOAT32;
    bool is_first = !inputs[TD_PRODUCT_SHIFT] && (adds || !inputs[TD_PRODUCT_SCALE]);
    if ((is_first || combines) && td_varies_by_column(&other->shape, &y->shape, columns)) {
        int position = adds ? TD_PRODUCT_SHIFT : TD_PRODUCT_SCALE;
        if (!supports_input(builder, product, position, TD_SHAPE(columns)))
            return false;
        absorb_by_column(builder, inputs, adds, other, columns);
        return replace(builder, result, &product);
    }
    if (!adds || td_shape_count(&other->shape) != count)
        return false;
    inputs[TD_PRODUCT_RESIDUAL] = other;
    return td_product_is_supported(builder, &product) && replace(builder, result, &product);
}

static bool is_activation(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_activation activation;
    return td_activation_of(node, &activation);
}

static bool absorb_activation(td_builder *builder, const td_bound *match) {
    td_product product = td_product_of(match[PRODUCT].node);
    if (match[READER].node->inputs[0] != match[Y].value)
        return false;
    td_activation_of(match[READER].node, &product.activation);
    product.shape = match[RESULT].value->shape;
    return td_product_is_supported(builder, &product) &&
           replace(builder, match[RESULT].value, &product);
}

/* ---- Siblings ---- */

/* Bounds the search among the readers of a value. */
#define MAX_READERS 32

/* Whether the node is a plain x * weight (+ shift) into a row-major result; if so, gives its merged
 * loops. The weight and the shift must have no producer, so that no sibling depends on another. */
static bool is_projection(const td_node *node, td_loops *loops) {
    if (!td_node_is(node, "Product") || !td_node_is_static(node))
        return false;
    const td_value *weight = node->inputs[TD_B], *shift = node->inputs[TD_PRODUCT_SHIFT];
    const td_shape *shape = &node->outputs[0]->shape;
    if (weight->producer || (shift && shift->producer) || node->inputs[TD_PRODUCT_SCALE] ||
        node->inputs[TD_PRODUCT_RESIDUAL] || node->inputs[TD_A]->constant ||
        td_attr_get(node->attrs, "activation") || td_attr_get(node->attrs, "order"))
        return false;
    *loops = td_product_merged(td_product_loops(node->attrs));
    const int64_t columns = loops->sizes[TD_COLUMNS], *y = loops->operands[TD_Y].strides;
    return loops->count == TD_PRODUCT_LOOPS && columns > 1 && loops->sizes[TD_DEPTH] > 1 &&
           td_shape_count(&weight->shape) == columns * loops->sizes[TD_DEPTH] &&
           y[TD_COLUMNS] == 1 && td_shape_count(shape) > 0;
}

static bool are_siblings(const td_node *a, const td_loops *of_a, const td_node *b,
                         const td_loops *of_b) {
    const td_access *left = &of_a->operands[TD_A], *right = &of_b->operands[TD_A];
    return !a->inputs[TD_PRODUCT_SHIFT] == !b->inputs[TD_PRODUCT_SHIFT] &&
           of_a->sizes[TD_ROWS] == of_b->sizes[TD_ROWS] &&
           of_a->sizes[TD_DEPTH] == of_b->sizes[TD_DEPTH] && left->offset == right->offset &&
           left->strides[TD_ROWS] == right->strides[TD_ROWS] &&
           left->strides[TD_DEPTH] == right->strides[TD_DEPTH] &&
           td_loops_are_adjacent(of_a, TD_B, TD_COLUMNS) ==
               td_loops_are_adjacent(of_b, TD_B, TD_COLUMNS);
}

static bool shares_its_left_operand(const td_node *node, const td_pattern_node *self) {
    (void)self;
    const td_value *a = node->inputs[TD_A];
    bool is_searched = false, has_sibling = false;
    for (size_t i = 0; i < TD_MIN(a->use_count, MAX_READERS); i++) {
        is_searched |= a->uses[i].node == node;
        has_sibling |= a->uses[i].node != node && a->uses[i].node->op == node->op;
    }
    return is_searched && has_sibling;
}

static bool join_siblings(td_builder *builder, const td_bound *match) {
    const td_node *node = match[PRODUCT].node, *siblings[TD_MAX_PROJECTIONS];
    const td_value *a = node->inputs[TD_A];
    td_loops loops, other;
    if (match[Y].value->replacement ||
        !td_target_has_kernel(&builder->target, "Projections", a->dtype) ||
        !is_projection(node, &loops))
        return false;
    size_t count = 0;
    for (size_t i = 0; i < TD_MIN(a->use_count, MAX_READERS) && count < TD_MAX_PROJECTIONS; i++) {
        const td_node *reader = a->uses[i].node;
        if (a->uses[i].position == TD_A && is_projection(reader, &other) &&
            !reader->outputs[0]->replacement && are_siblings(node, &loops, reader, &other))
            siblings[count++] = reader;
    }
    td_value *outputs[TD_MAX_PROJECTIONS];
    if (count < 2 || !td_try_projections(builder, &loops, siblings, count, outputs))
        return false;
    for (size_t i = 0; i < count; i++) {
        td_value *old = siblings[i]->outputs[0];
        td_value_replace(old, td_reshape(builder, outputs[i], old->shape));
    }
    return true;
}

#define ALONE(predicate)                                                                           \
    .nodes = {[PRODUCT] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Product", predicate},                \
              [Y] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},                                              \
    .edges = {{PRODUCT, Y, 0}}
#define READ_BY(predicate, ops, reader_is)                                                         \
    .nodes = {[PRODUCT] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Product", predicate},                \
              [Y] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE},                                         \
              [READER] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, ops, reader_is},                       \
              [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},                                         \
    .edges = {{PRODUCT, Y, 0}, {Y, READER, TD_ANY_PORT}, {READER, RESULT, 0}}

static const td_pattern patterns[] = {
    {"product of a transpose", TD_SIMPLIFY, .rank = 1, .handle = absorb_transposes,
     ALONE(reads_a_copy)},
    {"product transposed", TD_SIMPLIFY, .rank = 1, .handle = absorb_output,
     READ_BY(NULL, TD_REORDERING_OPS, NULL)},

    {"product of a slice", TD_FUSE, .handle = absorb_slices, ALONE(reads_a_copy)},
    {"product and arithmetic", TD_FUSE, .handle = absorb_arithmetic,
     READ_BY(takes_epilogue, "Add|Mul", NULL)},
    {"product and activation", TD_FUSE, .handle = absorb_activation,
     READ_BY(takes_epilogue, NULL, is_activation)},
    {"product and view", TD_FUSE, .handle = absorb_output, READ_BY(NULL, "View", NULL)},
    {"sibling products", TD_FUSE, .rank = 1, .handle = join_siblings,
     ALONE(shares_its_left_operand)},
};
TD_REGISTER_PATTERNS(patterns);
