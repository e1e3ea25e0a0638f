/* Recognises the rotary position embedding as Llama and its kin spell it out:
 *
 *     x * cos + Concat(-x[..., half:], x[..., :half]) * sin   ->  RotatePairs(x, cos', sin')
 *
 * where cos and sin each repeat their first half, cos' and sin'. If x is a transpose that brings
 * the heads before the tokens, the rotation goes before that, so that attention can absorb it. */
#include "compute/core/schema.h"
#include "compute/graph/detector/pattern.h"
#include "compute/ops/shape/strided.h"

#include <string.h>

enum {
    X,
    COS,
    SIN,
    READ_LOW,
    LOW,
    READ_HIGH,
    HIGH,
    NEG,
    NEGATED,
    CONCAT,
    TURNED,
    MUL_COS,
    STRAIGHT_TERM,
    MUL_SIN,
    TURNED_TERM,
    ADD,
    RESULT
};

enum { BATCH, HEADS, LENGTH, WIDTH, RANK };

/* These bound the time of a match. */
enum { MOST_COMPARED_ELEMENTS = 1 << 16, MOST_OPS_BACK = 8 };

static int64_t last_size(const td_value *value) {
    return value->shape.rank > 0 ? value->shape.sizes[value->shape.rank - 1] : 1;
}

static bool joins_two_on_last_axis(const td_node *concat) {
    int64_t axis = td_attr_int(concat->attrs, "axis");
    return concat->input_count == 2 && (axis == -1 || axis == concat->outputs[0]->shape.rank - 1);
}

static bool constant_repeats(const td_value *value) {
    if (!td_is_fixed(value) || !td_is_readable_constant(value) || value->dtype != TD_FLOAT32 ||
        td_shape_count(&value->shape) > MOST_COMPARED_ELEMENTS)
        return false;
    const float *elements = value->constant->data;
    const int64_t half = last_size(value) / 2;
    for (int64_t at = 0; at < td_shape_count(&value->shape); at += 2 * half)
        if (memcmp(elements + at, elements + at + half, (size_t)half * sizeof *elements) != 0)
            return false;
    return true;
}

/* The one input whose rows the node treats element by element, or passes on whole; or NULL. */
static const td_value *source_of_rows(const td_node *node) {
    bool picks_rows = td_node_is(node, "Gather") && td_attr_int(node->attrs, "axis") == 0 &&
                      node->inputs[0]->shape.rank > 1;
    if (picks_rows || td_node_is(node, "View") || td_node_is(node, "Expand"))
        return node->inputs[0];
    if (!td_is_one_of(node->op->name, "Cos|Sin|Cast|Mul"))
        return NULL;
    if (node->input_count == 1 || last_size(node->inputs[1]) == 1)
        return node->inputs[0];
    return last_size(node->inputs[0]) == 1 ? node->inputs[1] : NULL;
}

/* Whether the second half of each row is known to equal the first. */
static bool repeats_first_half(const td_value *value) {
    const int64_t width = last_size(value);
    for (int back = 0; back < MOST_OPS_BACK && value && last_size(value) == width; back++) {
        const td_node *node = value->producer;
        if (!node)
            return constant_repeats(value);
        if (!td_node_is_static(node))
            return false;
        if (td_node_is(node, "Concat"))
            return joins_two_on_last_axis(node) && node->inputs[0] == node->inputs[1];
        value = source_of_rows(node);
    }
    return false;
}

/* Whether the node reads all of that half, 0 or 1, of each row. */
static bool reads_half(const td_node *read, int half) {
    const td_shape *part = &read->outputs[0]->shape;
    td_slicing slicing;
    if (!td_slicing_of(read, &slicing))
        return false;
    for (int axis = 0; axis < RANK; axis++) {
        int64_t size = part->sizes[axis];
        if (slicing.steps[axis] != 1 || slicing.starts[axis] != (axis == WIDTH ? half * size : 0) ||
            slicing.whole.sizes[axis] != (axis == WIDTH ? 2 * size : size))
            return false;
    }
    return true;
}

/* Angles are [batch or 1, 1, length, width], where leading axes of size 1 may be missing. */
static int64_t batch_of_angles(const td_value *angles) {
    return angles->shape.rank == RANK ? angles->shape.sizes[BATCH] : 1;
}

static bool suits_angles(const td_value *angles, const td_shape *x) {
    const td_shape *shape = &angles->shape;
    return shape->rank >= 2 && shape->sizes[shape->rank - 2] == x->sizes[LENGTH] &&
           last_size(angles) == x->sizes[WIDTH] &&
           (shape->rank == 2 || shape->sizes[shape->rank - 3] == 1) && repeats_first_half(angles);
}

static bool is_rotation(const td_bound *match) {
    const td_value *x = match[X].value, *cosines = match[COS].value, *sines = match[SIN].value;
    return x->dtype == TD_FLOAT32 && x->shape.rank == RANK &&
           td_shape_equal(&x->shape, &match[RESULT].value->shape) &&
           joins_two_on_last_axis(match[CONCAT].node) && reads_half(match[READ_LOW].node, 0) &&
           reads_half(match[READ_HIGH].node, 1) &&
           batch_of_angles(cosines) == batch_of_angles(sines) && suits_angles(cosines, &x->shape) &&
           suits_angles(sines, &x->shape);
}

static td_value *first_half(td_builder *builder, td_value *angles, const td_shape *x) {
    td_shape shape = TD_SHAPE(batch_of_angles(angles), x->sizes[LENGTH], x->sizes[WIDTH]);
    return td_slice(builder, td_reshape(builder, angles, shape), 2, 0, x->sizes[WIDTH] / 2);
}

static const int64_t heads_and_length_swapped[] = {BATCH, LENGTH, HEADS, WIDTH};

/* What `x` is that transpose of, if only the rotation reads it; or NULL. */
static td_value *before_transpose(const td_value *x) {
    const td_node *transpose = td_static_producer(x, "Transpose");
    int64_t permutation[TD_MAX_RANK];
    if (!transpose || x->use_count != 3 || x->is_output)
        return NULL;
    td_permutation_of(transpose->attrs, RANK, permutation);
    bool swaps = memcmp(permutation, heads_and_length_swapped, RANK * sizeof(int64_t)) == 0;
    return swaps ? transpose->inputs[0] : NULL;
}

static bool use_rotate_pairs(td_builder *builder, const td_bound *match) {
    if (!td_target_has_kernel(&builder->target, "RotatePairs", TD_FLOAT32))
        return false;
    td_value *x = match[X].value, *by_tokens = before_transpose(x), *y = NULL;
    const int64_t *sizes = x->shape.sizes;
    td_value *cosines = first_half(builder, match[COS].value, &x->shape);
    td_value *sines = first_half(builder, match[SIN].value, &x->shape);
    if (by_tokens) {
        td_shape merged = TD_SHAPE(sizes[BATCH], sizes[LENGTH], sizes[HEADS] * sizes[WIDTH]);
        y = TD_OP_WITH(builder, "RotatePairs", TD_ATTRS(TD_INT("num_heads", sizes[HEADS])),
                       td_reshape(builder, by_tokens, merged), cosines, sines);
        y = td_transpose(builder, td_reshape(builder, y, by_tokens->shape),
                         heads_and_length_swapped);
    } else {
        y = TD_OP(builder, "RotatePairs", x, cosines, sines);
    }
    td_value_replace(match[RESULT].value, y);
    return true;
}

#define GIVEN(id) [id] = {TD_VALUE_NODE, TD_ROLE_INPUT}
#define STEP(op, name, result)                                                                     \
    [op] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, name}, [result] = {TD_VALUE_NODE,                    \
                                                                 TD_ROLE_INTERMEDIATE}

static const td_pattern patterns[] = {
    {"rotary embedding", TD_SIMPLIFY, -1, .accept = is_rotation, .handle = use_rotate_pairs,
     .nodes = {GIVEN(X), GIVEN(COS), GIVEN(SIN), STEP(READ_LOW, "StridedRead", LOW),
               STEP(READ_HIGH, "StridedRead", HIGH), STEP(NEG, "Neg", NEGATED),
               STEP(CONCAT, "Concat", TURNED), STEP(MUL_COS, "Mul", STRAIGHT_TERM),
               STEP(MUL_SIN, "Mul", TURNED_TERM), [ADD] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Add"},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     // clang-format off
     .edges = {{X, READ_LOW, 0}, {READ_LOW, LOW, 0},
               {X, READ_HIGH, 0}, {READ_HIGH, HIGH, 0}, {HIGH, NEG, 0}, {NEG, NEGATED, 0},
               {NEGATED, CONCAT, 0}, {LOW, CONCAT, 1}, {CONCAT, TURNED, 0},
               {TURNED, MUL_SIN, 0}, {SIN, MUL_SIN, 1}, {MUL_SIN, TURNED_TERM, 0},
               {X, MUL_COS, 0}, {COS, MUL_COS, 1}, {MUL_COS, STRAIGHT_TERM, 0},
               {STRAIGHT_TERM, ADD, 0}, {TURNED_TERM, ADD, 1}, {ADD, RESULT, 0}}},
    // clang-format on
};
TD_REGISTER_PATTERNS(patterns);
