/* ONNX's matrix products, which all expand into Product. */
#include "compute/ops/math/matmul.h"

#include "compute/core/call.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/math/product.h"

#include <inttypes.h>
#include <math.h>

#define PRODUCT_DTYPES (TD_FLOATS | TD_INDICES | TD_ONLY(TD_UINT32) | TD_ONLY(TD_UINT64))

/* The shapes of a matmul, with vectors as matrices. */
typedef struct {
    td_shape a, b, y;
    td_shape result; /* `y` without the axes that the vectors were given */
} matmul_shapes;

static td_status check_inner_sizes(int64_t a, int64_t b, td_error *error) {
    if (a == b)
        return TD_OK;
    return TD_FAIL_SIZES(error, TD_SIZES(a, b), "inner sizes %" PRId64 " and %" PRId64 " differ", a,
                         b);
}

static td_status size_matmul(const td_shape *a, const td_shape *b, matmul_shapes *shapes,
                             td_error *error) {
    if (a->rank == 0 || b->rank == 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "an operand has rank 0; use Mul for a scalar");
    td_shape left = shapes->a = a->rank > 1 ? *a : TD_SHAPE(1, a->sizes[0]);
    td_shape right = shapes->b = b->rank > 1 ? *b : TD_SHAPE(b->sizes[0], 1);
    int64_t rows = left.sizes[left.rank - 2], columns = right.sizes[right.rank - 1];
    TD_TRY(check_inner_sizes(left.sizes[left.rank - 1], right.sizes[right.rank - 2], error));
    left.rank -= 2;
    right.rank -= 2;
    td_shape *y = &shapes->y, *result = &shapes->result;
    TD_TRY(td_shape_broadcast(&left, &right, y, error));
    *result = *y;
    y->sizes[y->rank++] = rows;
    y->sizes[y->rank++] = columns;
    if (a->rank > 1)
        result->sizes[result->rank++] = rows;
    if (b->rank > 1)
        result->sizes[result->rank++] = columns;
    return td_shape_check(y, error);
}

/* Emits NumPy's matmul of two sized values, without MatMul's checks of their dtypes. */
static td_value *matmul(td_builder *builder, td_value *a, td_value *b) {
    matmul_shapes s = {0};
    td_build_check(builder, size_matmul(&a->shape, &b->shape, &s, builder->error));
    int batch = s.y.rank - 2;
    int64_t depth = s.a.sizes[s.a.rank - 1];
    td_product product =
        td_product_of_matrices(td_matrix_of(a, s.y.sizes[batch], depth, false),
                               td_matrix_of(b, depth, s.y.sizes[batch + 1], false));
    td_loops_add_batch(&product.loops, &s.y, batch,
                       (const td_shape *[TD_LOOP_OPERANDS]){&s.a, &s.b, &s.y});
    product.shape = s.result;
    return td_emit_product(builder, &product);
}

static td_status matmul_shape(td_call *call) {
    const td_tensor *a = td_input(call, 0);
    matmul_shapes shapes;
    TD_TRY(size_matmul(&a->shape, &td_input(call, 1)->shape, &shapes, call->error));
    td_set_output(call, 0, a->dtype, &shapes.result);
    return TD_OK;
}

td_shape td_matmul_shape(td_builder *builder, const td_shape *a, const td_shape *b) {
    matmul_shapes shapes = {0};
    td_build_check(builder, size_matmul(a, b, &shapes, builder->error));
    return shapes.result;
}

static void expand_matmul(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = matmul(builder, node->inputs[0], node->inputs[1]);
}

static bool broadcasts_to(const td_shape *from, const td_shape *to) {
    td_shape both;
    td_error ignored;
    return td_shape_broadcast(from, to, &both, &ignored) == TD_OK && td_shape_equal(&both, to);
}

static bool is_transposed(const td_shape *shape, const td_attr *attrs, const char *flag) {
    return shape->rank > 1 && td_attr_int(attrs, flag) != 0;
}

/* The shape of A or B once its flag has swapped the last two axes. */
static td_shape gemm_operand(const td_shape *stored, const td_attr *attrs, const char *flag) {
    td_shape shape = *stored;
    if (is_transposed(stored, attrs, flag)) {
        shape.sizes[shape.rank - 1] = stored->sizes[shape.rank - 2];
        shape.sizes[shape.rank - 2] = stored->sizes[shape.rank - 1];
    }
    return shape;
}

static td_status gemm_shape(td_call *call) {
    const td_tensor *a = td_input(call, 0), *b = td_input(call, 1), *c = td_input(call, 2);
    if (a->shape.rank == 0 || b->shape.rank != 2)
        return TD_REFUSE(call, "A needs rank 1 or more and B rank 2, but they have %d and %d",
                         a->shape.rank, b->shape.rank);
    td_shape shape = gemm_operand(&a->shape, call->attrs, "transA");
    td_shape right = gemm_operand(&b->shape, call->attrs, "transB");
    TD_TRY(check_inner_sizes(shape.sizes[shape.rank - 1], right.sizes[0], call->error));
    shape.sizes[shape.rank - 1] = right.sizes[1];
    if (c && !broadcasts_to(&c->shape, &shape))
        return TD_REFUSE_SIZES(call, TD_SIZES(td_shape_sum(&c->shape), td_shape_sum(&shape)),
                               "C, of shape %s, does not broadcast to %s",
                               td_shape_text(&c->shape).text, td_shape_text(&shape).text);
    td_set_output(call, 0, a->dtype, &shape);
    return TD_OK;
}

static bool is_natural(double x) {
    return x >= 0 && x == floor(x);
}

/* All of a Gemm's operand as one matrix, whose rows are its leading axes. Strides can transpose
 * only a single matrix. */
static td_matrix gemm_matrix(td_builder *builder, td_value *x, const td_attr *attrs,
                             const char *flag) {
    const td_shape shape = gemm_operand(&x->shape, attrs, flag);
    const int last = shape.rank - 1;
    const bool transposed = is_transposed(&shape, attrs, flag);
    if (transposed && shape.rank > 2)
        x = td_move_axis(builder, x, last, last - 1);
    return td_matrix_of(x, td_shape_product(&shape, 0, last), shape.sizes[last],
                        transposed && shape.rank == 2);
}

static td_value *gemm_product(td_builder *builder, const td_node *node) {
    td_matrix a = gemm_matrix(builder, node->inputs[0], node->attrs, "transA");
    td_matrix b = gemm_matrix(builder, node->inputs[1], node->attrs, "transB");
    td_product product = td_product_of_matrices(a, b);
    product.shape = gemm_operand(&node->inputs[0]->shape, node->attrs, "transA");
    product.shape.sizes[product.shape.rank - 1] = b.columns;
    return td_emit_product(builder, &product);
}

static void expand_gemm(td_builder *builder, const td_node *node, td_value **outputs) {
    double alpha = td_attr_float(node->attrs, "alpha"), beta = td_attr_float(node->attrs, "beta");
    td_value *c = beta != 0 ? node->inputs[2] : NULL;

    /* Integers are scaled by a fraction in float64, and the sum is truncated. */
    td_dtype dtype = node->inputs[0]->dtype;
    bool exact = td_dtype_in(dtype, TD_FLOATS) || (is_natural(alpha) && (!c || is_natural(beta)));
    td_dtype wide = exact ? dtype : TD_FLOAT64;
    td_value *y = td_times(builder, td_cast(builder, gemm_product(builder, node), wide), alpha);
    if (c)
        y = TD_OP(builder, "Add", y, td_times(builder, td_cast(builder, c, wide), beta));
    outputs[0] = td_cast(builder, y, dtype);
}

enum { TOKENS, WEIGHTS, GROUP_INDICES, GROUP_BIAS };

/* Each token is multiplied by the weights of the groups that it chooses, which are not known while
 * planning. If there are fewer choices than groups, it gathers a matrix for each choice. Otherwise
 * it multiplies each token by every group, and gathers the chosen results. */
static td_value *grouped_products(td_builder *builder, const td_node *node) {
    td_value *x = node->inputs[TOKENS], *w = node->inputs[WEIGHTS];
    td_value *ids = node->inputs[GROUP_INDICES];
    const int64_t tokens = ids->shape.sizes[0], choices = ids->shape.sizes[1];
    const bool few = tokens * choices < w->shape.sizes[0];
    if (few) {
        w = TD_OP(builder, "Gather", w, ids);
        x = td_reshape(builder, x, TD_SHAPE(tokens, 1, 1, x->shape.sizes[1]));
    }
    if (td_attr_int(node->attrs, "transB"))
        w = td_move_axis(builder, w, w->shape.rank - 1, w->shape.rank - 2);
    td_value *y = matmul(builder, x, w);
    if (few)
        return td_reshape(builder, y, TD_SHAPE(tokens, choices, y->shape.sizes[3]));
    return TD_OP_WITH(builder, "GatherND", TD_ATTRS(TD_INT("batch_dims", 1)),
                      td_move_axis(builder, y, 0, 1),
                      td_reshape(builder, ids, TD_SHAPE(tokens, choices, 1)));
}

static void expand_grouped_matmul(td_builder *builder, const td_node *node, td_value **outputs) {
    td_require_rank(builder, node, TOKENS, 2);
    td_require_rank(builder, node, WEIGHTS, 3);
    td_value *ids = node->inputs[GROUP_INDICES], *bias = node->inputs[GROUP_BIAS];
    td_require_shape(builder, node, GROUP_INDICES,
                     TD_SHAPE(node->inputs[TOKENS]->shape.sizes[0], ids->shape.sizes[1]));
    td_value *y = grouped_products(builder, node);
    td_require_shape(builder, node, GROUP_BIAS,
                     TD_SHAPE(node->inputs[WEIGHTS]->shape.sizes[0], y->shape.sizes[2]));
    outputs[0] = bias ? TD_OP(builder, "Add", y, TD_OP(builder, "Gather", bias, ids)) : y;
}

static const td_op ops[] = {
    {.name = "MatMul",
     .inputs = {{"A", PRODUCT_DTYPES, TD_KEEPS_ROWS}, {"B", PRODUCT_DTYPES, TD_SAME_DTYPE}},
     .outputs = {{"Y"}},
     .shape = matmul_shape,
     .expand = expand_matmul},
    {.name = "Gemm",
     .inputs = {{"A", PRODUCT_DTYPES, TD_KEEPS_ROWS},
                {"B", PRODUCT_DTYPES, TD_SAME_DTYPE},
                {"C", PRODUCT_DTYPES, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"Y"}},
     .attrs = {{TD_FLOAT("alpha", 1)},
               {TD_FLOAT("beta", 1)},
               {TD_INT("transA", 0)},
               {TD_INT("transB", 0)}},
     .shape = gemm_shape,
     .expand = expand_gemm},
    {.name = "GroupedMatMul",
     .inputs = {{"input", TD_FLOATS},
                {"weights", TD_FLOATS, TD_SAME_DTYPE},
                {"group_indices", TD_INDICES},
                {"bias", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"output"}},
     .attrs = {{TD_INT("transB", 0)}},
     .expand = expand_grouped_matmul},
};
TD_REGISTER_OPS(ops);
