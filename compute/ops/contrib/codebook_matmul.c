/* MatMulBnb4, the product with a weight in one of the 4-bit formats of bitsandbytes. A code picks
 * one of 16 levels, which each block of the flattened [N, K] weight scales by its largest
 * magnitude. The levels are not evenly spaced, so no narrow kernel takes them: the weight becomes
 * float32. */
#include "compute/core/rounding.h"
#include "compute/ops/contrib/contrib.h"

enum { A, B, ABSMAX };
enum { LEVELS = 16, BYTE_VALUES = LEVELS * LEVELS };

/* By quant_type: FP4, and the quantiles of a normal distribution that are called NF4. */
static const float levels[][LEVELS] = {
    {0, 1 / 192.0F, 2 / 3.0F, 1, 1 / 3.0F, 1 / 2.0F, 1 / 6.0F, 1 / 4.0F, -0.0F, -1 / 192.0F,
     -2 / 3.0F, -1, -1 / 3.0F, -1 / 2.0F, -1 / 6.0F, -1 / 4.0F},
    {-1, -0.696192801F, -0.525073051F, -0.394917488F, -0.284441382F, -0.18477343F, -0.0910500363F,
     0, 0.0795802996F, 0.160930201F, 0.246112302F, 0.337915242F, 0.440709829F, 0.562617004F,
     0.722956836F, 1},
};

/* The two levels of each byte. The first is in its high bits. */
static td_value *pairs_of_levels(td_builder *builder, int64_t type) {
    float pairs[BYTE_VALUES][2];
    for (int byte = 0; byte < BYTE_VALUES; byte++) {
        pairs[byte][0] = levels[type][byte / LEVELS];
        pairs[byte][1] = levels[type][byte % LEVELS];
    }
    return td_constant_data(builder, TD_FLOAT32, TD_SHAPE(BYTE_VALUES, 2), pairs);
}

static td_value *decoded_weight(td_builder *builder, const td_node *node, td_dtype dtype) {
    const td_shape shape = td_checked_shape(
        builder, TD_SHAPE(td_attr_int(node->attrs, "N"), td_attr_int(node->attrs, "K")));
    const int64_t count = td_shape_count(&shape), block = td_attr_int(node->attrs, "block_size");
    TD_REQUIRE(builder, block >= 16 && block <= TD_MAX_ELEMENTS && (block & (block - 1)) == 0,
               "block_size is %" PRId64 ", but must be a power of 2 from 16 on", block);
    const int64_t bytes = td_divide_up(count, 2), blocks = td_divide_up(count, block);
    td_require_shape(builder, node, B, TD_SHAPE(bytes));
    td_require_shape(builder, node, ABSMAX, TD_SHAPE(blocks));

    td_value *codes = node->inputs[B];
    if (bytes < blocks * block / 2)
        codes = TD_OP(builder, "Pad", codes, TD_INT_LIST(builder, 0, (blocks * block / 2) - bytes));
    td_value *pairs = pairs_of_levels(builder, td_attr_int(node->attrs, "quant_type"));
    td_value *units =
        TD_OP(builder, "Gather", td_cast(builder, pairs, dtype), td_cast(builder, codes, TD_INT32));
    td_value *scales = td_along(builder, td_cast(builder, node->inputs[ABSMAX], dtype), 0, 2);
    td_value *weight =
        TD_OP(builder, "Mul", td_reshape(builder, units, TD_SHAPE(blocks, block)), scales);
    weight = td_slice(builder, td_reshape(builder, weight, TD_SHAPE(blocks * block)), 0, 0, count);
    return td_reshape(builder, weight, shape);
}

static void expand_codebook_matmul(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *a = td_widen_half(builder, node->inputs[A]);
    td_value *weight = decoded_weight(builder, node, a->dtype);
    td_value *y = TD_OP_WITH(builder, "Gemm", TD_ATTRS(TD_INT("transB", 1)), a, weight);
    outputs[0] = td_cast(builder, y, node->inputs[A]->dtype);
}

static td_status check_codebook_matmul(const td_node *node, td_error *error) {
    if (td_attr_int(node->attrs, "transB"))
        return TD_OK;
    return TD_FAIL(error, TD_UNSUPPORTED, "only a transB of 1 is supported");
}

static const td_op ops[] = {
    {"com.microsoft.MatMulBnb4",
     .inputs = {{"A", TD_FLOATS}, {"B", TD_ONLY(TD_UINT8)}, {"absmax", TD_FLOATS, TD_SAME_DTYPE}},
     .outputs = {{"Y"}},
     .attrs = {{TD_REQUIRED_ATTR("K", TD_ATTR_INT), TD_POSITIVE},
               {TD_REQUIRED_ATTR("N", TD_ATTR_INT), TD_POSITIVE},
               {TD_REQUIRED_ATTR("block_size", TD_ATTR_INT), TD_POSITIVE},
               {TD_REQUIRED_ATTR("quant_type", TD_ATTR_INT), TD_FLAG},
               {TD_INT("transB", 1), .range = TD_FLAG},
               /* It changes no result. */
               {TD_INT("training_mode", 0), .range = TD_FLAG}},
     .check = check_codebook_matmul, .expand = expand_codebook_matmul},
};
TD_REGISTER_OPS(ops);
