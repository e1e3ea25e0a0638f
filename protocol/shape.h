/* A tensor's sizes, and the checked arithmetic on them. */
#pragma once

#include "protocol/base/status.h"
#include "protocol/dtype.h"

#define TD_MAX_RANK 12

/* Bounds the product of a shape's non-zero sizes, so that any product of the sizes of a checked
 * shape, times an element's size, fits into int64_t with room to spare. */
#define TD_MAX_ELEMENTS ((int64_t)1 << 48)

typedef struct {
    int rank;
    int64_t sizes[TD_MAX_RANK];
} td_shape;

/* TD_SHAPE(2, rows, 3) is a td_shape of rank 3. */
#define TD_SHAPE(...)                                                                              \
    ((td_shape){.rank = (int)TD_COUNT_OF(((int64_t[]){__VA_ARGS__})), .sizes = {__VA_ARGS__}})

/* Refuses a negative size and a product past TD_MAX_ELEMENTS. */
TD_MUST_USE td_status td_shape_check(const td_shape *shape, td_error *error);

/* Appends a size, or refuses a rank past TD_MAX_RANK. */
TD_MUST_USE td_status td_shape_append(td_shape *shape, int64_t size, td_error *error);

/* The product of the sizes of axes [first, end) of a checked shape. */
static inline int64_t td_shape_product(const td_shape *shape, int first, int end) {
    int64_t product = 1;
    for (int axis = first; axis < end; axis++)
        product *= shape->sizes[axis];
    return product;
}

static inline int64_t td_shape_count(const td_shape *shape) {
    return td_shape_product(shape, 0, shape->rank);
}

/* The size of a plain tensor's elements. */
static inline size_t td_shape_bytes(const td_shape *shape, td_dtype dtype) {
    return td_dtype_bytes(dtype, (size_t)td_shape_count(shape));
}

/* Stands for a whole shape in TD_SIZES: it changes when any one size does. The shape need not be
 * checked. */
int64_t td_shape_sum(const td_shape *shape);

bool td_shape_equal(const td_shape *a, const td_shape *b);

/* NumPy's broadcasting. `result` may be one of the operands, and a failure spoils it. */
TD_MUST_USE td_status td_shape_broadcast(const td_shape *a, const td_shape *b, td_shape *result,
                                         td_error *error);

/* Row-major strides, in elements, with which `shape` is read as if broadcast to `rank` axes:
 * 0 along an axis that it lacks or that has size 1. */
void td_shape_strides(const td_shape *shape, int rank, int64_t *strides);

/* Turns an axis in [-rank, rank) into one in [0, rank). */
TD_MUST_USE td_status td_axis_resolve(int64_t axis, int rank, int *resolved, td_error *error);

/* "[2,3]", for messages: `td_shape_text(&shape).text`. */
typedef struct {
    char text[(TD_MAX_RANK * 21) + 3];
} td_shape_string;
td_shape_string td_shape_text(const td_shape *shape);
