/* Removes copies that move nothing, and merges transposes:
 *
 *     an Expand or a Concat that adds no elements  ->  a View
 *     a Transpose that moves only axes of size 1   ->  a View
 *     Transpose(View(Transpose(x)))                ->  one Transpose, between Views
 *     a Transpose without `perm`                   ->  one with it, for other patterns to read */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/shape/strided.h"

enum { OP, RESULT, SOURCE, EARLIER, VIEW, VIEWED };

static bool moves_only_unit_axes(const td_node *node, const td_pattern_node *self) {
    (void)self;
    const td_shape *shape = &node->inputs[0]->shape;
    int64_t permutation[TD_MAX_RANK], previous = -1;
    td_permutation_of(node->attrs, shape->rank, permutation);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->sizes[permutation[axis]] == 1)
            continue;
        if (permutation[axis] < previous)
            return false;
        previous = permutation[axis];
    }
    return true;
}

/* The operand of an Expand or a Concat that has all of the result's elements, or NULL. */
static td_value *whole_operand(const td_node *node) {
    int64_t count = td_shape_count(&node->outputs[0]->shape);
    size_t candidates = td_node_is(node, "Concat") ? node->input_count : 1;
    for (size_t i = 0; count > 0 && i < candidates; i++)
        if (td_shape_count(&node->inputs[i]->shape) == count)
            return node->inputs[i];
    return NULL;
}

static bool adds_nothing(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return whole_operand(node) != NULL;
}

static bool replace_by_view(td_builder *builder, const td_bound *match) {
    td_value *whole = whole_operand(match[OP].node), *result = match[RESULT].value;
    if (!whole)
        return false;
    td_value_replace(result, td_reshape(builder, whole, result->shape));
    return true;
}

static bool lacks_perm(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return td_attr_ints(node->attrs, "perm").count == 0 && node->inputs[0]->shape.rank > 1;
}

static bool spell_out_perm(td_builder *builder, const td_bound *match) {
    td_value *x = match[OP].node->inputs[0];
    int64_t permutation[TD_MAX_RANK];
    td_permutation_of(match[OP].node->attrs, x->shape.rank, permutation);
    td_value_replace(match[RESULT].value, td_transpose(builder, x, permutation));
    return true;
}

/* The common refinement of two shapes of the same elements: each axis of either shape is a run of
 * these axes. For [6, 4] and [2, 12] they are [2, 3, 4]. `in_first` and `in_second` give the axis
 * of each shape that one belongs to. */
typedef struct {
    int count;
    int64_t sizes[TD_MAX_RANK];
    int in_first[TD_MAX_RANK], in_second[TD_MAX_RANK];
} common_axes;

/* Keeps the first shape's axes of size 1, so that the usual result needs no view before it. */
static bool find_common_axes(const td_shape *first, const td_shape *second, common_axes *common) {
    if (second->rank == 0 || td_shape_count(first) == 0)
        return false;
    int other = 0;
    int64_t other_left = second->sizes[0];
    for (int axis = 0; axis < first->rank; axis++) {
        int64_t left = first->sizes[axis];
        do {
            if (common->count > 0 && other_left == 1 && other + 1 < second->rank)
                other_left = second->sizes[++other];
            while (other_left == 1 && left > 1)
                other_left = second->sizes[++other];
            int64_t size = TD_MIN(left, other_left);
            if (TD_MAX(left, other_left) % size != 0 || common->count == TD_MAX_RANK)
                return false;
            common->sizes[common->count] = size;
            common->in_first[common->count] = axis;
            common->in_second[common->count++] = other;
            left /= size;
            other_left /= size;
        } while (left > 1);
    }
    return true;
}

/* In terms of the common axes, the View between the transposes does nothing. So the source is
 * viewed with those axes, and the two permutations compose into one. */
static bool merge_transposes(td_builder *builder, const td_bound *match) {
    const td_node *first = match[EARLIER].node, *second = match[OP].node;
    const td_shape *between = &first->outputs[0]->shape, *viewed = &second->inputs[0]->shape;
    common_axes common = {0};
    if (!find_common_axes(between, viewed, &common))
        return false;
    int64_t first_perm[TD_MAX_RANK], second_perm[TD_MAX_RANK];
    td_permutation_of(first->attrs, between->rank, first_perm);
    td_permutation_of(second->attrs, viewed->rank, second_perm);

    td_shape source = {0};
    int place_in_source[TD_MAX_RANK] = {0};
    for (int axis = 0; axis < between->rank; axis++)
        for (int i = 0; i < common.count; i++)
            if (first_perm[common.in_first[i]] == axis) {
                place_in_source[i] = source.rank;
                source.sizes[source.rank++] = common.sizes[i];
            }
    int64_t permutation[TD_MAX_RANK] = {0};
    for (int axis = 0, count = 0; axis < viewed->rank; axis++)
        for (int i = 0; i < common.count; i++)
            if (common.in_second[i] == second_perm[axis])
                permutation[count++] = place_in_source[i];

    td_value *moved =
        td_transpose(builder, td_reshape(builder, first->inputs[0], source), permutation);
    td_value_replace(match[RESULT].value, td_reshape(builder, moved, match[RESULT].value->shape));
    return true;
}

#define ONE_OP(names, predicate)                                                                   \
    .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, names, predicate},                         \
              [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},                                         \
    .edges = {{OP, RESULT, 0}}

/* The earlier transpose may have other readers, since the merged one costs no more than the later
 * one did. */
#define TWO_TRANSPOSES                                                                             \
    [OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Transpose"},                                        \
    [RESULT] = {TD_VALUE_NODE, TD_ROLE_NONE}, [SOURCE] = {TD_VALUE_NODE, TD_ROLE_INPUT},           \
    [EARLIER] = {TD_OP_NODE, TD_ROLE_INPUT, "Transpose"}

static const td_pattern patterns[] = {
    {"copy of a whole", TD_SIMPLIFY, .handle = replace_by_view,
     ONE_OP("Expand|Concat", adds_nothing)},
    {"transpose by default", TD_SIMPLIFY, .handle = spell_out_perm,
     ONE_OP("Transpose", lacks_perm)},
    {"transposes", TD_SIMPLIFY, .handle = merge_transposes, .nodes = {TWO_TRANSPOSES},
     .edges = {{EARLIER, SOURCE, 0}, {SOURCE, OP, 0}, {OP, RESULT, 0}}},
    {"transposes around a view", TD_SIMPLIFY, .handle = merge_transposes,
     .nodes = {TWO_TRANSPOSES, [VIEW] = {TD_OP_NODE, TD_ROLE_INPUT, "View"},
               [VIEWED] = {TD_VALUE_NODE, TD_ROLE_INPUT}},
     .edges = {{EARLIER, SOURCE, 0},
               {SOURCE, VIEW, 0},
               {VIEW, VIEWED, 0},
               {VIEWED, OP, 0},
               {OP, RESULT, 0}}},
    {"transpose of unit axes", TD_SIMPLIFY, .rank = 1, .handle = replace_by_view,
     ONE_OP("Transpose", moves_only_unit_axes)},
};
TD_REGISTER_PATTERNS(patterns);
