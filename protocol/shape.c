#include "protocol/shape.h"

#include <inttypes.h>
#include <stdio.h>

TD_COLD static td_status refuse(const td_shape *shape, const char *fault, td_error *error) {
    return TD_FAIL_SIZES(error, TD_SIZES(td_shape_sum(shape)), "shape %s %s",
                         td_shape_text(shape).text, fault);
}

td_status td_shape_check(const td_shape *shape, td_error *error) {
    int64_t product = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->sizes[axis];
        if (size < 0)
            return refuse(shape, "has a negative size", error);
        if (__builtin_mul_overflow(product, size ? size : 1, &product) || product > TD_MAX_ELEMENTS)
            return refuse(shape, "is past the limit of 2^48 elements", error);
    }
    return TD_OK;
}

td_status td_shape_append(td_shape *shape, int64_t size, td_error *error) {
    if (shape->rank == TD_MAX_RANK)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the rank is past the limit of %d", TD_MAX_RANK);
    shape->sizes[shape->rank++] = size;
    return TD_OK;
}

int64_t td_shape_sum(const td_shape *shape) {
    uint64_t sum = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        sum += (uint64_t)shape->sizes[axis];
    return (int64_t)sum;
}

bool td_shape_equal(const td_shape *a, const td_shape *b) {
    if (a->rank != b->rank)
        return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->sizes[axis] != b->sizes[axis])
            return false;
    return true;
}

static int64_t size_from_end(const td_shape *shape, int back) {
    return back <= shape->rank ? shape->sizes[shape->rank - back] : 1;
}

td_status td_shape_broadcast(const td_shape *a, const td_shape *b, td_shape *result,
                             td_error *error) {
    /* From the last axis, so that an operand's size is read before the result's replaces it. */
    int rank = TD_MAX(a->rank, b->rank);
    for (int back = 1; back <= rank; back++) {
        int64_t left = size_from_end(a, back), right = size_from_end(b, back);
        if (left != right && left != 1 && right != 1)
            return TD_FAIL_SIZES(error, TD_SIZES(left, right),
                                 "sizes %" PRId64 " and %" PRId64 " do not broadcast", left, right);
        result->sizes[rank - back] = left == 1 ? right : left;
    }
    result->rank = rank;
    return td_shape_check(result, error);
}

void td_shape_strides(const td_shape *shape, int rank, int64_t *strides) {
    int64_t stride = 1;
    for (int back = 1; back <= rank; back++) {
        int64_t size = size_from_end(shape, back);
        strides[rank - back] = size == 1 ? 0 : stride;
        stride *= size;
    }
}

td_status td_axis_resolve(int64_t axis, int rank, int *resolved, td_error *error) {
    if (axis < -rank || axis >= rank)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "axis %" PRId64 " is out of range for rank %d",
                       axis, rank);
    *resolved = (int)(axis < 0 ? axis + rank : axis);
    return TD_OK;
}

td_shape_string td_shape_text(const td_shape *shape) {
    td_shape_string string = {"["};
    size_t length = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        length += (size_t)snprintf(string.text + length, sizeof string.text - length, "%s%" PRId64,
                                   axis ? "," : "", shape->sizes[axis]);
    string.text[length] = ']';
    return string;
}
