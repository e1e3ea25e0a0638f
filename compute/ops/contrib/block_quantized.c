/* MatMulNBits and GatherBlockQuantized, whose weights are codes in blocks. Both check them, and
 * then expand into a plain op on their widened form (compute/ops/quantized/weights.h). */
#include "compute/core/rounding.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/quantized/weights.h"
#include "compute/ops/shape/in_range.h"

#define SCALES (TD_ONLY(TD_FLOAT32) | TD_HALVES)
#define LEAST_BLOCK_SIZE 16
#define INT8_ACCURACY 4

static td_encoding checked_encoding(td_builder *builder, const td_node *node) {
    const int64_t bits = td_attr_int(node->attrs, "bits");
    const int64_t block_size = td_attr_int(node->attrs, "block_size");
    if (bits != 2 && bits != 4 && bits != 8)
        td_build_fail(builder, TD_UNSUPPORTED,
                      "bits is %" PRId64 ", but only 2, 4 and 8 are supported", bits);
    TD_REQUIRE(builder,
               block_size >= LEAST_BLOCK_SIZE && block_size <= TD_MAX_ELEMENTS &&
                   (block_size & (block_size - 1)) == 0,
               "block_size is %" PRId64 ", but must be a power of 2, and at least 16", block_size);
    return (td_encoding){{.axis = 1, block_size}, (int)bits};
}

static int64_t packed_bytes(int64_t count, int bits) {
    return td_divide_up(count * bits, 8);
}

/* ---- MatMulNBits ---- */

enum { A, B, B_SCALES, B_ZERO_POINTS, GROUP_INDICES, BIAS };

/* Older files have the scales and the zero points as flat lists. */
static td_value *as_matrix(td_builder *builder, const td_node *node, int position,
                           int64_t columns) {
    td_value *value = node->inputs[position];
    const int64_t rows = node->inputs[B]->shape.sizes[0];
    td_require_shape(builder, node, position,
                     value->shape.rank == 1 ? TD_SHAPE(rows * columns) : TD_SHAPE(rows, columns));
    return td_reshape(builder, value, TD_SHAPE(rows, columns));
}

/* The first `count` codes of each row, as floats. */
static td_value *codes_of(td_builder *builder, td_value *packed, int bits, int64_t count) {
    const td_shape column = TD_SHAPE(packed->shape.sizes[0], 1);
    return td_dequantize(builder, &(td_weight){{packed, td_filled(builder, TD_FLOAT32, column, 1),
                                                td_filled(builder, TD_FLOAT32, column, 0)},
                                               {{1, count}, bits, count}});
}

static bool is_in_order(const td_value *groups, int64_t depth, int64_t block_size) {
    if (!td_is_readable_constant(groups))
        return false;
    for (int64_t k = 0; k < depth; k++)
        if (td_tensor_int(groups->constant, k) != k / block_size)
            return false;
    return true;
}

/* With g_idx, each row of B names the block whose scale and zero point it takes. */
static td_value *widened_by_groups(td_builder *builder, const td_weight *weight, td_value *groups) {
    const td_encoding *encoding = &weight->encoding;
    const td_attr *along_rows = TD_ATTRS(TD_INT("axis", 1));
    td_value *scales = weight->inputs[TD_WEIGHT_SCALE],
             *zeros = weight->inputs[TD_WEIGHT_ZERO_POINT];
    if (zeros && zeros->dtype == TD_UINT8)
        zeros = codes_of(builder, zeros, encoding->bits, scales->shape.sizes[1]);
    groups = td_in_range(builder, td_slice(builder, groups, 0, 0, encoding->depth), "g_idx", 0,
                         scales->shape.sizes[1] - 1);
    zeros = zeros ? td_cast(builder, TD_OP_WITH(builder, "Gather", along_rows, zeros, groups),
                            TD_FLOAT32)
                  : td_scalar(builder, TD_FLOAT32, 1 << (encoding->bits - 1));
    scales =
        td_cast(builder, TD_OP_WITH(builder, "Gather", along_rows, scales, groups), TD_FLOAT32);
    td_value *codes =
        codes_of(builder, weight->inputs[TD_WEIGHT_CODES], encoding->bits, encoding->depth);
    return TD_OP(builder, "Mul", TD_OP(builder, "Sub", codes, zeros), scales);
}

/* B as a float32 [N, K]. */
static td_value *widened_b(td_builder *builder, const td_node *node, td_encoding encoding) {
    const int64_t blocks = node->inputs[B]->shape.sizes[1], size = encoding.granularity.block_size;
    td_value *zeros = node->inputs[B_ZERO_POINTS], *groups = node->inputs[GROUP_INDICES];
    const bool is_packed = !zeros || zeros->dtype == TD_UINT8;
    td_value *scales = as_matrix(builder, node, B_SCALES, blocks);
    if (zeros)
        zeros = as_matrix(builder, node, B_ZERO_POINTS,
                          is_packed ? packed_bytes(blocks, encoding.bits) : blocks);
    encoding.may_round = is_packed && td_attr_int(node->attrs, "accuracy_level") == INT8_ACCURACY;
    td_weight weight = {{node->inputs[B], scales, zeros}, encoding};
    if (groups && !td_shape_equal(&groups->shape, &TD_SHAPE(blocks * size)))
        td_require_shape(builder, node, GROUP_INDICES, TD_SHAPE(encoding.depth));
    if (groups && !is_in_order(groups, encoding.depth, size))
        return widened_by_groups(builder, &weight, groups);
    return td_dequantize(builder, &weight);
}

static td_status matmul_shape(td_call *call) {
    const td_tensor *a = td_input(call, A);
    td_shape shape = a->shape;
    if (shape.rank == 0)
        return TD_REFUSE(call, "A is a scalar, but must have an axis of size K");
    shape.sizes[shape.rank - 1] = td_attr_int(call->attrs, "N");
    td_set_output(call, 0, a->dtype, &shape);
    return TD_OK;
}

/* A size of 0 in B leaves the product out, so that the result is the bias. */
static void check_matmul_shapes(td_builder *builder, const td_node *node,
                                const td_encoding *encoding) {
    const td_shape *a = &node->inputs[A]->shape, *b = &node->inputs[B]->shape;
    const int64_t columns = td_attr_int(node->attrs, "N"), size = encoding->granularity.block_size;
    TD_REQUIRE_SIZES(builder, a->sizes[a->rank - 1] == encoding->depth,
                     TD_SIZES(a->sizes[a->rank - 1], encoding->depth),
                     "the last size of A is %" PRId64 ", but K is %" PRId64, a->sizes[a->rank - 1],
                     encoding->depth);
    td_shape wanted =
        TD_SHAPE(columns, td_divide_up(encoding->depth, size), packed_bytes(size, encoding->bits));
    for (int axis = 0; axis < wanted.rank && b->rank == wanted.rank; axis++)
        if (b->sizes[axis] == 0)
            wanted.sizes[axis] = 0;
    td_require_shape(builder, node, B, wanted);
    td_require_shape(builder, node, BIAS, TD_SHAPE(columns));
}

static void expand_matmul(td_builder *builder, const td_node *node, td_value **outputs) {
    if (td_attr_int(node->attrs, "weight_prepacked"))
        td_build_fail(builder, TD_UNSUPPORTED,
                      "weight_prepacked is not supported, since such a B is laid out for CUDA");
    const int64_t accuracy = td_attr_int(node->attrs, "accuracy_level");
    TD_REQUIRE(builder, accuracy <= INT8_ACCURACY,
               "accuracy_level is %" PRId64 ", but must be 0 to 4", accuracy);
    td_encoding encoding = checked_encoding(builder, node);
    encoding.depth = td_attr_int(node->attrs, "K");
    check_matmul_shapes(builder, node, &encoding);
    td_value *a = node->inputs[A], *y = NULL;
    if (td_shape_count(&node->inputs[B]->shape) > 0) {
        td_value *b = td_transpose(builder, widened_b(builder, node, encoding), (int64_t[]){1, 0});
        y = TD_OP(builder, "MatMul", td_cast(builder, a, TD_FLOAT32), b);
    } else {
        y = td_filled(builder, TD_FLOAT32, node->outputs[0]->shape, 0);
    }
    if (node->inputs[BIAS])
        y = TD_OP(builder, "Add", y, td_cast(builder, node->inputs[BIAS], TD_FLOAT32));
    outputs[0] = td_cast(builder, y, a->dtype);
}

/* ---- GatherBlockQuantized ---- */

enum { DATA, INDICES, DATA_SCALES, DATA_ZERO_POINTS };

static td_value *as_rows(td_builder *builder, td_value *x) {
    if (!x)
        return NULL;
    const int last = x->shape.rank - 1;
    return td_reshape(builder, x,
                      TD_SHAPE(td_shape_product(&x->shape, 0, last), x->shape.sizes[last]));
}

/* A table that is tied to a MatMulNBits is a reshaping of that op's B. Reading B itself lets both
 * use one copy, in the product's format. */
static td_value *unviewed(td_value *rows) {
    const td_node *view = td_static_producer(rows, "View");
    const td_shape *source = view ? &view->inputs[0]->shape : NULL;
    return source && source->rank > 1 && source->sizes[0] == rows->shape.sizes[0] ? view->inputs[0]
                                                                                  : rows;
}

/* A table of uint8 is packed along its last axis, as the B of MatMulNBits is. */
static td_value *widened_bytes(td_builder *builder, const td_node *node, td_encoding encoding) {
    td_value *const *inputs = node->inputs;
    td_shape shape = inputs[DATA]->shape, blocks = shape;
    const int last = shape.rank - 1;
    if (td_build_axis(builder, td_attr_int(node->attrs, "quantize_axis"), shape.rank) != last)
        td_build_fail(builder, TD_UNSUPPORTED,
                      "with uint8 data, quantize_axis must be the last axis");
    encoding.depth = shape.sizes[last] *= 8 / encoding.bits;
    blocks.sizes[last] = td_divide_up(encoding.depth, encoding.granularity.block_size);
    td_require_shape(builder, node, DATA_SCALES, blocks);
    blocks.sizes[last] = packed_bytes(blocks.sizes[last], encoding.bits);
    td_require_shape(builder, node, DATA_ZERO_POINTS, blocks);
    shape = td_checked_shape(builder, shape);
    td_weight weight = {{unviewed(as_rows(builder, inputs[DATA])),
                         as_rows(builder, inputs[DATA_SCALES]),
                         as_rows(builder, inputs[DATA_ZERO_POINTS])},
                        encoding};
    return td_reshape(builder, td_dequantize(builder, &weight), shape);
}

static td_value *widened_nibbles(td_builder *builder, const td_node *node, td_encoding encoding) {
    td_value *const *inputs = node->inputs;
    td_shape blocks = inputs[DATA]->shape;
    TD_REQUIRE(builder, encoding.bits == 4, "bits is %d, but the data is %s", encoding.bits,
               td_dtype_name(inputs[DATA]->dtype));
    td_granularity granularity = encoding.granularity;
    granularity.axis =
        td_build_axis(builder, td_attr_int(node->attrs, "quantize_axis"), blocks.rank);
    blocks.sizes[granularity.axis] =
        td_divide_up(blocks.sizes[granularity.axis], granularity.block_size);
    td_require_shape(builder, node, DATA_SCALES, blocks);
    td_require_shape(builder, node, DATA_ZERO_POINTS, blocks);
    return td_dequantize(
        builder,
        &(td_weight){{inputs[DATA], inputs[DATA_SCALES], inputs[DATA_ZERO_POINTS]}, {granularity}});
}

/* An index that is out of range gives zeros. */
static td_value *gather_or_zeros(td_builder *builder, td_value *table, int axis,
                                 td_value *indices) {
    const double size = (double)table->shape.sizes[axis];
    TD_REQUIRE_SIZES(builder, size > 0, TD_SIZES(0), "the data is empty along gather_axis");
    td_value *clipped = td_clip(builder, indices, -size, size - 1);
    td_value *rows = TD_OP_WITH(builder, "Gather", TD_ATTRS(TD_INT("axis", axis)), table, clipped);
    td_shape shape = rows->shape;
    for (int i = 0; i < shape.rank; i++)
        if (i < axis || i >= axis + indices->shape.rank)
            shape.sizes[i] = 1;
    td_value *is_in_range = td_reshape(builder, TD_OP(builder, "Equal", clipped, indices), shape);
    return TD_OP(builder, "Where", is_in_range, rows, td_scalar(builder, TD_FLOAT32, 0));
}

static void expand_gather(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_value *data = node->inputs[DATA];
    const td_encoding encoding = checked_encoding(builder, node);
    const int axis =
        td_build_axis(builder, td_attr_int(node->attrs, "gather_axis"), data->shape.rank);
    TD_REQUIRE(builder, data->dtype != TD_UINT8 || axis == 0,
               "with uint8 data, gather_axis must be 0");
    td_value *table = data->dtype == TD_UINT8 ? widened_bytes(builder, node, encoding)
                                              : widened_nibbles(builder, node, encoding);
    outputs[0] = td_cast(builder, gather_or_zeros(builder, table, axis, node->inputs[INDICES]),
                         node->inputs[DATA_SCALES]->dtype);
}

static const td_op ops[] = {
    {"com.microsoft.MatMulNBits",
     .inputs = {{"A", SCALES, TD_KEEPS_ROWS},
                {"B", TD_ONLY(TD_UINT8), TD_NO_GRADIENT},
                {"scales", SCALES},
                {"zero_points", SCALES | TD_ONLY(TD_UINT8), TD_OPTIONAL},
                {"g_idx", TD_ONLY(TD_INT32), TD_OPTIONAL},
                {"bias", SCALES, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"Y"}},
     .attrs = {{TD_REQUIRED_ATTR("K", TD_ATTR_INT), TD_NOT_NEGATIVE},
               {TD_REQUIRED_ATTR("N", TD_ATTR_INT), TD_NOT_NEGATIVE},
               {TD_INT("bits", 4)},
               {TD_REQUIRED_ATTR("block_size", TD_ATTR_INT)},
               {TD_INT("accuracy_level", 0), .range = TD_NOT_NEGATIVE},
               {TD_INT("weight_prepacked", 0)}},
     .shape = matmul_shape, .expand = expand_matmul},
    {"com.microsoft.GatherBlockQuantized",
     .inputs = {{"data", TD_NIBBLES | TD_ONLY(TD_UINT8), TD_NO_GRADIENT},
                {"indices", TD_INDICES},
                {"scales", SCALES},
                {"zero_points", 0, TD_OPTIONAL | TD_SAME_DTYPE | TD_NO_GRADIENT}},
     .outputs = {{"output"}},
     .attrs = {{TD_INT("gather_axis", 0)},
               {TD_INT("quantize_axis", 1)},
               {TD_INT("block_size", 128)},
               {TD_INT("bits", 4)}},
     .expand = expand_gather},
};
TD_REGISTER_OPS(ops);
