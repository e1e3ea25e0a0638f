/* Fuses the widening of a narrow weight (compute/ops/quantized/weights.h) into what reads it:
 *
 *     Cast(Transpose(w))                       ->  Transpose(Cast(w)), which a Product takes in
 *     Product(x, widened w1), Product(x, ...)  ->  NarrowProduct(x, w1, ...)
 *     Convolve(x, widened w)                   ->  NarrowConvolve(x, w)
 *     Gather(widened w, indices)               ->  GatherWeights(w, indices)
 *
 * That comes after products and convolutions have their epilogues, and after the integer passes
 * have taken theirs. A widening that is left, as for a batch of products, is moved to just before
 * its first reader, so that a run has few weights widened at a time. */
#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/kernel_query.h"
#include "compute/ops/math/product.h"
#include "compute/ops/quantized/narrow.h"
#include "compute/ops/shape/strided.h"

#include <string.h>

enum { OP, RESULT };

/* An op that computes in halves reads their constants with no Cast. */
static bool find_weight(td_value *value, td_weight *weight) {
    *weight = (td_weight){{value}};
    return td_is_half_weight(value) || td_node_widens(value->producer, weight);
}

static td_value *as_float32(td_builder *builder, td_value *value) {
    return value ? td_cast(builder, value, TD_FLOAT32) : NULL;
}

static void replace(td_builder *builder, td_value *old, td_value *value) {
    td_value_replace(old, td_cast(builder, td_reshape(builder, value, old->shape), old->dtype));
}

/* Whether a panel's padding would add more than a quarter to a weight that is not small. */
static bool pads_too_much(int64_t columns, int64_t depth) {
    int64_t padding = td_round_up(columns, TD_PANEL_WIDTH) - columns;
    return padding * 4 > columns && padding * depth > (1 << 18);
}

/* Whether the weight has one scale, or one for each place along the axis. */
static bool is_scaled_along(const td_weight *weight, int axis) {
    const td_value *scale = weight->inputs[TD_WEIGHT_SCALE];
    const td_granularity *granularity = &weight->encoding.granularity;
    return !scale || (granularity->block_size == 0 &&
                      (granularity->axis == axis || td_shape_count(&scale->shape) == 1));
}

static bool casts_a_transposed_weight(const td_node *node, const td_pattern_node *self) {
    (void)self;
    const td_node *transpose = td_static_producer(node->inputs[0], "Transpose");
    return transpose && td_is_half_weight(transpose->inputs[0]) &&
           node->outputs[0]->dtype == TD_FLOAT32;
}

static bool cast_first(td_builder *builder, const td_bound *match) {
    const td_node *transpose = match[OP].node->inputs[0]->producer;
    if (!td_keeps_weights_narrow(builder))
        return false;
    td_value *wide = as_float32(builder, transpose->inputs[0]);
    td_value_replace(match[RESULT].value, TD_OP_WITH(builder, "Transpose", transpose->attrs, wide));
    return true;
}

/* ---- Products ---- */

/* Bounds the search for siblings among the readers of a value. */
#define MAX_READERS 32

typedef struct {
    td_product product; /* with merged loops */
    td_weight weight;
    td_value *result;
    int column_axis;
    bool is_transposed; /* the weight's scales or its format suit columns on the other axis */
} narrow_product;

/* The axis of B that its columns are on, or -1 unless the loops read all of a matrix. */
static int find_column_axis(const td_loops *loops, const td_shape *b) {
    const int64_t columns = loops->sizes[TD_COLUMNS], depth = loops->sizes[TD_DEPTH];
    if (td_shape_equal(b, &TD_SHAPE(columns, depth)) &&
        td_loops_are_adjacent(loops, TD_B, TD_DEPTH))
        return 0;
    return td_shape_equal(b, &TD_SHAPE(depth, columns)) &&
                   td_loops_are_adjacent(loops, TD_B, TD_COLUMNS)
               ? 1
               : -1;
}

static bool has_blocks_along(const td_weight *weight, int axis) {
    return weight->encoding.granularity.block_size > 0 &&
           weight->encoding.granularity.axis == axis &&
           weight->inputs[TD_WEIGHT_SCALE]->dtype != TD_FLOAT64;
}

static bool suits_columns_on(const td_weight *weight, int axis) {
    return is_scaled_along(weight, axis) || has_blocks_along(weight, 1 - axis);
}

/* A backward pass reads the transpose of what the forward pass has had packed. */
static bool is_packed_for_columns_on(const td_weight *weight, int axis) {
    const td_format format = weight->inputs[TD_WEIGHT_CODES]->format;
    return axis == 0 ? format == TD_HALF_PANELS_FIRST || format == TD_WORD_PANELS_FIRST
                     : format == TD_HALF_PANELS_LAST || format == TD_WORD_PANELS_LAST;
}

static bool describe(const td_node *node, narrow_product *found) {
    if (!td_node_is(node, "Product") || !td_node_is_static(node) || node->outputs[0]->replacement ||
        !find_weight(node->inputs[TD_B], &found->weight))
        return false;
    found->product = td_product_of(node);
    found->result = node->outputs[0];
    td_loops *loops = &found->product.loops;
    *loops = td_product_merged(*loops);
    if (loops->count > TD_PRODUCT_LOOPS || td_loops_are_empty(loops) ||
        !td_loops_are_adjacent(loops, TD_Y, TD_COLUMNS) ||
        pads_too_much(loops->sizes[TD_COLUMNS], loops->sizes[TD_DEPTH]))
        return false;
    const int axis = found->column_axis = find_column_axis(loops, &node->inputs[TD_B]->shape);
    if (axis < 0)
        return false;
    found->is_transposed = !suits_columns_on(&found->weight, axis) ||
                           is_packed_for_columns_on(&found->weight, 1 - axis);
    if (found->is_transposed) /* Gradients are not rounded. */
        found->weight.encoding.may_round = false;
    return suits_columns_on(&found->weight, found->is_transposed ? 1 - axis : axis);
}

/* Whether it reads nothing that is computed but A, and so cannot depend on a sibling. */
static bool is_independent(const narrow_product *p) {
    const td_value *shift = p->product.inputs[TD_PRODUCT_SHIFT];
    for (int i = 0; i < TD_WEIGHT_INPUTS; i++)
        if (p->weight.inputs[i] && p->weight.inputs[i]->producer)
            return false;
    return !(shift && shift->producer) && !p->product.inputs[TD_PRODUCT_SCALE] &&
           !p->product.inputs[TD_PRODUCT_RESIDUAL];
}

static bool are_siblings(const narrow_product *p, const narrow_product *q) {
    const td_loops *left = &p->product.loops, *right = &q->product.loops;
    const td_access *a = &left->operands[TD_A], *b = &right->operands[TD_A];
    const td_encoding *e = &p->weight.encoding, *f = &q->weight.encoding;
    return is_independent(q) && left->sizes[TD_ROWS] == right->sizes[TD_ROWS] &&
           left->sizes[TD_DEPTH] == right->sizes[TD_DEPTH] && a->offset == b->offset &&
           a->strides[TD_ROWS] == b->strides[TD_ROWS] &&
           a->strides[TD_DEPTH] == b->strides[TD_DEPTH] && p->column_axis == q->column_axis &&
           p->is_transposed == q->is_transposed &&
           e->granularity.block_size == f->granularity.block_size && e->bits == f->bits &&
           e->may_round == f->may_round &&
           !(p->product.activation.kind && q->product.activation.kind);
}

/* Adds to the one product in `all`, and keeps any that has an activation first. */
static size_t add_siblings(narrow_product *all) {
    const td_value *a = all[0].product.inputs[TD_A], *first = all[0].result;
    size_t count = 1;
    for (size_t i = 0; i < TD_MIN(a->use_count, MAX_READERS) && count < TD_MAX_NARROW_PRODUCTS;
         i++) {
        narrow_product other;
        if (a->uses[i].position != TD_A || !describe(a->uses[i].node, &other) ||
            other.result == first || !are_siblings(&all[0], &other))
            continue;
        size_t place = other.product.activation.kind ? 0 : count;
        all[count++] = all[0];
        all[place] = other;
    }
    return count;
}

static void emit_products(td_builder *builder, const narrow_product *all, size_t count,
                          td_value **outputs) {
    const td_product *first = &all[0].product;
    td_value
        *inputs[TD_NARROW_FIRST_WEIGHT + (TD_MAX_NARROW_PRODUCTS * TD_INPUTS_PER_NARROW_PRODUCT)];
    inputs[TD_NARROW_A] = as_float32(builder, first->inputs[TD_A]);
    inputs[TD_NARROW_SCALE] = as_float32(builder, first->inputs[TD_PRODUCT_SCALE]);
    inputs[TD_NARROW_RESIDUAL] = as_float32(builder, first->inputs[TD_PRODUCT_RESIDUAL]);
    for (size_t i = 0; i < count; i++) {
        for (int which = 0; which < TD_WEIGHT_INPUTS; which++)
            inputs[td_narrow_input(i, which)] = all[i].weight.inputs[which];
        inputs[td_narrow_input(i, TD_NARROW_SHIFT)] =
            as_float32(builder, all[i].product.inputs[TD_PRODUCT_SHIFT]);
    }
    const td_access *a = &first->loops.operands[TD_A];
    const int64_t sizes[] = {first->loops.sizes[TD_ROWS], first->loops.sizes[TD_DEPTH]};
    const int64_t strides[] = {a->strides[TD_ROWS], a->strides[TD_DEPTH]};
    const td_attr *attrs =
        TD_ATTRS(TD_INTS("a_sizes", sizes, 2), TD_INTS("a_strides", strides, 2),
                 TD_INT("a_offset", a->offset), TD_INT("column_axis", all[0].column_axis),
                 TD_INT("transposed", all[0].is_transposed), TD_ENCODED_AS(all[0].weight.encoding));
    td_emit_many(builder, "NarrowProduct",
                 td_attrs_with_activation(builder, attrs, first->activation), inputs,
                 td_narrow_input(count, 0), outputs, count);
}

static bool fuse_products(td_builder *builder, const td_bound *match) {
    narrow_product all[TD_MAX_NARROW_PRODUCTS];
    if (!td_keeps_weights_narrow(builder) || !describe(match[OP].node, &all[0]))
        return false;
    const size_t count = is_independent(&all[0]) ? add_siblings(all) : 1;
    td_value *outputs[TD_MAX_NARROW_PRODUCTS];
    emit_products(builder, all, count, outputs);
    for (size_t i = 0; i < count; i++)
        replace(builder, all[i].result, outputs[i]);
    return true;
}

static bool reads_a_weight(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_weight weight;
    return find_weight(node->inputs[1], &weight);
}

/* ---- Convolutions ---- */

/* Winograd's method would widen and transform the filter in each run. That pays in a network's
 * first layers, which have small filters and large images. */
#define MOST_WINOGRAD_WEIGHTS (128 * 128 * 9)

static bool is_not_for_winograd(const td_node *node, const td_pattern_node *self) {
    const td_shape *filter = &node->inputs[TD_CONV_FILTER]->shape;
    return reads_a_weight(node, self) &&
           (filter->rank != 4 || filter->sizes[2] != 3 || td_attr_int(node->attrs, "group") > 1 ||
            td_shape_count(filter) > (int64_t)MOST_WINOGRAD_WEIGHTS);
}

static bool fuse_convolution(td_builder *builder, const td_bound *match) {
    const td_node *node = match[OP].node;
    td_weight weight;
    find_weight(node->inputs[TD_CONV_FILTER], &weight);
    td_value x = td_placeholder(TD_FLOAT32, node->inputs[TD_CONV_X]->shape);
    td_value *inputs[] = {[TD_CONV_X] = &x,
                          [TD_CONV_FILTER] = weight.inputs[TD_WEIGHT_CODES],
                          [TD_FILTER_SCALE] = weight.inputs[TD_WEIGHT_SCALE],
                          [TD_FILTER_ZERO_POINT] = weight.inputs[TD_WEIGHT_ZERO_POINT]};
    if (!is_scaled_along(&weight, 0) || td_attr_get(node->attrs, "exact") ||
        !td_would_support(builder, "NarrowConvolve", node->attrs, inputs, TD_COUNT_OF(inputs), 1))
        return false;
    for (int i = TD_CONV_X; i <= TD_CONV_RESIDUAL; i++)
        if (i != TD_CONV_FILTER)
            inputs[i] = as_float32(builder, node->inputs[i]);
    replace(builder, match[RESULT].value,
            td_emit(builder, "NarrowConvolve", node->attrs, inputs, TD_COUNT_OF(inputs)));
    return true;
}

/* ---- Tables ---- */

static bool gathers_rows(td_use use) {
    if (!td_node_is(use.node, "Gather") || use.position != 0)
        return false;
    const int64_t axis = td_attr_int(use.node->attrs, "axis");
    return axis == 0 || axis == -use.node->inputs[0]->shape.rank;
}

static td_value *gather_rows(td_builder *builder, const td_weight *table, bool is_transposed,
                             td_value *indices) {
    return TD_OP_WITH(builder, "GatherWeights",
                      TD_ATTRS(TD_ENCODED_AS(table->encoding), TD_INT("transposed", is_transposed)),
                      table->inputs[TD_WEIGHT_CODES], table->inputs[TD_WEIGHT_SCALE],
                      table->inputs[TD_WEIGHT_ZERO_POINT], indices);
}

static bool widens_a_weight(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_weight weight;
    return td_node_widens(node, &weight);
}

/* It starts from the table, since no pattern matches a Gather of ragged or unsized indices. */
static bool fuse_gathers(td_builder *builder, const td_bound *match) {
    const td_value *wide = match[RESULT].value;
    td_weight table;
    td_node_widens(match[OP].node, &table);
    bool changed = false;
    for (size_t i = 0; i < wide->use_count && td_keeps_weights_narrow(builder); i++) {
        const td_node *gather = wide->uses[i].node;
        if (!gathers_rows(wide->uses[i]))
            continue;
        td_builder_emit_for(builder, gather, builder->fusion);
        td_value_replace(gather->outputs[0],
                         gather_rows(builder, &table, false, gather->inputs[1]));
        changed = true;
    }
    return changed;
}

static bool is_float_weight(const td_value *value) {
    return td_is_half_weight(value) || (td_is_fixed(value) && value->dtype == TD_FLOAT32 &&
                                        value->shape.rank == 2 && !value->levels);
}

static bool has_product_reader(const td_value *value) {
    for (size_t i = 0; i < TD_MIN(value->use_count, MAX_READERS); i++)
        if (!td_node_is(value->uses[i].node, "Gather") &&
            (value->dtype != TD_FLOAT32 ||
             td_is_one_of(value->uses[i].node->op->name, "Product|Projections")))
            return true;
    return false;
}

/* A Gather would need a plain copy of a table that a product has had packed, or that is the
 * transpose of a product's weight. */
static bool find_tied_table(const td_node *gather, td_weight *table, bool *is_transposed) {
    td_value *value = gather->inputs[0];
    const td_node *transpose = td_static_producer(value, "Transpose");
    *is_transposed = transpose && value->shape.rank == 2;
    if (*is_transposed)
        value = transpose->inputs[0];
    *table = (td_weight){{value}};
    if (!gathers_rows((td_use){(td_node *)gather, 0}))
        return false;
    if (!*is_transposed)
        return is_float_weight(value) && (value->format != TD_PLAIN || has_product_reader(value));
    int64_t permutation[2];
    td_permutation_of(transpose->attrs, 2, permutation);
    return permutation[0] == 1 &&
           (is_float_weight(value) ||
            (td_node_widens(value->producer, table) && table->encoding.bits == 0));
}

static bool reads_tied_table(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_weight table;
    bool is_transposed = false;
    return find_tied_table(node, &table, &is_transposed);
}

static bool gather_tied_table(td_builder *builder, const td_bound *match) {
    td_weight table;
    bool is_transposed = false;
    if (!td_keeps_weights_narrow(builder) ||
        !find_tied_table(match[OP].node, &table, &is_transposed))
        return false;
    replace(builder, match[RESULT].value,
            gather_rows(builder, &table, is_transposed, match[OP].node->inputs[1]));
    return true;
}

/* ---- The widenings that are left ---- */

#define POSTPONED "late widening"

static bool postpone(td_builder *builder, const td_bound *match) {
    const td_node *node = match[OP].node, *first = NULL;
    td_value *old = match[RESULT].value, *wide = NULL;
    for (size_t i = 0; i < old->use_count; i++)
        if (!first || old->uses[i].node->id < first->id)
            first = old->uses[i].node;
    if (!first || first->id == node->id + 1 || !td_keeps_weights_narrow(builder) ||
        (node->fusion && strcmp(node->fusion, POSTPONED) == 0))
        return false;
    td_builder_emit_for(builder, first, POSTPONED);
    td_emit_again(builder, node, node->inputs, &wide);
    td_value_replace(old, wide);
    return true;
}

#define WIDENINGS "Cast|DequantizeBlocks|DequantizeWeights"
#define ONE_OP(names, predicate)                                                                   \
    .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, names, predicate},                         \
              [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},                                         \
    .edges = {{OP, RESULT, 0}}

/* Those of rank 1 come before the other patterns of that rank, by their names. */
static const td_pattern patterns[] = {
    {"cast of a transposed weight", TD_SIMPLIFY, .handle = cast_first,
     ONE_OP("Cast", casts_a_transposed_weight)},

    {"narrow filter", TD_FUSE, .rank = 1, .handle = fuse_convolution,
     ONE_OP("Convolve", is_not_for_winograd)},
    {"narrow product", TD_FUSE, .rank = 1, .handle = fuse_products,
     ONE_OP("Product", reads_a_weight)},
    {"narrow filter", TD_FUSE, .rank = 2, .handle = fuse_convolution,
     ONE_OP("Convolve", reads_a_weight)},
    {"narrow table", TD_FUSE, .rank = 2, .handle = fuse_gathers,
     ONE_OP(WIDENINGS, widens_a_weight)},
    {"tied table", TD_FUSE, .rank = 2, .handle = gather_tied_table,
     ONE_OP("Gather", reads_tied_table)},
    {POSTPONED, TD_FUSE, .rank = 3, .handle = postpone, ONE_OP(WIDENINGS, widens_a_weight)},
};
TD_REGISTER_PATTERNS(patterns);
