/* Product, the one internal op that every matrix product becomes:
 *
 *     Y[row, column] = sum over depth of A[row, depth] B[depth, column]
 *
 * for each member of a batch, with every operand strided (compute/ops/common/loops.h). A batch loop
 * along which Y's stride is 0 is summed over too, which lets the gradient of each operand be one
 * more Product. Fusion may add an epilogue (compute/ops/common/epilogue.h), or join Products of one
 * A into a Projections op. */
#pragma once

#include "compute/ops/common/epilogue.h"
#include "compute/ops/common/loops.h"

enum { TD_ROWS, TD_COLUMNS, TD_DEPTH, TD_PRODUCT_LOOPS };
enum { TD_A, TD_B, TD_Y };

/* The inputs of Product after A and B. */
enum { TD_PRODUCT_SCALE = 2, TD_PRODUCT_SHIFT, TD_PRODUCT_RESIDUAL, TD_PRODUCT_INPUTS };

typedef struct {
    td_value *inputs[TD_PRODUCT_INPUTS];
    td_loops loops;
    td_shape shape; /* of Y, which the loops cover exactly */
    td_activation activation;

    /* On the last product of a chain, for graph.explain; else NULL and 0. */
    const char *order;
    int64_t cost;
} td_product;

td_product td_product_of(const td_node *node);
td_value *td_emit_product(td_builder *builder, const td_product *product);

/* Whether the target has a kernel of its own for it; see td_would_support. */
bool td_product_is_supported(td_builder *builder, const td_product *product);

/* The `supports` hook of a kernel that has no epilogue. */
bool td_product_lacks_epilogue(td_call *call);

td_loops td_product_loops(const td_attr *attrs);

/* Whether each operand's elements are adjacent along one of its two axes, which kernels rely on. */
bool td_product_is_regular(const td_loops *loops);

/* The same product, with each batch loop merged into the rows, columns or depth where the strides
 * allow. So a contiguous [8, M, K] by [K, N] becomes one [8 * M, K] by [K, N]. */
td_loops td_product_merged(td_loops loops);

/* The panel format that B may be packed into, given merged loops, or TD_PLAIN. */
td_format td_product_packing(const td_loops *merged, const td_shape *b);

/* Projections takes A, a weight for each output, and then as many shifts or none. Its loops are
 * those of one of its products, and have no batch. The weights are whole matrices, all [depth,
 * columns] or all [columns, depth], and each output is [rows, columns]. */
#define TD_MAX_PROJECTIONS 8

/* Emits it in the place of some Products, unless the target does not support it. */
bool td_try_projections(td_builder *builder, const td_loops *loops, const td_node *const *products,
                        size_t count, td_value **outputs);

/* ---- Chains of products ---- */

#define TD_MAX_FACTORS 128

typedef struct {
    td_value *value;
    int64_t rows, columns;
    int64_t offset, row_stride, column_stride;
} td_matrix;

/* A value's elements as a row-major matrix, or as the transpose of one. */
td_matrix td_matrix_of(td_value *value, int64_t rows, int64_t columns, bool transposed);

/* One product without a batch, into a row-major [rows, columns]. */
td_product td_product_of_matrices(td_matrix a, td_matrix b);

/* The order of least cost for `count` matrices, where [a, b] by [b, c] costs a * b * c. */
typedef struct {
    const td_matrix *matrices;
    size_t count;
    int64_t cost;    /* saturated */
    uint8_t *splits; /* at [first * count + last], the last matrix of the left factor */
} td_product_chain;

td_product_chain td_plan_product_chain(td_builder *builder, const td_matrix *matrices,
                                       size_t count);

/* Emits all but the last product of the chain, and returns that. */
td_product td_emit_product_chain(td_builder *builder, const td_product_chain *chain);

int64_t td_product_cost(int64_t rows, int64_t depth, int64_t columns);
int64_t td_cost_sum(int64_t a, int64_t b);
