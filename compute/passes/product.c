/* What a Product takes over from its neighbours: copies, an epilogue, siblings and a chain. */
#include "compute/ops/math/product.h"

#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/support.h"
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

/* A shift is by column, so the columns must stay what they are. */
static bool keeps_its_epilogue(const td_loops *loops, const td_loops *before) {
    return keeps_its_speed(loops, before) && td_product_merged(*loops).sizes[TD_COLUMNS] ==
                                                 td_product_merged(*before).sizes[TD_COLUMNS];
}

static bool absorb_inputs(td_builder *builder, const td_bound *match, bool parts) {
    td_product product = td_product_of(match[PRODUCT].node);
    const td_absorption rules = {
        parts, NULL, has_epilogue(match[PRODUCT].node) ? keeps_its_epilogue : keeps_its_speed};
    bool changed = false;
    for (int operand = TD_A; operand <= TD_B; operand++)
        changed |= td_absorb_input(&product.loops, operand, &product.inputs[operand], &rules);
    return changed && replace(builder, match[Y].value, &product);
}

static bool absorb_wholes(td_builder *builder, const td_bound *match) {
    return absorb_inputs(builder, match, false);
}

static bool absorb_parts(td_builder *builder, const td_bound *match) {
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
        if (product.inputs[TD_B]->constant &&
            !td_loops_are_adjacent(&product.loops, TD_Y, TD_COLUMNS))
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

/* Whether `x`, broadcast to `y`, repeats every `columns` elements, and has no more than that. */
static bool varies_by_column(const td_shape *x, const td_shape *y, int64_t columns) {
    int64_t count = 1;
    for (int back = 1; back <= x->rank && count < columns; back++) {
        if (back > y->rank || x->sizes[x->rank - back] != y->sizes[y->rank - back])
            return td_shape_count(x) == 1;
        count *= x->sizes[x->rank - back];
    }
    return td_shape_count(x) == 1 || (count == columns && td_shape_count(x) == columns);
}

static td_value *combined(td_builder *builder, const char *op, td_value *old, td_value *x) {
    return old ? TD_OP(builder, op, old, x) : x;
}

/* Asks about the product with that one of its epilogue's inputs, before the input is emitted. */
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
    /* A term joins an earlier one only if that is computed once, as a constant is, and rounds as
     * finely as the epilogue would. */
    bool combines = other->constant && y->dtype == TD_FLOAT32;
    bool is_first = !inputs[TD_PRODUCT_SHIFT] && (adds || !inputs[TD_PRODUCT_SCALE]);
    if ((is_first || combines) && varies_by_column(&other->shape, &y->shape, columns)) {
        int position = adds ? TD_PRODUCT_SHIFT : TD_PRODUCT_SCALE;
        if (!supports_input(builder, product, position, TD_SHAPE(columns)))
            return false;
        absorb_by_column(builder, inputs, adds, other, columns);
        return replace(builder, result, &product);
    }
    inputs[TD_PRODUCT_RESIDUAL] = other;
    return adds && td_shape_count(&other->shape) == count &&
           td_product_is_supported(builder, &product) && replace(builder, result, &product);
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
#define MOST_READERS 32

/* The merged loops of a product of rows and a whole weight, into a row-major Y. What it reads
 * beside A is there from the start of a run, so no sibling can depend on another. */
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
    for (size_t i = 0; i < TD_MIN(a->use_count, MOST_READERS); i++) {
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
    for (size_t i = 0; i < TD_MIN(a->use_count, MOST_READERS) && count < TD_MAX_PROJECTIONS; i++) {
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

/* ---- Chains ---- */

/* The factors of a Product of two matrices into a row-major one. */
static bool as_matrices(const td_node *node, td_matrix factors[2]) {
    if (!node || !td_node_is(node, "Product") || !td_node_is_static(node))
        return false;
    td_loops loops = td_product_merged(td_product_loops(node->attrs));
    const int64_t *sizes = loops.sizes;
    const td_access *a = &loops.operands[TD_A], *b = &loops.operands[TD_B];
    factors[0] = (td_matrix){node->inputs[TD_A], sizes[TD_ROWS],      sizes[TD_DEPTH],
                             a->offset,          a->strides[TD_ROWS], a->strides[TD_DEPTH]};
    factors[1] = (td_matrix){node->inputs[TD_B], sizes[TD_DEPTH],      sizes[TD_COLUMNS],
                             b->offset,          b->strides[TD_DEPTH], b->strides[TD_COLUMNS]};
    return loops.count == TD_PRODUCT_LOOPS && !td_loops_are_empty(&loops) &&
           td_loops_are_adjacent(&loops, TD_Y, TD_COLUMNS);
}

/* Whether a factor is a product that nothing else reads, just as that wrote it. */
static bool is_link(const td_matrix *factor, td_matrix factors[2]) {
    const td_value *value = factor->value;
    return value->use_count == 1 && !value->is_output && as_matrices(value->producer, factors) &&
           factors[0].rows == factor->rows && factors[1].columns == factor->columns &&
           (factor->columns == 1 || factor->column_stride == 1);
}

typedef struct {
    int64_t rows, columns;
    bool is_constant;
    int64_t cost; /* as the planner counts it */
    double time;  /* in each run, in multiply-adds */
} estimate;

/* Constants are multiplied and packed once; any other right factor is packed in every run, and
 * few rows take as long as reading it does. */
static estimate estimate_product(estimate a, estimate b) {
    estimate product = {a.rows, b.columns, a.is_constant && b.is_constant};
    product.cost =
        td_cost_sum(td_cost_sum(a.cost, b.cost), td_product_cost(a.rows, b.rows, b.columns));
    double rows = (double)TD_MAX(a.rows, 6) + (b.is_constant ? 0 : 4);
    if (!product.is_constant)
        product.time = a.time + b.time + (rows * (double)b.rows * (double)b.columns);
    return product;
}

static estimate estimate_factor(const td_matrix *factor) {
    return (estimate){factor->rows, factor->columns, factor->value->constant != NULL};
}

static estimate estimate_chain(const td_product_chain *chain, size_t first, size_t last) {
    if (first == last)
        return estimate_factor(&chain->matrices[first]);
    size_t split = chain->splits[(first * chain->count) + last];
    return estimate_product(estimate_chain(chain, first, split),
                            estimate_chain(chain, split + 1, last));
}

typedef struct {
    td_matrix matrices[TD_MAX_FACTORS];
    size_t count, links;
} gathering;

static estimate gather_chain(gathering *chain, const td_matrix factors[2]) {
    estimate sides[2];
    for (int side = 0; side < 2; side++) {
        td_matrix inner[2];
        if (chain->links + 2 < TD_MAX_FACTORS && is_link(&factors[side], inner)) {
            chain->links++;
            sides[side] = gather_chain(chain, inner);
        } else {
            chain->matrices[chain->count++] = factors[side];
            sides[side] = estimate_factor(&factors[side]);
        }
    }
    return estimate_product(sides[0], sides[1]);
}

/* Rounding to a half after each product makes the order show too much. */
static bool ends_a_chain(const td_bound *match) {
    const td_value *result = match[RESULT].value;
    td_matrix factors[2], inner[2];
    if (!td_dtype_in(result->dtype, TD_FLOATS & ~TD_HALVES))
        return false;
    return result->use_count != 1 || !as_matrices(result->uses[0].node, factors) ||
           !is_link(&factors[result->uses[0].position == TD_B], inner);
}

static bool reorder_chain(td_builder *builder, const td_bound *match) {
    gathering found = {0};
    td_matrix factors[2];
    if (!as_matrices(match[READER].node, factors))
        return false;
    estimate now = gather_chain(&found, factors);
    td_product_chain chain = td_plan_product_chain(builder, found.matrices, found.count);
    if (chain.cost >= now.cost || estimate_chain(&chain, 0, found.count - 1).time > 0.8 * now.time)
        return false;
    td_product product = td_emit_product_chain(builder, &chain);
    product.shape = match[RESULT].value->shape;
    return replace(builder, match[RESULT].value, &product);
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
    {"product of a transpose", TD_SIMPLIFY, .rank = 1, .handle = absorb_wholes,
     ALONE(reads_a_copy)},
    {"product transposed", TD_SIMPLIFY, .rank = 1, .handle = absorb_output,
     READ_BY(NULL, TD_REORDERING_OPS, NULL)},
    {"product chain", TD_SIMPLIFY, .rank = 1, .accept = ends_a_chain, .handle = reorder_chain,
     READ_BY(NULL, "Product", NULL)},

    {"product of a slice", TD_FUSE, .handle = absorb_parts, ALONE(reads_a_copy)},
    {"product and arithmetic", TD_FUSE, .handle = absorb_arithmetic,
     READ_BY(takes_epilogue, "Add|Mul", NULL)},
    {"product and activation", TD_FUSE, .handle = absorb_activation,
     READ_BY(takes_epilogue, NULL, is_activation)},
    {"product and view", TD_FUSE, .handle = absorb_output, READ_BY(NULL, "View", NULL)},
    {"sibling products", TD_FUSE, .rank = 1, .handle = join_siblings,
     ALONE(shares_its_left_operand)},
};
TD_REGISTER_PATTERNS(patterns);
