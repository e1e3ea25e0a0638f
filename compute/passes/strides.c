#include "compute/passes/strides.h"

#include "compute/core/call.h"

#include <math.h>

/* Bounds the work for one operand. */
#define MAX_SOURCES 12

/* Splits each batch loop that runs over the end of an axis, if it divides there. */
static void split_at_axes(td_loops *loops, int operand, const td_walk *whole, int rank) {
    for (int loop = loops->fixed; loop < loops->count; loop++)
        for (int axis = 0; axis < rank - 1; axis++) {
            int64_t stride = loops->operands[operand].strides[loop], end = whole->strides[axis];
            if (stride == 0 || stride >= end || end % stride != 0)
                continue;
            int64_t inner = end / stride;
            if (loops->sizes[loop] > inner && loops->sizes[loop] % inner == 0 &&
                td_loops_split(loops, loop, inner))
                loop++;
        }
}

/* Think of an offset into the copy as a mixed-radix number, whose digits are the indices along its
 * axes. A loop's stride is such a number too. If no digit carries into the next as the loops run, a
 * stride can be translated digit by digit into the source's strides. `reach` is the largest value
 * that the digit of one axis takes. */
bool td_loops_follow(td_loops *loops, int operand, td_shape shape, td_walk walk) {
    if (td_shape_count(&shape) == 0 || td_loops_are_empty(loops))
        return false;
    td_strided copy = {shape, walk, td_walk_whole(&shape)};
    td_strided_simplify(&copy);
    td_loops result = *loops;
    split_at_axes(&result, operand, &copy.to, copy.shape.rank);
    const td_access old = result.operands[operand];
    td_access *access = &result.operands[operand];
    *access = (td_access){.offset = walk.offset};
    for (int axis = 0; axis < copy.shape.rank; axis++) {
        const int64_t size = copy.shape.sizes[axis], place = copy.to.strides[axis];
        int64_t reach = old.offset / place % size;
        access->offset += reach * copy.from.strides[axis];
        for (int loop = 0; loop < result.count; loop++) {
            int64_t digit = result.sizes[loop] > 1 ? old.strides[loop] / place % size : 0;
            if (digit > 0 && result.sizes[loop] - 1 > (size - 1 - reach) / digit)
                return false;
            reach += digit * (result.sizes[loop] - 1);
            access->strides[loop] += digit * copy.from.strides[axis];
        }
    }
    for (int loop = 0; loop < result.count; loop++)
        if (access->strides[loop] < 0)
            return false;
    *loops = result;
    return true;
}

bool td_has_one_reader(const td_value *value) {
    return value->use_count == 1 && !value->is_output && value->producer &&
           td_node_is_static(value->producer);
}

td_strided td_strided_of_node(const td_node *node) {
    td_tensor input = {.shape = node->inputs[0]->shape},
              output = {.shape = node->outputs[0]->shape};
    return td_strided_of(&(td_call){.op = node->op,
                                    .attrs = node->attrs,
                                    .inputs = (td_tensor *[]){&input},
                                    .outputs = (td_tensor *[]){&output},
                                    .input_count = 1,
                                    .output_count = 1});
}

td_value *td_scaled_operand(const td_node *node, double *scale) {
    bool divides = td_node_is(node, "Div");
    if (!divides && !td_node_is(node, "Mul"))
        return NULL;
    for (int side = 0; side < (divides ? 1 : 2); side++) {
        double factor = 0;
        if (!td_is_scalar(node->inputs[1 - side], &factor))
            continue;
        factor = *scale * (divides ? 1 / factor : factor);
        if (!isnormal((float)factor))
            return NULL;
        *scale = factor;
        return node->inputs[side];
    }
    return NULL;
}

/* A part of a weight is better copied, once, since the copy can be packed. */
static bool may_follow(const td_node *node, const td_absorption *rules) {
    if (td_node_is(node, "Transpose"))
        return true;
    return rules->slices && !node->inputs[0]->constant &&
           (td_node_is(node, "StridedRead") || td_node_is(node, "Expand"));
}

bool td_absorb_input(td_loops *loops, int operand, td_value **value, const td_absorption *rules) {
    const td_loops before = *loops;
    td_loops trial = before;
    td_value *source = *value, *const original = *value;
    double scale = rules->scale ? *rules->scale : 1;
    for (int steps = 0; steps < MAX_SOURCES && source->producer; steps++) {
        const td_node *node = source->producer;
        if (!td_node_is_static(node) || node->input_count == 0)
            break;
        if (td_node_is(node, "View")) {
            source = node->inputs[0];
        } else if (may_follow(node, rules)) {
            td_strided copy = td_strided_of_node(node);
            if (!td_loops_follow(&trial, operand, copy.shape, copy.from))
                break;
            source = node->inputs[0];
        } else {
            source = rules->scale ? td_scaled_operand(node, &scale) : NULL;
            if (!source)
                break;
        }
        /* Loops that do not suit the op may suit it again after the next copy. */
        if (!rules->suits(&trial, &before))
            continue;
        *loops = trial;
        *value = source;
        if (rules->scale)
            *rules->scale = scale;
    }
    return *value != original;
}

bool td_absorb_output(td_loops *loops, int operand, const td_node *reader) {
    if (td_node_is(reader, "View"))
        return true;
    const td_shape *shape = &reader->inputs[0]->shape;
    td_walk after = td_walk_whole(&reader->outputs[0]->shape), walk = {0};
    int64_t permutation[TD_MAX_RANK];
    td_permutation_of(reader->attrs, shape->rank, permutation);
    for (int axis = 0; axis < shape->rank; axis++)
        walk.strides[permutation[axis]] = after.strides[axis];
    return td_loops_follow(loops, operand, *shape, walk);
}
