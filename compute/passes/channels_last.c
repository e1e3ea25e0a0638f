/* Keeps images channels-last from one convolution or pool to the next.
 *
 * Each of those ops ends in a transpose back to channels-first. An op that does not mind the order
 * of axes is moved in front of it, and so the transpose sinks until it cancels the next one's. */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/shape/box.h"
#include "compute/ops/shape/strided.h"
#include "compute/ops/vision/window.h"

#include <string.h>

#define NAME "channels last"

enum { OP, RESULT };

static bool was_moved(const td_node *node) {
    return node->fusion && strcmp(node->fusion, NAME) == 0;
}

/* The channels-last value that this is a transpose of, or NULL. */
static td_value *source_of(const td_value *value) {
    const td_node *transpose = td_produced_by(value, "Transpose");
    return transpose && td_restores_channels_first(transpose) ? transpose->inputs[0] : NULL;
}

/* At rank 3, that transpose is also the one of a batch of matrices, which products absorb. */
static bool is_worth_sinking(td_value *operand) {
    operand = td_value_current(operand);
    const td_value *source = operand ? source_of(operand) : NULL;
    if (!source || source->shape.rank > 3)
        return source != NULL;
    return was_moved(operand->producer) ||
           (source->producer && td_attr_find(source->producer->attrs, "pads_before"));
}

static td_value *as_channels_last(td_builder *builder, td_value *value, int rank) {
    value = td_value_current(value);
    td_shape shape = {.rank = rank};
    for (int axis = 0, missing = rank - value->shape.rank; axis < rank; axis++)
        shape.sizes[axis] = axis < missing ? 1 : value->shape.sizes[axis - missing];
    value = td_reshape(builder, value, shape);
    return source_of(value) ? source_of(value) : td_channels_last(builder, value);
}

static int64_t moved_axis(int64_t axis, int rank) {
    axis += axis < 0 ? rank : 0;
    return axis == 0 ? 0 : axis == 1 ? rank - 1 : axis - 1;
}

static td_value **moved_operands(td_builder *builder, const td_node *node, bool keep_scalars) {
    td_value **operands = td_build_alloc(builder, node->input_count, sizeof(td_value *));
    for (size_t i = 0; i < node->input_count; i++) {
        td_value *input = node->inputs[i];
        bool keep = !input || (keep_scalars && td_shape_count(&input->shape) == 1);
        operands[i] = keep ? input : as_channels_last(builder, input, node->outputs[0]->shape.rank);
    }
    return operands;
}

/* Each of these gives the channels-last result, or NULL having emitted nothing. */

static td_value *move_elementwise(td_builder *builder, const td_node *node) {
    bool worth = false;
    for (size_t i = 0; i < node->input_count; i++)
        worth |= is_worth_sinking(node->inputs[i]) &&
                 td_shape_equal(&node->inputs[i]->shape, &node->outputs[0]->shape);
    if (!worth || td_shape_count(&node->outputs[0]->shape) == 1)
        return NULL;
    return td_emit(builder, node->op->name, node->attrs, moved_operands(builder, node, true),
                   node->input_count);
}

static td_value *move_concat(td_builder *builder, const td_node *node) {
    size_t worth = 0;
    for (size_t i = 0; i < node->input_count; i++)
        worth += is_worth_sinking(node->inputs[i]);
    if (worth == 0)
        return NULL;
    int64_t axis = moved_axis(td_attr_int(node->attrs, "axis"), node->outputs[0]->shape.rank);
    return td_emit(builder, "Concat", TD_ATTRS(TD_INT("axis", axis)),
                   moved_operands(builder, node, false), node->input_count);
}

static td_value *move_gather(td_builder *builder, const td_node *node) {
    int rank = node->inputs[0]->shape.rank;
    if (!is_worth_sinking(node->inputs[0]) || node->inputs[1]->shape.rank != 1)
        return NULL;
    int64_t axis = moved_axis(td_attr_int(node->attrs, "axis"), rank);
    return TD_OP_WITH(builder, "Gather", TD_ATTRS(TD_INT("axis", axis)),
                      as_channels_last(builder, node->inputs[0], rank), node->inputs[1]);
}

/* The reduced axes must still be adjacent. */
static td_value *move_reduction(td_builder *builder, const td_node *node) {
    int rank = node->inputs[0]->shape.rank;
    int64_t from = td_attr_int(node->attrs, "first"), to = td_attr_int(node->attrs, "end");
    int64_t first = rank, end = 0;
    for (int64_t axis = from; axis < to; axis++) {
        first = TD_MIN(first, moved_axis(axis, rank));
        end = TD_MAX(end, moved_axis(axis, rank) + 1);
    }
    if (!is_worth_sinking(node->inputs[0]) || end - first != to - from)
        return NULL;
    return TD_OP_WITH(builder, "Reduce",
                      TD_ATTRS(TD_STRING("kind", td_attr_string(node->attrs, "kind")),
                               TD_INT("first", first), TD_INT("end", end),
                               TD_INT("first_wins", td_attr_int(node->attrs, "first_wins"))),
                      as_channels_last(builder, node->inputs[0], rank));
}

static td_shape moved_shape(const td_shape *shape) {
    td_shape moved = {.rank = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++)
        moved.sizes[moved_axis(axis, shape->rank)] = shape->sizes[axis];
    return moved;
}

/* A slice or a pad. */
static td_value *move_box(td_builder *builder, const td_node *node) {
    bool reads = td_node_is(node, "StridedRead");
    td_box box;
    if (!is_worth_sinking(node->inputs[0]) || !td_box_of(node, &box))
        return NULL;
    int rank = box.whole.rank;
    td_shape whole = moved_shape(&box.whole), result = moved_shape(&node->outputs[0]->shape);
    td_walk walk = td_walk_whole(&whole);
    for (int axis = 0; axis < rank; axis++) {
        int64_t *stride = &walk.strides[moved_axis(axis, rank)];
        walk.offset += box.starts[axis] * *stride;
        *stride *= box.steps[axis];
    }
    td_value *x = as_channels_last(builder, node->inputs[0], rank);
    return reads ? td_strided_read(builder, x, result, walk)
                 : td_strided_write(builder, x, node->inputs[1], result, walk);
}

typedef td_value *mover(td_builder *builder, const td_node *node);

static mover *mover_for(const td_node *node) {
    static const struct {
        const char *op;
        mover *move;
    } movers[] = {{"Concat", move_concat},
                  {"Gather", move_gather},
                  {"Reduce", move_reduction},
                  {"StridedRead", move_box},
                  {"StridedWrite", move_box}};
    if (td_op_is_elementwise(node->op))
        return move_elementwise;
    for (size_t i = 0; i < TD_COUNT_OF(movers); i++)
        if (td_node_is(node, movers[i].op))
            return movers[i].move;
    return NULL;
}

/* The transpose is no part of the pattern: handlers see what earlier ones have replaced, so one
 * sweep takes it through a chain of any length. An op moves only once, since operands in different
 * orders would otherwise turn it round for ever. */
static bool can_move(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return node->output_count == 1 && node->outputs[0] && node->outputs[0]->shape.rank >= 3 &&
           node->outputs[0]->shape.rank <= TD_WINDOW_AXES + 2 && !was_moved(node) &&
           mover_for(node);
}

static bool sink(td_builder *builder, const td_bound *match) {
    td_value *moved = mover_for(match[OP].node)(builder, match[OP].node);
    if (moved)
        td_value_replace(match[RESULT].value, td_channels_first(builder, moved));
    return moved != NULL;
}

static const td_pattern patterns[] = {
    {NAME, TD_SIMPLIFY, .handle = sink,
     .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, NULL, can_move},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{OP, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
