/* Keeps images channels-last from one convolution or pool to the next, by sinking transposes:
 *
 *     Op(ToChannelsFirst(x))  ->  ToChannelsFirst(Op(x)), with Op's axes renumbered
 *
 * Each convolution and pool expands into a transpose to channels-last, an internal op, and a
 * transpose back. This pass moves the second transpose down past element-wise ops, concats,
 * gathers, reductions, instance norms, slices and pads, until it meets the next one's first.
 * movement.c then cancels the two. */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/nn/normalization.h"
#include "compute/ops/quantized/dynamic.h"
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

/* Whether the operand is a transpose back to channels-first. At rank 3 that looks the same as
 * transposing a batch of matrices, which product.c absorbs, so there it counts only if this pass
 * made it or it follows an op with a window (which has the attribute `pads_before`). */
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

/* Where a channels-first axis is in channels-last. */
static int64_t moved_axis(int64_t axis, int rank) {
    if (axis < 0)
        axis += rank;
    if (axis == 0)
        return 0;
    return axis == 1 ? rank - 1 : axis - 1;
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
    bool worth = false;
    for (size_t i = 0; i < node->input_count; i++)
        worth |= is_worth_sinking(node->inputs[i]);
    if (!worth)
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

/* An instance norm, which has each channel's pixels as a row. */
static td_value *move_norm(td_builder *builder, const td_node *node) {
    td_value *x = node->inputs[0];
    if (!is_worth_sinking(x) || td_attr_int(node->attrs, "axis") != 2 || node->inputs[1] ||
        node->inputs[2] || td_shape_count(&x->shape) == 0 ||
        !td_target_has_kernel(&builder->target, "ChannelMoments", x->dtype))
        return NULL;
    return td_normalize_channels(builder, as_channels_last(builder, x, x->shape.rank),
                                 td_attr_float(node->attrs, "epsilon"));
}

static td_shape moved_shape(const td_shape *shape) {
    td_shape moved = {.rank = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++)
        moved.sizes[moved_axis(axis, shape->rank)] = shape->sizes[axis];
    return moved;
}

static td_value *move_slice_or_pad(td_builder *builder, const td_node *node) {
    bool reads = td_node_is(node, "StridedRead");
    td_slicing slicing;
    if (!is_worth_sinking(node->inputs[0]) || !td_slicing_of(node, &slicing))
        return NULL;
    int rank = slicing.whole.rank;
    td_shape whole = moved_shape(&slicing.whole), result = moved_shape(&node->outputs[0]->shape);
    td_walk walk = td_walk_whole(&whole);
    for (int axis = 0; axis < rank; axis++) {
        int64_t *stride = &walk.strides[moved_axis(axis, rank)];
        walk.offset += slicing.starts[axis] * *stride;
        *stride *= slicing.steps[axis];
    }
    td_value *x = as_channels_last(builder, node->inputs[0], rank);
    return reads ? td_strided_read(builder, x, result, walk)
                 : td_strided_write(builder, x, node->inputs[1], result, walk);
}

typedef td_value *move_rule(td_builder *builder, const td_node *node);

static move_rule *move_rule_for(const td_node *node) {
    static const struct {
        const char *op;
        move_rule *move;
    } rules[] = {{"Concat", move_concat},
                 {"Gather", move_gather},
                 {"LayerNorm", move_norm},
                 {"Reduce", move_reduction},
                 {"StridedRead", move_slice_or_pad},
                 {"StridedWrite", move_slice_or_pad}};
    if (td_op_is_elementwise(node->op))
        return move_elementwise;
    for (size_t i = 0; i < TD_COUNT_OF(rules); i++)
        if (td_node_is(node, rules[i].op))
            return rules[i].move;
    return NULL;
}

/* The pattern matches the op alone, without the transpose. A handler sees what earlier handlers
 * have replaced, so one sweep sinks a transpose through a chain of any length. An op moves only
 * once: one with a channels-first and a channels-last operand would otherwise move for ever. */
static bool can_move(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return node->output_count == 1 && node->outputs[0] && node->outputs[0]->shape.rank >= 3 &&
           node->outputs[0]->shape.rank <= TD_WINDOW_AXES + 2 && !was_moved(node) &&
           move_rule_for(node);
}

static bool sink(td_builder *builder, const td_bound *match) {
    td_value *moved = move_rule_for(match[OP].node)(builder, match[OP].node);
    if (moved)
        td_value_replace(match[RESULT].value, td_channels_first(builder, moved));
    return moved != NULL;
}

/* The range of a tensor, or of each of its images, does not depend on the order of the axes. */
static bool sink_below_range(td_builder *builder, const td_bound *match) {
    const td_node *node = match[OP].node;
    if (td_attr_int(node->attrs, "axes") > 1 || !is_worth_sinking(node->inputs[0]))
        return false;
    td_value *x = source_of(td_value_current(node->inputs[0])), *moved[TD_DYNAMIC_OUTPUTS];
    td_emit_many(builder, node->op->name, node->attrs, &x, 1, moved, TD_DYNAMIC_OUTPUTS);
    moved[TD_DYNAMIC_CODES] = td_channels_first(builder, moved[TD_DYNAMIC_CODES]);
    for (int i = 0; i < TD_DYNAMIC_OUTPUTS; i++)
        if (node->outputs[i])
            td_value_replace(node->outputs[i], moved[i]);
    return true;
}

static const td_pattern patterns[] = {
    {NAME, TD_SIMPLIFY, .handle = sink_below_range,
     .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_NONE, "DynamicQuantize"},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{OP, RESULT, 0}}},
    {NAME, TD_SIMPLIFY, .handle = sink,
     .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, NULL, can_move},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{OP, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
