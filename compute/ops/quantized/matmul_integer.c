/* MatMulInteger. A product with one matrix becomes an IntegerProduct. Any other, and any on a
 * target without that kernel, is computed in floats, in a way that keeps the sums exact. */
#include "compute/ops/common/expansion.h"
#include "compute/ops/math/matmul.h"
#include "compute/ops/quantized/integer_product.h"

#include <float.h>
#include <math.h>

/* The most parts that the depth is cut into. */
#define MAX_PARTS 32

/* A vector of zero points has one for each row of A, or each column of B. */
static td_shape zero_point_shape(td_shape zero, const td_shape *operand, bool is_a) {
    if (td_shape_count(&zero) == 1)
        return (td_shape){0};
    return is_a && zero.rank == 1 && operand->rank > 1 ? TD_SHAPE(zero.sizes[0], 1) : zero;
}

static void check_zero_point(td_builder *builder, const td_node *node, int position) {
    const td_value *operand = node->inputs[position], *zero = node->inputs[2 + position];
    const char *slot = node->op->inputs[2 + position].name;
    if (!zero)
        return;
    if (zero->dtype != operand->dtype)
        td_build_fail(builder, TD_INVALID_TYPE, "%s is %s, but its operand is %s", slot,
                      td_dtype_name(zero->dtype), td_dtype_name(operand->dtype));
    td_shape shape = zero_point_shape(zero->shape, &operand->shape, position == 0);
    td_error ignored;
    TD_REQUIRE_SIZES(builder,
                     td_shape_broadcast(&shape, &operand->shape, &shape, &ignored) == TD_OK &&
                         td_shape_equal(&shape, &operand->shape),
                     TD_SIZES(td_shape_sum(&zero->shape), td_shape_sum(&operand->shape)),
                     "%s, of shape %s, does not fit its operand's %s", slot,
                     td_shape_text(&zero->shape).text, td_shape_text(&operand->shape).text);
}

/* Whether an operand has one zero point at most, or one for each of A's rows or B's columns. */
static bool has_simple_zero_points(const td_node *node, int position) {
    const td_value *operand = node->inputs[position], *zero = node->inputs[2 + position];
    if (!zero || td_shape_count(&zero->shape) == 1)
        return true;
    const td_shape shape = zero_point_shape(zero->shape, &operand->shape, position == 0);
    const int64_t count = td_shape_count(&shape), last = shape.sizes[shape.rank - 1];
    if (position == 1)
        return count == last;
    return last == 1 && count == td_shape_product(&operand->shape, 0, operand->shape.rank - 1);
}

/* The range [first, end) of an operand's depth, minus its zero point. */
static td_value *centered(td_builder *builder, const td_node *node, int position, td_dtype dtype,
                          int64_t first, int64_t end) {
    td_value *x = node->inputs[position], *zero = node->inputs[2 + position];
    const int axis = position == 0 || x->shape.rank == 1 ? -1 : -2;
    td_value *part = td_cast(builder, td_slice(builder, x, axis, first, end), dtype);
    if (!zero)
        return part;
    zero = td_reshape(builder, zero, zero_point_shape(zero->shape, &x->shape, position == 0));
    if (zero->shape.rank >= -axis && zero->shape.sizes[zero->shape.rank + axis] > 1)
        zero = td_slice(builder, zero, axis, first, end);
    return TD_OP(builder, "Sub", part, td_cast(builder, zero, dtype));
}

static int64_t greatest_magnitude(const td_node *node, int position) {
    const td_value *zero = node->inputs[2 + position];
    double point = 0, lowest = node->inputs[position]->dtype == TD_INT8 ? INT8_MIN : 0;
    if (zero && !td_is_scalar(zero, &point))
        return UINT8_MAX;
    return (int64_t)fmax(point - lowest, lowest + UINT8_MAX - point);
}

/* Float32 has the fast kernels, and is exact on integers up to 2^24. So the depth is cut into parts
 * whose sums cannot pass that, unless there would be too many. */
static td_value *multiply_in_parts(td_builder *builder, const td_node *node) {
    const td_shape *a = &node->inputs[0]->shape;
    const int64_t depth = a->sizes[a->rank - 1];
    const int64_t exact_depth =
        (1 << FLT_MANT_DIG) / (greatest_magnitude(node, 0) * greatest_magnitude(node, 1));
    const bool in_floats = depth <= MAX_PARTS * exact_depth;
    const td_dtype dtype = in_floats ? TD_FLOAT32 : TD_INT32;
    const int64_t step = td_even_part(depth, in_floats ? exact_depth : depth, 1);
    td_value *total = NULL;
    for (int64_t k = 0; k == 0 || k < depth; k += step) {
        td_value *left = centered(builder, node, 0, dtype, k, k + step);
        td_value *right = centered(builder, node, 1, dtype, k, k + step);
        td_value *sum = td_cast_through(builder, TD_OP(builder, "MatMul", left, right), TD_INT32);
        total = total ? TD_OP(builder, "Add", total, sum) : sum;
    }
    return total;
}

static void expand_matmul_integer(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    check_zero_point(builder, node, 0);
    check_zero_point(builder, node, 1);
    const td_integer_product product = {.inputs = {in[0], in[1], in[2], in[3]},
                                        .shape =
                                            td_matmul_shape(builder, &in[0]->shape, &in[1]->shape),
                                        .epilogue.dtype = TD_INT32};
    const bool has_kernel = in[1]->shape.rank == 2 &&
                            td_can_multiply_bytes(builder, in[1]->shape.sizes[0]) &&
                            has_simple_zero_points(node, 0) && has_simple_zero_points(node, 1);
    outputs[0] =
        has_kernel ? td_emit_integer_product(builder, &product) : multiply_in_parts(builder, node);
}

static const td_op ops[] = {
    {"MatMulInteger",
     .inputs = {{"A", TD_BYTES},
                {"B", TD_BYTES},
                {"a_zero_point", TD_BYTES, TD_OPTIONAL},
                {"b_zero_point", TD_BYTES, TD_OPTIONAL}},
     .outputs = {{"Y"}}, .expand = expand_matmul_integer},
};
TD_REGISTER_OPS(ops);
