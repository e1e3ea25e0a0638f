/* Reductions and running totals, and the geometry of ops that work along axes. */
#pragma once

#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"

/* The longest row that an op's kernel takes as one piece of work. Longer ones are expanded into
 * reductions and element-wise ops, which can be split and cancelled anywhere. */
#define TD_MAX_ROW ((int64_t)1 << 18)

/* A tensor seen as [outer, length, inner]. */
typedef struct {
    int64_t outer, length, inner;
} td_lines;

static inline td_lines td_lines_of(const td_shape *shape, int first, int end) {
    return (td_lines){td_shape_product(shape, 0, first), td_shape_product(shape, first, end),
                      td_shape_product(shape, end, shape->rank)};
}

/* A tensor as rows along its last axis. */
static inline td_lines td_rows_of(const td_shape *shape) {
    return td_lines_of(shape, shape->rank - 1, shape->rank);
}

typedef enum {
    TD_REDUCE_SUM,
    TD_REDUCE_MEAN, /* only of floats */
    TD_REDUCE_MAX,  /* this and the next keep a NaN */
    TD_REDUCE_MIN,
    TD_REDUCE_PRODUCT,
    TD_REDUCE_LOG_SUM_EXP, /* only as a running total */
} td_reduction;

/* The `kind` attribute of a Reduce or Accumulate node. */
td_reduction td_reduction_of(const td_attr *attrs);
const char *td_reduction_name(td_reduction kind);

/* Emits a Reduce node over the axes [first, end) of a float, int64 or uint64, which become 1s. */
td_value *td_reduce(td_builder *builder, td_reduction kind, td_value *x, int first, int end);

/* The same over any set of axes. */
td_value *td_reduce_axes(td_builder *builder, td_reduction kind, td_value *x, td_set axes);

/* Emits an Accumulate node: the running totals along an axis. */
td_value *td_accumulate_along(td_builder *builder, td_reduction kind, td_value *x, int axis,
                              bool exclusive, bool reverse);

/* `x` in a dtype that those ops work in without loss: float32, float64, int64 or uint64. */
td_value *td_widen(td_builder *builder, td_value *x);

/* 0, 1, 2 and so on along one axis of `x`, in a shape that broadcasts to it. */
td_value *td_positions(td_builder *builder, const td_value *x, int axis, td_dtype dtype);

/* The int64 position of the largest or smallest element along an axis, which becomes 1. */
td_value *td_position_of(td_builder *builder, td_reduction kind, td_value *x, int axis, bool last);
