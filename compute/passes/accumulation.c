/* A graph that builds a value up from n pieces, one op at a time, copies all that it has so far n
 * times. These rewrites touch each piece once instead:
 *
 *     Concat(Concat(Concat(a, b), c), d)   ->  Concat(a, b, c, d)
 *     x + piece + piece + ...              ->  AddRows(x, all their ids, all their rows)
 *
 * A piece of a sum is zero but for a few places along one axis, as is the gradient of a Slice or a
 * Gather. Many of those add up when an unrolled loop reads `x[:, t]` in each step. */
#include "compute/graph/builder/value_list.h"
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/shape/strided.h"

#include <assert.h>

enum { OP, RESULT };

/* Adding scattered rows is slower than adding dense ones, so it pays only for this many pieces,
 * each of which fills at most one place in this many. */
enum { LEAST_PIECES = 16 };

/* The static node of that op that makes a value for one reader alone, or NULL. */
static const td_node *private_producer(const td_value *value, const char *op) {
    return value->use_count == 1 && !value->is_output ? td_static_producer(value, op) : NULL;
}

/* ---- Concats ---- */

static int64_t axis_of(const td_node *concat) {
    int64_t axis = td_attr_int(concat->attrs, "axis");
    return axis < 0 ? axis + concat->outputs[0]->shape.rank : axis;
}

static bool is_nested_in(const td_value *part, const td_node *outer) {
    const td_node *inner = private_producer(part, "Concat");
    return inner && axis_of(inner) == axis_of(outer);
}

static bool is_outermost_concat(const td_node *node, const td_pattern_node *self) {
    (void)self;
    const td_value *result = node->outputs[0];
    const td_node *reader = result->use_count == 1 ? result->uses[0].node : NULL;
    if (reader && td_node_is(reader, "Concat") && td_node_is_static(reader) &&
        is_nested_in(result, reader))
        return false;
    for (size_t i = 0; i < node->input_count; i++)
        if (is_nested_in(node->inputs[i], node))
            return true;
    return false;
}

/* Walks the tree without recursing, since it may be deep. When an inner Concat is done, its one use
 * tells where to go on in the Concat around it. */
static bool flatten_concats(td_builder *builder, const td_bound *match) {
    td_node *outermost = match[OP].node;
    td_value_list parts = {0};
    td_use at = {outermost, 0};
    while (at.node != outermost || at.position < outermost->input_count) {
        if (at.position == at.node->input_count) {
            at = at.node->outputs[0]->uses[0];
            at.position++;
        } else if (is_nested_in(at.node->inputs[at.position], outermost)) {
            at = (td_use){at.node->inputs[at.position]->producer, 0};
        } else {
            td_value_list_append(builder, &parts, at.node->inputs[at.position++]);
        }
    }
    td_value_replace(match[RESULT].value,
                     td_emit(builder, "Concat", outermost->attrs, parts.items, parts.count));
    return true;
}

/* ---- Sums ---- */

/* Seen as [outer, height, inner], the term is zero but for `count` places along its height. */
typedef struct {
    int64_t outer, height, inner, count;
    const td_node *source; /* a StridedWrite or a FromRows */
    int64_t start, step;   /* of a StridedWrite's places */
} piece;

static bool is_padded_slice(const td_value *term, piece *found) {
    const td_node *write = private_producer(term, "StridedWrite");
    td_slicing slicing;
    if (!write || write->inputs[1] || !td_slicing_of(write, &slicing))
        return false;
    const td_shape *part = &write->inputs[0]->shape, *whole = &slicing.whole;
    int padded_axes = 0;
    for (int axis = 0; axis < whole->rank; axis++) {
        if (part->sizes[axis] == whole->sizes[axis] && slicing.steps[axis] == 1)
            continue;
        padded_axes++;
        *found = (piece){.outer = td_shape_product(whole, 0, axis),
                         .height = whole->sizes[axis],
                         .inner = td_shape_product(whole, axis + 1, whole->rank),
                         .count = part->sizes[axis],
                         .source = write,
                         .start = slicing.starts[axis],
                         .step = slicing.steps[axis]};
    }
    return padded_axes == 1;
}

static bool swaps_first_two_of_three(const td_node *transpose) {
    int64_t permutation[TD_MAX_RANK];
    int rank = transpose->inputs[0]->shape.rank;
    td_permutation_of(transpose->attrs, rank, permutation);
    return rank == 3 && permutation[0] == 1 && permutation[1] == 0;
}

/* The gradient of a Gather on a later axis is a FromRows of [height, outer, inner], transposed. */
static bool is_scattered_rows(const td_value *term, piece *found) {
    const td_node *transpose = private_producer(term, "Transpose");
    if (transpose && !swaps_first_two_of_three(transpose))
        return false;
    const td_node *rows = private_producer(transpose ? transpose->inputs[0] : term, "FromRows");
    if (!rows)
        return false;
    const td_shape *shape = &rows->outputs[0]->shape;
    *found = (piece){.outer = transpose ? shape->sizes[1] : 1,
                     .height = shape->sizes[0],
                     .inner = td_shape_product(shape, transpose ? 2 : 1, shape->rank),
                     .count = rows->inputs[0]->shape.sizes[0],
                     .source = rows};
    return true;
}

static bool is_piece(const td_value *term, piece *found) {
    for (const td_node *view; (view = private_producer(term, "View"));)
        term = view->inputs[0];
    return (is_padded_slice(term, found) || is_scattered_rows(term, found)) &&
           found->count <= found->height / LEAST_PIECES;
}

static td_value *multiples(td_builder *builder, int64_t count, int64_t factor, td_shape shape) {
    td_value *list = TD_OP(builder, "Mul", td_arange(builder, count),
                           td_constant_data(builder, TD_INT64, (td_shape){0}, &factor));
    return td_reshape(builder, list, shape);
}

/* Where the piece's rows of `inner` elements go in the sum, in the order that it has them. */
static td_value *ids_of(td_builder *builder, const piece *p) {
    td_value *within, *starts;
    if (td_node_is(p->source, "FromRows")) {
        within = td_reshape(builder, p->source->inputs[0], TD_SHAPE(p->count, 1));
        starts = multiples(builder, p->outer, p->height, TD_SHAPE(1, p->outer));
    } else {
        within = TD_OP(builder, "Add", multiples(builder, p->count, p->step, TD_SHAPE(1, p->count)),
                       TD_INT_LIST(builder, p->start));
        starts = multiples(builder, p->outer, p->height, TD_SHAPE(p->outer, 1));
    }
    return td_reshape(builder, TD_OP(builder, "Add", starts, within),
                      TD_SHAPE(p->outer * p->count));
}

static td_value *rows_of(td_builder *builder, const piece *p) {
    td_value *rows = p->source->inputs[td_node_is(p->source, "FromRows") ? 1 : 0];
    return td_reshape(builder, rows, TD_SHAPE(p->outer * p->count, p->inner));
}

static bool is_plain_sum(const td_node *node) {
    return node && td_node_is(node, "Add") && td_node_is_static(node) &&
           td_dtype_in(node->outputs[0]->dtype, TD_FLOATS) &&
           td_shape_count(&node->outputs[0]->shape) > 0 &&
           td_shape_equal(&node->inputs[0]->shape, &node->inputs[1]->shape);
}

/* In a chain of sums, the one before this; or NULL. */
static const td_node *earlier_sum(const td_node *sum) {
    for (size_t i = 0; i < 2; i++)
        if (is_plain_sum(private_producer(sum->inputs[i], "Add")))
            return sum->inputs[i]->producer;
    return NULL;
}

static bool is_last_sum(const td_node *node, const td_pattern_node *self) {
    (void)self;
    const td_value *result = node->outputs[0];
    const td_node *reader = result->use_count == 1 ? result->uses[0].node : NULL;
    if (!is_plain_sum(node) || (is_plain_sum(reader) && earlier_sum(reader) == node))
        return false;
    size_t pieces = 0;
    piece unused;
    for (const td_node *sum = node; sum; sum = earlier_sum(sum))
        pieces += is_piece(sum->inputs[0], &unused) + is_piece(sum->inputs[1], &unused);
    return pieces >= LEAST_PIECES;
}

/* The terms of a sum, sorted into the pieces whose rows are `inner` wide and the rest. */
typedef struct {
    int64_t inner;
    td_value_list ids, rows;
    td_value *rest; /* their sum, or NULL */
} terms;

static void add_term(td_builder *builder, terms *sorted, td_value *term) {
    piece p;
    if (is_piece(term, &p) && (sorted->ids.count == 0 || p.inner == sorted->inner)) {
        sorted->inner = p.inner;
        td_value_list_append(builder, &sorted->ids, ids_of(builder, &p));
        td_value_list_append(builder, &sorted->rows, rows_of(builder, &p));
    } else {
        sorted->rest = sorted->rest ? TD_OP(builder, "Add", sorted->rest, term) : term;
    }
}

/* Pieces of another width stay in the rest, which the next sweep looks at. */
static bool add_pieces_at_once(td_builder *builder, const td_bound *match) {
    terms sorted = {0};
    for (const td_node *sum = match[OP].node, *earlier; sum; sum = earlier) {
        earlier = earlier_sum(sum);
        for (size_t i = 0; i < 2; i++)
            if (!earlier || sum->inputs[i] != earlier->outputs[0])
                add_term(builder, &sorted, sum->inputs[i]);
    }
    assert(sorted.inner > 0); /* is_last_sum has found pieces, and the sum is not empty */
    td_value *result = match[RESULT].value;
    const td_attr *by_row = TD_ATTRS(TD_INT("axis", 0));
    td_value *ids = td_emit(builder, "Concat", by_row, sorted.ids.items, sorted.ids.count);
    td_value *rows = td_emit(builder, "Concat", by_row, sorted.rows.items, sorted.rows.count);
    td_shape matrix = TD_SHAPE(td_shape_count(&result->shape) / sorted.inner, sorted.inner);
    td_value *base = sorted.rest ? td_reshape(builder, sorted.rest, matrix)
                                 : td_filled(builder, result->dtype, matrix, 0);
    td_value_replace(
        result, td_reshape(builder, TD_OP(builder, "AddRows", base, ids, rows), result->shape));
    return true;
}

#define ONE_OP(name, predicate)                                                                    \
    .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, name, predicate},                          \
              [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},                                         \
    .edges = {{OP, RESULT, 0}}

static const td_pattern patterns[] = {
    {"nested concats", TD_SIMPLIFY, .rank = 1, .handle = flatten_concats,
     ONE_OP("Concat", is_outermost_concat)},
    /* Before epilogues and element-wise chains take the Adds. */
    {"sum of pieces", TD_FUSE, .rank = -10, .handle = add_pieces_at_once,
     ONE_OP("Add", is_last_sum)},
};
TD_REGISTER_PATTERNS(patterns);
