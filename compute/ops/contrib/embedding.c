/* BERT's first layer: the layer norm of the sum of each token's word, position and segment
 * embeddings. In QEmbedLayerNormalization the five weights are bytes. Only the rows that are read
 * become floats, so a table stays as narrow as it is stored. */
#include "compute/ops/contrib/contrib.h"

#define BYTES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))

enum { INPUT_IDS, SEGMENT_IDS, WORDS, POSITIONS, SEGMENTS, GAMMA, BETA, MASK, POSITION_IDS };
enum { OUTPUT, MASK_INDEX, EMBEDDING_SUM };

/* The quantized op has no position_ids, but a scale and a zero point for each weight, in order. */
enum { FIRST_SCALE = MASK + 1, FIRST_ZERO_POINT = FIRST_SCALE + 5 };

static bool is_quantized(const td_node *node) {
    return td_dtype_in(node->inputs[WORDS]->dtype, BYTES);
}

/* `part` is all or some of the weight at `position`. */
static td_value *as_floats(td_builder *builder, const td_node *node, int position, td_value *part) {
    if (!is_quantized(node))
        return td_widen_half(builder, part);
    const int scale = FIRST_SCALE + position - WORDS, zero = FIRST_ZERO_POINT + position - WORDS;
    td_require_together(builder, node, position, scale);
    td_require_together(builder, node, position, zero);
    return TD_OP(builder, "DequantizeLinear", part, td_scalar_input(builder, node, scale),
                 td_scalar_input(builder, node, zero));
}

static int64_t checked_rows(td_builder *builder, const td_node *node, int table) {
    const int64_t rows = node->inputs[table]->shape.sizes[0];
    td_require_shape(builder, node, table, TD_SHAPE(rows, node->inputs[GAMMA]->shape.sizes[0]));
    return rows;
}

static td_value *look_up(td_builder *builder, const td_node *node, int table, int ids) {
    td_value *rows =
        td_input_in_range(builder, node, ids, 0, checked_rows(builder, node, table) - 1);
    return as_floats(builder, node, table, TD_OP(builder, "Gather", node->inputs[table], rows));
}

static td_value *position_embeddings(td_builder *builder, const td_node *node) {
    td_shape shape = node->inputs[INPUT_IDS]->shape;
    const td_value *ids = is_quantized(node) ? NULL : node->inputs[POSITION_IDS];
    if (ids) {
        shape.sizes[0] = ids->shape.sizes[0] == 1 ? 1 : shape.sizes[0];
        td_require_shape(builder, node, POSITION_IDS, shape);
        return look_up(builder, node, POSITIONS, POSITION_IDS);
    }
    const int64_t length = shape.sizes[1], rows = checked_rows(builder, node, POSITIONS);
    TD_REQUIRE_SIZES(builder, length <= rows, TD_SIZES(length, rows),
                     "there are %" PRId64 " tokens, but embeddings for only %" PRId64 " positions",
                     length, rows);
    return as_floats(builder, node, POSITIONS,
                     td_slice(builder, node->inputs[POSITIONS], 0, 0, length));
}

/* How many tokens of each sample the mask keeps; zeros without one. */
static td_value *mask_index(td_builder *builder, const td_node *node) {
    td_value *mask = node->inputs[MASK];
    if (!mask)
        return td_filled(builder, TD_INT32, TD_SHAPE(node->inputs[INPUT_IDS]->shape.sizes[0]), 0);
    td_value *is_kept = td_cast(builder, td_with_number(builder, "Equal", mask, 1), TD_INT32);
    return TD_OP_WITH(builder, "ReduceSum", TD_ATTRS(TD_INT("keepdims", 0)), is_kept,
                      TD_INT_LIST(builder, 1));
}

static void expand_embedding(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    td_require_rank(builder, node, INPUT_IDS, 2);
    td_require_shape(builder, node, SEGMENT_IDS, in[INPUT_IDS]->shape);
    td_require_shape(builder, node, MASK, in[INPUT_IDS]->shape);
    td_require_together(builder, node, SEGMENT_IDS, SEGMENTS);
    td_require_rank(builder, node, GAMMA, 1);
    td_require_shape(builder, node, BETA, in[GAMMA]->shape);

    td_value *sum = look_up(builder, node, WORDS, INPUT_IDS);
    sum = TD_OP(builder, "Add", sum, position_embeddings(builder, node));
    if (in[SEGMENTS])
        sum = TD_OP(builder, "Add", sum, look_up(builder, node, SEGMENTS, SEGMENT_IDS));
    td_value *gamma = as_floats(builder, node, GAMMA, in[GAMMA]);
    td_value *beta = as_floats(builder, node, BETA, in[BETA]);
    td_value *y = TD_OP_WITH(builder, "LayerNormalization",
                             td_attrs_without(builder, node, "mask_index_type"), sum, gamma, beta);

    const td_dtype dtype = is_quantized(node) ? TD_FLOAT32 : in[WORDS]->dtype;
    outputs[OUTPUT] = td_cast(builder, y, dtype);
    if (td_wants_output(node, MASK_INDEX))
        outputs[MASK_INDEX] = mask_index(builder, node);
    if (td_wants_output(node, EMBEDDING_SUM))
        outputs[EMBEDDING_SUM] = td_cast(builder, sum, dtype);
}

// clang-format off
#define IDS {"input_ids", TD_INDICES}, {"segment_ids", TD_INDICES, TD_OPTIONAL}
#define EACH_WEIGHT(suffix, dtypes, flags)                                                         \
    {"word_embedding" suffix, dtypes, flags}, {"position_embedding" suffix, dtypes, flags},        \
    {"segment_embedding" suffix, dtypes, (flags) | TD_OPTIONAL}, {"gamma" suffix, dtypes, flags},  \
    {"beta" suffix, dtypes, flags}
// clang-format on

static const td_op ops[] = {
    {"com.microsoft.EmbedLayerNormalization",
     .inputs = {IDS,
                EACH_WEIGHT("", TD_FLOATS, TD_SAME_DTYPE),
                {"mask", TD_INDICES, TD_OPTIONAL},
                {"position_ids", TD_INDICES, TD_OPTIONAL}},
     .outputs = {{"output"}, {"mask_index", 0, TD_OPTIONAL}, {"embedding_sum", 0, TD_OPTIONAL}},
     /* The second says only whether the node has the output mask_index. */
     .attrs = {{TD_FLOAT("epsilon", 1e-12)}, {TD_INT("mask_index_type", 1), .range = TD_FLAG}},
     .dtype_slot = WORDS, .expand = expand_embedding},
    {"com.microsoft.QEmbedLayerNormalization",
     .inputs = {IDS,
                EACH_WEIGHT("", BYTES, 0),
                {"mask", TD_INDICES, TD_OPTIONAL},
                EACH_WEIGHT("_scale", TD_ONLY(TD_FLOAT32), 0),
                EACH_WEIGHT("_zero_point", BYTES, 0)},
     .outputs = {{"output"}, {"mask_index", 0, TD_OPTIONAL}},
     /* The quantizer copies the second from the node that it replaces. */
     .attrs = {{TD_FLOAT("epsilon", 1e-12)}, {TD_INT("mask_index_type", 1), .range = TD_FLAG}},
     .dtype_slot = WORDS, .expand = expand_embedding},
};
TD_REGISTER_OPS(ops);
