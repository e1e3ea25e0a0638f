/* Fuses the ops after an IntegerProduct or an IntegerConvolve into its epilogue, one for each
 * match. The epilogue's stages have a fixed order (compute/ops/quantized/integer_product.h), so an
 * op can join only if the product has no later stage yet.
 *
 *     dynamic   sums, Cast, Mul by the scales, Add of the bias, an activation or a residual
 *     static    sums, Add of the bias, Cast, Mul, Quantize
 *               and perhaps Dequantize, Add of a dequantized residual, Quantize */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/quantized/quantize.h"
#include "compute/passes/polynomial.h"
#include "compute/passes/quantized_operands.h"

enum { PRODUCT, Y, READER, RESULT, DEQUANTIZE, DEQUANTIZED };

typedef enum { SUMMED, SCALED, SHIFTED, ROUNDED, ADDED, ACTIVATED, QUANTIZED } stage;

static stage last_stage(const td_integer_product *product) {
    const td_integer_epilogue *epilogue = &product->epilogue;
    if (epilogue->dtype != TD_FLOAT32)
        return epilogue->dtype == TD_INT32 ? SUMMED : QUANTIZED;
    if (epilogue->activation.kind != TD_ACTIVATE_NOTHING)
        return ACTIVATED;
    if (product->inputs[TD_INTEGER_RESIDUAL])
        return ADDED;
    if (epilogue->rounding.scale != 0)
        return ROUNDED;
    return product->inputs[TD_INTEGER_SHIFT] ? SHIFTED : SCALED;
}

/* ---- Operands that broadcast against the product's result ---- */

static bool is_scalar_sized(const td_value *x) {
    return td_shape_count(&x->shape) == 1;
}

static bool varies_only_by_column(const td_integer_product *product, const td_value *x) {
    return td_varies_by_column(&x->shape, &product->shape, td_integer_product_columns(product));
}

/* Whether `x` has the result's leading axes, or none, and so one element for each run of rows. */
static bool varies_only_by_row(const td_integer_product *product, const td_value *x) {
    if (is_scalar_sized(x))
        return true;
    const td_shape *y = &product->shape;
    int axis = 0;
    while (x->shape.rank == y->rank && axis < y->rank && x->shape.sizes[axis] == y->sizes[axis])
        axis++;
    const int64_t columns = td_integer_product_columns(product);
    return axis > 0 && td_shape_product(&x->shape, axis, y->rank) == 1 && columns > 0 &&
           td_shape_product(y, axis, y->rank) % columns == 0;
}

/* Sets an input that has an element for each column, or combines it with what is there. */
static void put_by_column(td_builder *builder, td_integer_product *product, int position,
                          const char *op, td_value *x) {
    x = td_reshape(builder, x, TD_SHAPE(td_shape_count(&x->shape)));
    x = td_broadcast_to(builder, x, TD_SHAPE(td_integer_product_columns(product)));
    td_value **input = &product->inputs[position];
    *input = *input ? TD_OP(builder, op, *input, x) : x;
}

/* ---- Each of these adds an op to the product, or returns false having emitted nothing ---- */

/* A dynamic graph multiplies the two scales in a step of its own, which this saves. */
static bool absorb_both_scales(td_builder *builder, td_integer_product *product,
                               const td_value *x) {
    const td_node *both = td_static_producer(x, "Mul");
    if (!both || product->inputs[TD_INTEGER_X_SCALE] || product->inputs[TD_INTEGER_SCALE])
        return false;
    td_value *of_weights = both->inputs[both->inputs[0]->constant ? 0 : 1];
    td_value *of_rows = td_other_input(both, of_weights);
    if (!varies_only_by_row(product, of_rows) || !varies_only_by_column(product, of_weights))
        return false;
    product->inputs[TD_INTEGER_X_SCALE] = of_rows;
    put_by_column(builder, product, TD_INTEGER_SCALE, "Mul", of_weights);
    return true;
}

static bool absorb_factor(td_builder *builder, td_integer_product *product, td_value *x) {
    const stage last = last_stage(product);
    if (last != SCALED && last != SHIFTED)
        return false;
    if (last == SCALED && absorb_both_scales(builder, product, x))
        return true;
    if (last == SCALED && !x->constant && !product->inputs[TD_INTEGER_X_SCALE] &&
        varies_only_by_row(product, x)) {
        product->inputs[TD_INTEGER_X_SCALE] = x;
        return true;
    }
    const bool is_first = last == SCALED && !product->inputs[TD_INTEGER_SCALE];
    if (!(is_first || x->constant) || !varies_only_by_column(product, x))
        return false;
    put_by_column(builder, product, TD_INTEGER_SCALE, "Mul", x);
    if (last == SHIFTED)
        put_by_column(builder, product, TD_INTEGER_SHIFT, "Mul", x);
    return true;
}

static bool absorb_residual(td_integer_product *product, td_value *x) {
    const int64_t count = td_shape_count(&x->shape);
    const bool is_row =
        count == td_integer_product_columns(product) && varies_only_by_column(product, x);
    if (!is_row && count != td_shape_count(&product->shape))
        return false;
    td_grid grid;
    const bool is_bytes = td_has_fixed_grid(x->producer, "Dequantize", &grid);
    if (is_bytes)
        product->epilogue.residual = grid;
    product->inputs[TD_INTEGER_RESIDUAL] = is_bytes ? x->producer->inputs[TD_QUANTIZE_X] : x;
    return true;
}

static bool absorb_term(td_builder *builder, td_integer_product *product, td_value *x) {
    const stage last = last_stage(product);
    const bool is_free = last == SUMMED ? !product->inputs[TD_INTEGER_BIAS] : last == SCALED;
    if ((is_free || (last == SHIFTED && x->constant)) && varies_only_by_column(product, x)) {
        put_by_column(builder, product, last == SUMMED ? TD_INTEGER_BIAS : TD_INTEGER_SHIFT, "Add",
                      x);
        return true;
    }
    return last > SUMMED && last < ADDED && absorb_residual(product, x);
}

/* Where it can, it divides the scale and the shift once, and so spares dividing each result. */
static bool absorb_quantize(td_builder *builder, td_integer_product *product,
                            const td_node *quantize) {
    td_grid *grid = &product->epilogue.output;
    if (!td_has_fixed_grid(quantize, "Quantize", grid))
        return false;
    td_value **scale = &product->inputs[TD_INTEGER_SCALE],
             **shift = &product->inputs[TD_INTEGER_SHIFT];
    if (last_stage(product) <= SHIFTED && *scale && grid->scale != 1) {
        *scale = td_with_number(builder, "Div", *scale, grid->scale);
        *shift = *shift ? td_with_number(builder, "Div", *shift, grid->scale) : NULL;
        grid->scale = 1;
    }
    product->epilogue.dtype = quantize->outputs[0]->dtype;
    return true;
}

static bool absorb_reader(td_builder *builder, td_integer_product *product, const td_node *reader,
                          const td_value *y) {
    td_integer_epilogue *epilogue = &product->epilogue;
    const stage last = last_stage(product);
    if (td_shape_count(&reader->outputs[0]->shape) != td_shape_count(&y->shape))
        return false;
    if (td_node_is(reader, "Add") || td_node_is(reader, "Mul")) {
        td_value *other = td_other_input(reader, y);
        return other != y && (td_node_is(reader, "Add") ? absorb_term(builder, product, other)
                                                        : absorb_factor(builder, product, other));
    }
    if (reader->inputs[0] != y)
        return false;
    if (td_node_is(reader, "View"))
        return true;
    if (last == SUMMED) {
        epilogue->dtype = reader->outputs[0]->dtype;
        return td_node_is(reader, "Cast") && epilogue->dtype == TD_FLOAT32;
    }
    if (td_node_is(reader, "Quantize"))
        return last < QUANTIZED && absorb_quantize(builder, product, reader);
    return last < ACTIVATED && td_activation_of(reader, &epilogue->activation);
}

static bool replace(td_builder *builder, const td_bound *match, td_integer_product *product) {
    product->shape = match[RESULT].value->shape;
    td_value_replace(match[RESULT].value, td_emit_integer_product(builder, product));
    return true;
}

static bool absorb(td_builder *builder, const td_bound *match) {
    td_integer_product product = td_integer_product_of(match[PRODUCT].node);
    return absorb_reader(builder, &product, match[READER].node, match[Y].value) &&
           replace(builder, match, &product);
}

/* A match that its handler declines still hides those that overlap it, as two products do that meet
 * at one Add. So these two rule out the common ones beforehand. */
static bool has_room_for_reader(const td_bound *match) {
    const td_integer_product product = td_integer_product_of(match[PRODUCT].node);
    return !td_node_is(match[READER].node, "Add") || last_stage(&product) < ADDED;
}

static bool has_room_for_rounding(const td_bound *match) {
    td_integer_product product = td_integer_product_of(match[PRODUCT].node);
    const td_grid stored = product.epilogue.output;
    td_grid read;
    product.epilogue.dtype = TD_FLOAT32;
    return stored.scale != 0 && last_stage(&product) <= SHIFTED &&
           td_has_fixed_grid(match[DEQUANTIZE].node, "Dequantize", &read) &&
           read.zero == stored.zero && !td_node_is(match[READER].node, "View");
}

/* The product's bytes are never stored: its output's grid becomes a rounding. */
static bool absorb_after_rounding(td_builder *builder, const td_bound *match) {
    td_integer_product product = td_integer_product_of(match[PRODUCT].node);
    td_grid read = {0};
    td_has_fixed_grid(match[DEQUANTIZE].node, "Dequantize", &read);
    product.epilogue = (td_integer_epilogue){TD_FLOAT32, .rounding = product.epilogue.output,
                                             .rounded_scale = read.scale};
    return absorb_reader(builder, &product, match[READER].node, match[DEQUANTIZED].value) &&
           replace(builder, match, &product);
}

static bool may_join(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return td_op_is_elementwise(node->op) || td_node_is(node, "View");
}

#define ENDS                                                                                       \
    [PRODUCT] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "IntegerProduct|IntegerConvolve"},              \
    [Y] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE},                                                   \
    [READER] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, NULL, may_join},                                 \
    [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}

static const td_pattern patterns[] = {
    {"integer epilogue", TD_FUSE, -40, .accept = has_room_for_reader, .handle = absorb,
     .nodes = {ENDS}, .edges = {{PRODUCT, Y, 0}, {Y, READER, TD_ANY_PORT}, {READER, RESULT, 0}}},
    {"integer epilogue after rounding", TD_FUSE, -40, .accept = has_room_for_rounding,
     .handle = absorb_after_rounding,
     .nodes = {ENDS, [DEQUANTIZE] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Dequantize"},
               [DEQUANTIZED] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE}},
     .edges = {{PRODUCT, Y, 0},
               {Y, DEQUANTIZE, 0},
               {DEQUANTIZE, DEQUANTIZED, 0},
               {DEQUANTIZED, READER, TD_ANY_PORT},
               {READER, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
