/* Finds the integer arithmetic in a QDQ graph, which spells each op in floats between a Dequantize
 * and a Quantize:
 *
 *     Quantize(Transpose(Dequantize(q))), with one grid       ->  Transpose(q)
 *     Product(Dequantize(q), DequantizeWeights(w))            ->  IntegerProduct(q, w)
 *     Convolve(Dequantize(q), DequantizeWeights(w), bias)     ->  IntegerConvolve(q, w)
 *     IntegerProduct(q, Transpose(w))                         ->  IntegerProduct(q, w)
 *
 * The first applies to other moves and to max pools too. The new products give floats, and
 * integer_epilogue.c then takes in what follows them. */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/math/product.h"
#include "compute/ops/quantized/quantize.h"
#include "compute/ops/quantized/weights.h"
#include "compute/ops/vision/conv.h"
#include "compute/passes/quantized_operands.h"

enum { OP, RESULT };

static bool skip_round_trip(td_builder *builder, const td_bound *match) {
    const td_node *quantize = match[OP].node;
    const td_node *dequantize = td_dequantize_under(builder, quantize->inputs[TD_QUANTIZE_X]);
    td_grid from, to;
    if (!td_has_fixed_grid(dequantize, "Dequantize", &from) ||
        !td_has_fixed_grid(quantize, "Quantize", &to) || from.scale != to.scale ||
        from.zero != to.zero || from.low != to.low || from.high != to.high)
        return false;
    td_value_replace(match[RESULT].value, td_bytes_under(builder, quantize->inputs[TD_QUANTIZE_X]));
    return true;
}

/* Whether a scale or zero point, broadcast against the weights, varies only along the axis. */
static bool lies_along(const td_value *parameter, const td_shape *weights, int axis) {
    const td_shape *own = &parameter->shape;
    return td_shape_count(own) == 1 ||
           (own->rank == weights->rank && td_shape_count(own) == own->sizes[axis]);
}

/* The node that makes `w` from bytes with one scale or one for each column, or NULL. A model that
 * was trained for quantization keeps its weights as floats, and quantizes them in the graph. */
static const td_node *weights_under(const td_value *w, int column_axis) {
    const td_node *node = w->producer;
    if (!node || !td_node_is_static(node) || w->dtype != TD_FLOAT32)
        return NULL;
    const bool is_stored = td_node_is(node, "DequantizeWeights");
    if ((!is_stored && !td_node_is(node, "Dequantize")) ||
        !td_dtype_in(node->inputs[TD_WEIGHT_CODES]->dtype, TD_BYTES))
        return NULL;
    const td_value *scale = node->inputs[TD_WEIGHT_SCALE];
    if (is_stored)
        return td_attr_int(node->attrs, "block_size") == 0 &&
                       (td_shape_count(&scale->shape) == 1 ||
                        td_attr_int(node->attrs, "axis") == column_axis)
                   ? node
                   : NULL;
    const td_node *quantize = td_produced_by(node->inputs[TD_WEIGHT_CODES], "Quantize");
    return quantize && quantize->inputs[TD_QUANTIZE_X]->constant &&
                   lies_along(scale, &w->shape, column_axis) &&
                   lies_along(node->inputs[TD_WEIGHT_ZERO_POINT], &w->shape, column_axis)
               ? node
               : NULL;
}

/* Fills in the operands of `product`, and puts it in the place of the matched op. */
static bool replace(td_builder *builder, const td_bound *match, td_integer_product *product,
                    int64_t depth) {
    const td_value *x = match[OP].node->inputs[0], *w = match[OP].node->inputs[1];
    const int column_axis = product->columns_first ? 0 : 1;
    const td_node *of_x = td_dequantize_under(builder, x), *of_w = weights_under(w, column_axis);
    if (!of_x || !of_w || !td_can_multiply_bytes(builder, depth))
        return false;
    td_value **inputs = product->inputs, *scale = of_w->inputs[TD_WEIGHT_SCALE];
    scale = td_reshape(builder, td_cast(builder, scale, TD_FLOAT32),
                       TD_SHAPE(td_shape_count(&scale->shape)));
    inputs[TD_INTEGER_X] = td_bytes_under(builder, x);
    inputs[TD_INTEGER_X_ZERO] = of_x->inputs[TD_QUANTIZE_ZERO];
    inputs[TD_INTEGER_X_SCALE] = of_x->inputs[TD_QUANTIZE_SCALE];
    inputs[TD_INTEGER_W] = of_w->inputs[TD_WEIGHT_CODES];
    inputs[TD_INTEGER_W_ZERO] = of_w->inputs[TD_WEIGHT_ZERO_POINT];
    inputs[TD_INTEGER_SCALE] =
        td_broadcast_to(builder, scale, TD_SHAPE(w->shape.sizes[column_axis]));
    product->shape = match[RESULT].value->shape;
    product->epilogue.dtype = TD_FLOAT32;
    td_value_replace(match[RESULT].value, td_emit_integer_product(builder, product));
    return true;
}

static bool has_dequantized_weights(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return (td_produced_by(node->inputs[1], "DequantizeWeights") ||
            td_produced_by(node->inputs[1], "Dequantize")) &&
           td_activation_read(node->attrs).kind == TD_ACTIVATE_NOTHING;
}

/* Whether an operand is all of its value, as a row-major matrix along those two loops. */
static bool is_row_major(const td_loops *loops, int operand, int down, int across,
                         const td_value *value) {
    const td_access *access = &loops->operands[operand];
    const int64_t rows = loops->sizes[down], width = loops->sizes[across];
    return access->offset == 0 && td_loops_are_adjacent(loops, operand, across) &&
           (rows == 1 || access->strides[down] == width) &&
           td_shape_count(&value->shape) == rows * width;
}

static bool multiply_bytes(td_builder *builder, const td_bound *match) {
    td_value *const *inputs = match[OP].node->inputs;
    const td_loops loops = td_product_merged(td_product_loops(match[OP].node->attrs));
    const td_shape *w = &inputs[TD_B]->shape;
    if (inputs[TD_PRODUCT_SCALE] || inputs[TD_PRODUCT_SHIFT] || inputs[TD_PRODUCT_RESIDUAL] ||
        loops.count != TD_PRODUCT_LOOPS ||
        !is_row_major(&loops, TD_A, TD_ROWS, TD_DEPTH, inputs[TD_A]) ||
        !is_row_major(&loops, TD_Y, TD_ROWS, TD_COLUMNS, match[RESULT].value))
        return false;
    const int64_t depth = loops.sizes[TD_DEPTH], columns = loops.sizes[TD_COLUMNS];
    const bool is_plain = td_shape_equal(w, &TD_SHAPE(depth, columns)) &&
                          is_row_major(&loops, TD_B, TD_DEPTH, TD_COLUMNS, inputs[TD_B]);
    const bool is_transposed = td_shape_equal(w, &TD_SHAPE(columns, depth)) &&
                               is_row_major(&loops, TD_B, TD_COLUMNS, TD_DEPTH, inputs[TD_B]);
    td_integer_product product = {.columns_first = !is_plain};
    return (is_plain || is_transposed) && replace(builder, match, &product, depth);
}

static bool convolve_bytes(td_builder *builder, const td_bound *match) {
    const td_node *conv = match[OP].node;
    const td_shape *w = &conv->inputs[TD_CONV_FILTER]->shape;
    td_integer_product product = {.inputs[TD_INTEGER_SHIFT] = conv->inputs[TD_CONV_SHIFT],
                                  .has_window = true,
                                  .columns_first = true,
                                  .window = td_window_of(conv->attrs),
                                  .groups = td_attr_int(conv->attrs, "group")};
    return !conv->inputs[TD_CONV_SCALE] && !conv->inputs[TD_CONV_RESIDUAL] &&
           replace(builder, match, &product, td_shape_product(w, 1, w->rank));
}

static bool absorb_transpose(td_builder *builder, const td_bound *match) {
    td_value *stored = td_matrix_under_transpose(match[OP].node->inputs[TD_INTEGER_W]);
    if (!stored)
        return false;
    td_integer_product product = td_integer_product_of(match[OP].node);
    product.inputs[TD_INTEGER_W] = stored;
    product.columns_first = !product.columns_first;
    td_value_replace(match[RESULT].value, td_emit_integer_product(builder, &product));
    return true;
}

#define ALONE(op, predicate)                                                                       \
    .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, op, predicate},                            \
              [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},                                         \
    .edges = {{OP, RESULT, 0}}

static const td_pattern patterns[] = {
    {"quantized round trip", TD_FUSE, -60, .handle = skip_round_trip, ALONE("Quantize", NULL)},
    {"quantized product", TD_FUSE, -50, .handle = multiply_bytes,
     ALONE("Product", has_dequantized_weights)},
    {"integer product of a transpose", TD_FUSE, -50, .handle = absorb_transpose,
     ALONE("IntegerProduct", NULL)},
    {"quantized conv", TD_FUSE, -50, .handle = convolve_bytes,
     ALONE("Convolve", has_dequantized_weights)},
};
TD_REGISTER_PATTERNS(patterns);
