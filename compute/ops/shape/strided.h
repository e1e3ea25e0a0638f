/* The ops that are one strided copy, and their geometry, which all back ends share.
 *
 * Beside Transpose, Expand and Concat there are two internal ones, each the other's gradient. Both
 * have the attributes `shape` (of the output), `strides` and `offset`, counted in elements:
 *   StridedRead(X)          Y[i] = X.flat[offset + i . strides]
 *   StridedWrite(X, fill?)  Y.flat[offset + i . strides] = X[i], and the rest is `fill`, or 0
 * No two indices i may reach the same element. */
#pragma once

#include "compute/graph/builder/builder.h"

/* A strided view of flat memory: index i is at `offset + i . strides`, in elements. */
typedef struct {
    int64_t offset;
    int64_t strides[TD_MAX_RANK];
} td_walk;

/* For each index i of `shape`: to[to.offset + i . to.strides] = from[from.offset + i . ...]. */
typedef struct {
    td_shape shape;
    td_walk from, to;
} td_strided;

/* Drops axes of size 1, and merges neighbours that both sides walk as one. */
void td_strided_simplify(td_strided *copy);

/* The copy that a Transpose, Expand, StridedRead or StridedWrite makes of its first input. */
td_strided td_strided_of(td_call *call);

/* The copy of one of a Concat's inputs. `*start` is its place on the axis, and moves past it. */
td_strided td_strided_of_part(td_call *call, size_t input, int axis, int64_t *start);

/* The order of axes that a sized Transpose has, given or by default. */
void td_permutation_of(const td_attr *attrs, int rank, int64_t *permutation);

/* The walk over all of a shape, in row-major order. */
td_walk td_walk_whole(const td_shape *shape);

/* These emit the two ops. td_strided_read returns `x` if it would only copy it. */
td_value *td_strided_read(td_builder *builder, td_value *x, td_shape shape, td_walk walk);
td_value *td_strided_write(td_builder *builder, td_value *x, td_value *fill, td_shape shape,
                           td_walk walk);

/* A StridedRead seen as a slice, or a StridedWrite as a pad: along each axis, element i of the part
 * is element `start + i * step` of the whole. */
typedef struct {
    td_shape whole;
    int64_t starts[TD_MAX_RANK], steps[TD_MAX_RANK];
} td_slicing;

/* False if the static node's walk is not of that kind, or has no elements. */
bool td_slicing_of(const td_node *node, td_slicing *slicing);
