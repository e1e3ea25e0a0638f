/* Matrix-chain ordering: multiplies a chain of matrices in the cheapest order.
 *
 *     (A B) v  ->  A (B v)
 *
 * From the last Product of a chain, it gathers the factors of the products that feed only it.
 * MultiDot's planner finds the order with the fewest multiplications. That ignores constants and
 * packing, so the order is used only if an estimate of the time, which counts those, also falls by
 * a fifth. */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/math/product.h"
#include "compute/ops/quantized/weights.h"

enum { PRODUCT, Y, READER, RESULT };

/* The factors of a Product of two matrices into a row-major one. A narrow weight would have to be
 * widened to be multiplied by another, so it is in no chain. */
static bool as_matrices(const td_node *node, td_matrix factors[2]) {
    if (!node || !td_node_is(node, "Product") || !td_node_is_static(node) ||
        td_is_narrow_weight(node->inputs[TD_B]))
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

/* Whether a factor is the result of a product, read untransposed and by nothing else. If so, gives
 * that product's own factors. */
static bool is_inner_product(const td_matrix *factor, td_matrix factors[2]) {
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

/* A product of constants is computed once, so it takes no time. A right factor that is not constant
 * is packed in every run, which costs about 4 more rows. Fewer than 6 rows take as long as 6, since
 * reading the right factor then dominates. */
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
    size_t count, inner_products;
} factor_list;

static estimate gather_chain(factor_list *chain, const td_matrix factors[2]) {
    estimate sides[2];
    for (int side = 0; side < 2; side++) {
        td_matrix inner[2];
        if (chain->inner_products + 2 < TD_MAX_FACTORS && is_inner_product(&factors[side], inner)) {
            chain->inner_products++;
            sides[side] = gather_chain(chain, inner);
        } else {
            chain->matrices[chain->count++] = factors[side];
            sides[side] = estimate_factor(&factors[side]);
        }
    }
    return estimate_product(sides[0], sides[1]);
}

/* Halves are left alone: they are rounded after each product, so reordering would change the result
 * too much. */
static bool ends_a_chain(const td_bound *match) {
    const td_value *result = match[RESULT].value;
    td_matrix factors[2], inner[2];
    if (!td_dtype_in(result->dtype, TD_FLOATS & ~TD_HALVES))
        return false;
    if (result->use_count != 1 || !as_matrices(result->uses[0].node, factors))
        return true;
    int side = result->uses[0].position == TD_B ? 1 : 0;
    return !is_inner_product(&factors[side], inner);
}

static bool reorder_chain(td_builder *builder, const td_bound *match) {
    factor_list found = {0};
    td_matrix factors[2];
    if (!as_matrices(match[READER].node, factors))
        return false;
    estimate current = gather_chain(&found, factors);
    td_product_chain chain = td_plan_product_chain(builder, found.matrices, found.count);
    if (chain.cost >= current.cost ||
        estimate_chain(&chain, 0, found.count - 1).time > 0.8 * current.time)
        return false;
    td_product product = td_emit_product_chain(builder, &chain);
    product.shape = match[RESULT].value->shape;
    td_value_replace(match[RESULT].value, td_emit_product(builder, &product));
    return true;
}

static const td_pattern patterns[] = {
    {"product chain", TD_SIMPLIFY, .rank = 1, .accept = ends_a_chain, .handle = reorder_chain,
     .nodes = {[PRODUCT] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Product"},
               [Y] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE},
               [READER] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Product"},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{PRODUCT, Y, 0}, {Y, READER, TD_ANY_PORT}, {READER, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
