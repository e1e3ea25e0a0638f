/* MultiDot, and the matrix-chain ordering that it shares with compute/passes/product_chain.c.
 *
 * It is the textbook dynamic program. For each range of matrices, from the shortest up, it tries
 * every split into a left and a right factor, and keeps the cheapest. Emitting follows those splits
 * from the whole chain down. */
#include "compute/ops/math/product.h"

#include "compute/core/call.h"

#include <inttypes.h>

int64_t td_product_cost(int64_t rows, int64_t depth, int64_t columns) {
    int64_t cost = 0;
    if (rows == 0 || depth == 0 || columns == 0)
        return 0;
    if (__builtin_mul_overflow(rows, depth, &cost) || __builtin_mul_overflow(cost, columns, &cost))
        return INT64_MAX;
    return cost;
}

int64_t td_cost_sum(int64_t a, int64_t b) {
    return a > INT64_MAX - b ? INT64_MAX : a + b;
}

td_product_chain td_plan_product_chain(td_builder *builder, const td_matrix *matrices,
                                       size_t count) {
    int64_t *costs = td_build_alloc(builder, count * count, sizeof *costs);
    uint8_t *splits = td_build_alloc(builder, count * count, sizeof *splits);
    for (size_t length = 2; length <= count; length++)
        for (size_t first = 0, last = length - 1; last < count; first++, last++)
            for (size_t split = first; split < last; split++) {
                int64_t cost =
                    td_cost_sum(td_cost_sum(costs[(first * count) + split],
                                            costs[((split + 1) * count) + last]),
                                td_product_cost(matrices[first].rows, matrices[split].columns,
                                                matrices[last].columns));
                if (split == first || cost < costs[(first * count) + last]) {
                    costs[(first * count) + last] = cost;
                    splits[(first * count) + last] = (uint8_t)split;
                }
            }
    return (td_product_chain){matrices, count, costs[count - 1], splits};
}

/* Writes the order for graph.explain, as in "A(BC)". Matrices are A to Z, and then A1 to Z1 and so
 * on. Returns the end of what it wrote. */
static char *write_order(char *text, const td_product_chain *chain, size_t first, size_t last) {
    if (first == last) {
        *text++ = (char)('A' + (first % 26));
        if (first >= 26)
            *text++ = (char)('0' + (first / 26));
        return text;
    }
    bool whole = last - first + 1 == chain->count;
    size_t split = chain->splits[(first * chain->count) + last];
    if (!whole)
        *text++ = '(';
    text = write_order(text, chain, first, split);
    text = write_order(text, chain, split + 1, last);
    if (!whole)
        *text++ = ')';
    return text;
}

static td_product last_product(td_builder *builder, const td_product_chain *chain, size_t first,
                               size_t last);

static td_matrix factor(td_builder *builder, const td_product_chain *chain, size_t first,
                        size_t last) {
    if (first == last)
        return chain->matrices[first];
    td_product product = last_product(builder, chain, first, last);
    return td_matrix_of(td_emit_product(builder, &product), chain->matrices[first].rows,
                        chain->matrices[last].columns, false);
}

static td_product last_product(td_builder *builder, const td_product_chain *chain, size_t first,
                               size_t last) {
    size_t split = chain->splits[(first * chain->count) + last];
    td_matrix left = factor(builder, chain, first, split);
    return td_product_of_matrices(left, factor(builder, chain, split + 1, last));
}

td_product td_emit_product_chain(td_builder *builder, const td_product_chain *chain) {
    char *order = td_build_alloc(builder, chain->count, sizeof "(A1)");
    write_order(order, chain, 0, chain->count - 1);
    td_product product = last_product(builder, chain, 0, chain->count - 1);
    product.order = order;
    product.cost = chain->cost;
    return product;
}

/* A vector is a row at the start of a chain, and a column at its end. */
static td_matrix as_matrix(const td_shape *shape, bool is_first) {
    if (shape->rank == 2)
        return td_matrix_of(NULL, shape->sizes[0], shape->sizes[1], false);
    if (is_first)
        return td_matrix_of(NULL, 1, shape->sizes[0], false);
    return td_matrix_of(NULL, shape->sizes[0], 1, false);
}

static td_shape chain_shape(const td_shape *first, const td_shape *last) {
    td_shape shape = {0};
    if (first->rank == 2)
        shape.sizes[shape.rank++] = first->sizes[0];
    if (last->rank == 2)
        shape.sizes[shape.rank++] = last->sizes[1];
    return shape;
}

static td_status multi_dot_shape(td_call *call) {
    size_t count = call->input_count;
    if (count < 2 || count > TD_MAX_FACTORS)
        return TD_REFUSE(call, "it takes from 2 to %d operands, not %zu", TD_MAX_FACTORS, count);
    int64_t inner = 0;
    for (size_t i = 0; i < count; i++) {
        const td_shape *shape = &td_input(call, i)->shape;
        bool at_end = i == 0 || i == count - 1;
        if (shape->rank != 2 && !(at_end && shape->rank == 1))
            return TD_REFUSE(call, "operand %zu has rank %d, but must be a matrix%s", i,
                             shape->rank, at_end ? " or a vector" : "");
        td_matrix matrix = as_matrix(shape, i == 0);
        if (i > 0 && matrix.rows != inner)
            return TD_REFUSE_SIZES(call, TD_SIZES(inner, matrix.rows),
                                   "inner sizes %" PRId64 " and %" PRId64 " differ at operand %zu",
                                   inner, matrix.rows, i);
        inner = matrix.columns;
    }
    td_shape shape = chain_shape(&td_input(call, 0)->shape, &td_input(call, count - 1)->shape);
    td_set_output(call, 0, td_input(call, 0)->dtype, &shape);
    return TD_OK;
}

static void expand_multi_dot(td_builder *builder, const td_node *node, td_value **outputs) {
    size_t count = node->input_count;
    td_matrix *matrices = td_build_alloc(builder, count, sizeof *matrices);
    for (size_t i = 0; i < count; i++) {
        matrices[i] = as_matrix(&node->inputs[i]->shape, i == 0);
        matrices[i].value = node->inputs[i];
    }
    td_product_chain chain = td_plan_product_chain(builder, matrices, count);
    td_product product = td_emit_product_chain(builder, &chain);
    product.shape = chain_shape(&node->inputs[0]->shape, &node->inputs[count - 1]->shape);
    outputs[0] = td_emit_product(builder, &product);
}

static const td_op ops[] = {
    {.name = "MultiDot",
     .inputs = {{"X", TD_FLOATS, TD_VARIADIC | TD_SAME_DTYPE}},
     .outputs = {{"Y"}},
     .shape = multi_dot_shape,
     .expand = expand_multi_dot},
};
TD_REGISTER_OPS(ops);
