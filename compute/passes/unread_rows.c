/* Slice pushdown: computes only the rows that are read.
 *
 *     Slice(Op(x))  ->  Op(Slice(x))
 *
 * A classifier keeps one token of its last layer, and a language model the last token's logits.
 * Each match moves the slice up past one op that computes its rows independently: an element-wise
 * op, a norm, a Product or attention. It stops at a value that something else needs whole, and
 * starts only if the slice keeps half of the elements or fewer. */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/math/product.h"
#include "compute/ops/nn/attention.h"
#include "compute/passes/strides.h"

enum { READER, RESULT };

/* What a slice keeps of a flattened value: of every `period` elements, `length` from `start` on. */
typedef struct {
    int64_t period, start, length;
} selection;

static bool selection_of_gather(const td_node *node, selection *s) {
    const td_shape *shape = &node->inputs[0]->shape;
    int64_t axis = td_attr_int(node->attrs, "axis");
    axis += axis < 0 ? shape->rank : 0;
    double index = 0, size = (double)shape->sizes[axis];
    if (!td_is_scalar(node->inputs[1], &index) || index < -size || index >= size)
        return false;
    s->length = td_shape_product(shape, (int)axis + 1, shape->rank);
    s->period = s->length * shape->sizes[axis];
    s->start = s->length * (int64_t)(index < 0 ? index + size : index);
    return true;
}

static bool selection_of_read(const td_node *node, selection *s) {
    td_strided copy = td_strided_of_node(node);
    td_strided_simplify(&copy);
    const int rank = copy.shape.rank;
    const int64_t total = td_shape_count(&node->inputs[0]->shape);
    if (rank < 1 || rank > 2 || copy.from.strides[rank - 1] != 1)
        return false;
    *s = (selection){rank == 2 ? copy.from.strides[0] : total, copy.from.offset,
                     copy.shape.sizes[rank - 1]};
    return s->start + s->length <= s->period &&
           (rank == 1 || (total % s->period == 0 && total / s->period == copy.shape.sizes[0]));
}

/* Converts a selection from elements to rows of `width`; false unless it keeps whole rows. */
static bool in_rows(selection *s, int64_t width) {
    if (width < 1 || s->period % width || s->start % width || s->length % width)
        return false;
    *s = (selection){s->period / width, s->start / width, s->length / width};
    return true;
}

/* Those rows of `x`, as a matrix. It reads from behind any views, so that equal selections of one
 * value become equal nodes, which are then merged. */
static td_value *take_rows(td_builder *builder, td_value *x, selection rows, int64_t width) {
    const int64_t periods = td_shape_count(&x->shape) / (rows.period * width);
    while (td_produced_by(x, "View") && td_node_is_static(x->producer))
        x = x->producer->inputs[0];
    td_value *taken = td_strided_read(builder, x, TD_SHAPE(periods, rows.length * width),
                                      (td_walk){rows.start * width, {rows.period * width, 1}});
    return td_reshape(builder, taken, TD_SHAPE(periods * rows.length, width));
}

static int64_t last_size(const td_value *x) {
    return x->shape.rank ? x->shape.sizes[x->shape.rank - 1] : 1;
}

static td_value *narrow_elementwise(td_builder *builder, const td_node *node, selection s) {
    const int64_t count = td_shape_count(&node->outputs[0]->shape);
    const int64_t width = last_size(node->outputs[0]);
    td_value *inputs[TD_MAX_SLOTS] = {0};
    if (node->input_count > TD_MAX_SLOTS || !in_rows(&s, width))
        return NULL;
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *x = node->inputs[i];
        if (x && td_shape_count(&x->shape) != count && td_shape_count(&x->shape) != last_size(x))
            return NULL;
    }
    for (size_t i = 0; i < node->input_count; i++) {
        td_value *x = node->inputs[i];
        inputs[i] = x;
        if (x && td_shape_count(&x->shape) == count)
            inputs[i] = take_rows(builder, x, s, width);
        else if (x && x->shape.rank > 1)
            inputs[i] = td_reshape(builder, x, TD_SHAPE(last_size(x)));
    }
    return td_emit(builder, node->op->name, node->attrs, inputs, node->input_count);
}

static td_value *narrow_norm(td_builder *builder, const td_node *node, selection s) {
    td_value *x = node->inputs[0];
    if (td_attr_int(node->attrs, "axis") != x->shape.rank - 1 || !in_rows(&s, last_size(x)))
        return NULL;
    const td_attr *attrs =
        TD_ATTRS(TD_INT("axis", 1), TD_FLOAT("epsilon", td_attr_float(node->attrs, "epsilon")));
    return TD_OP_WITH(builder, node->op->name, attrs, take_rows(builder, x, s, last_size(x)),
                      node->inputs[1], node->inputs[2]);
}

static td_value *narrow_product(td_builder *builder, const td_node *node, selection s) {
    td_product product = td_product_of(node);
    td_loops *loops = &product.loops;
    *loops = td_product_merged(*loops);
    if (loops->count > TD_PRODUCT_LOOPS || td_loops_are_empty(loops) || product.order ||
        !td_loops_are_adjacent(loops, TD_A, TD_DEPTH) ||
        !td_loops_are_adjacent(loops, TD_Y, TD_COLUMNS) || !in_rows(&s, loops->sizes[TD_COLUMNS]))
        return NULL;
    product.inputs[TD_A] = take_rows(builder, product.inputs[TD_A], s, loops->sizes[TD_DEPTH]);
    loops->sizes[TD_ROWS] = product.inputs[TD_A]->shape.sizes[0];
    product.shape = TD_SHAPE(loops->sizes[TD_ROWS], loops->sizes[TD_COLUMNS]);
    return td_emit_product(builder, &product);
}

static td_value *narrow_attention(td_builder *builder, const td_node *node, selection s) {
    td_attention attention = td_attention_of(node);
    td_attention_geometry *g = &attention.geometry;
    if (!in_rows(&s, g->loops.operands[TD_ATTENDED].strides[TD_QUERIES]) ||
        s.period != g->loops.sizes[TD_QUERIES])
        return NULL;
    for (int operand = 0; operand <= TD_ATTENDED; operand++) {
        int64_t *strides = g->loops.operands[operand].strides, step = strides[TD_QUERIES];
        if (step == 0 || (operand < TD_ATTENDED && !attention.inputs[operand]))
            continue;
        if (operand < TD_ATTENDED)
            attention.inputs[operand] = take_rows(builder, attention.inputs[operand], s, step);
        for (int loop = 0; loop < g->loops.count; loop++)
            if (strides[loop] >= step * s.period)
                strides[loop] = strides[loop] / s.period * s.length;
    }
    g->loops.sizes[TD_QUERIES] = s.length;
    /* Query 0 is the old query `s.start`, so a sliding window's bounds move by as much. */
    if (g->earliest > -TD_NO_WINDOW)
        g->earliest += s.start;
    if (g->latest < TD_NO_WINDOW)
        g->latest += s.start;
    attention.shape = TD_SHAPE(td_shape_count(&attention.shape) / s.period * s.length);
    td_value *outputs[2];
    td_emit_attention(builder, &attention, outputs);
    return outputs[0];
}

/* The node behind `x` and its views, if nothing else reads what it computes. */
static const td_node *sole_source(const td_value *x) {
    for (; td_has_one_reader(x); x = x->producer->inputs[0]) {
        const td_node *node = x->producer;
        for (size_t i = 1; i < node->output_count; i++)
            if (node->outputs[i] && (node->outputs[i]->use_count || node->outputs[i]->is_output))
                return NULL;
        if (!td_node_is(node, "View"))
            return node;
    }
    return NULL;
}

static bool narrow(td_builder *builder, const td_bound *match) {
    const td_node *reader = match[READER].node, *source = sole_source(reader->inputs[0]);
    td_value *result = match[RESULT].value, *narrowed = NULL;
    if (!source || td_shape_count(&result->shape) == 0 || result->levels)
        return false;
    selection s;
    bool is_selection = td_node_is(reader, "Gather") ? selection_of_gather(reader, &s)
                                                     : selection_of_read(reader, &s);
    if (!is_selection || 2 * s.length > s.period)
        return false;
    if (td_op_is_elementwise(source->op))
        narrowed = narrow_elementwise(builder, source, s);
    else if (td_node_is(source, "LayerNorm") || td_node_is(source, "RmsNorm"))
        narrowed = narrow_norm(builder, source, s);
    else if (td_node_is(source, "Product"))
        narrowed = narrow_product(builder, source, s);
    else if (td_node_is(source, "TiledAttention"))
        narrowed = narrow_attention(builder, source, s);
    if (narrowed)
        td_value_replace(result, td_reshape(builder, narrowed, result->shape));
    return narrowed != NULL;
}

/* It comes after the patterns that look for longer runs of ops, which it would cut in two. */
static const td_pattern patterns[] = {
    {"only the rows that are read", TD_SIMPLIFY, .rank = 2, .handle = narrow,
     .nodes = {[READER] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Gather|StridedRead"},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{READER, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
