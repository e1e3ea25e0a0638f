/* Nested loops over strided operands: how the internal product and attention ops say where their
 * elements lie, so that transposes, slices and broadcasts around them cost nothing.
 *
 * For example, Y[8, M, N] = A[8, M, K] B[K, N] has four loops, and each operand a stride for each:
 *
 *               rows  columns  depth  batch
 *     size        M      N       K      8
 *     A           K      0       1    M * K
 *     B           0      1       N      0
 *     Y           N      1       0    M * N
 *
 * To read a B that is stored as [N, K], only its strides change, to 0, K, 1, 0. */
#pragma once

#include "compute/graph/builder/builder.h"

#define TD_MAX_LOOPS 16
#define TD_LOOP_OPERANDS 6

/* An operand's element is at `offset` plus each loop's index times its stride, in elements. */
typedef struct {
    int64_t offset, strides[TD_MAX_LOOPS];
} td_access;

/* An op gives the first `fixed` loops a meaning. The others are its batch, outermost first. */
typedef struct {
    int fixed, count;
    int64_t sizes[TD_MAX_LOOPS];
    td_access operands[TD_LOOP_OPERANDS];
} td_loops;

/* How an op stores its loops: in the attributes `sizes`, `offsets`, and one for the strides of each
 * operand. `shape` is that of its output. */
typedef struct {
    int fixed;
    const char *strides[TD_LOOP_OPERANDS + 1]; /* up to the first NULL */
} td_loop_names;

// clang-format off
#define TD_LOOP_ATTRS                                                                              \
    {TD_REQUIRED_ATTR("sizes", TD_ATTR_INTS), TD_NOT_NEGATIVE},                                    \
    {TD_OPTIONAL_ATTR("offsets", TD_ATTR_INTS), TD_NOT_NEGATIVE},                                  \
    {TD_REQUIRED_ATTR("shape", TD_ATTR_INTS), TD_NOT_NEGATIVE}
#define TD_STRIDES_ATTR(name) {TD_REQUIRED_ATTR(name, TD_ATTR_INTS), TD_NOT_NEGATIVE}
// clang-format on

td_loops td_loops_read(const td_attr *attrs, const td_loop_names *names);
td_shape td_loops_read_shape(const td_attr *attrs);

/* Room for an op's attributes, and for the lists that they point into. */
typedef struct {
    td_attr attrs[TD_MAX_ATTRS + 1];
    size_t count;
    int64_t offsets[TD_LOOP_OPERANDS];
} td_loop_attrs;

/* Appends the attributes, which borrow from `loops` and `shape`. */
void td_loops_write(td_loop_attrs *to, const td_loops *loops, const td_loop_names *names,
                    const td_shape *shape);

/* Appends a batch loop for each of the first `rank` axes of `batch` that is not of size 1. Each
 * operand that has a shape is contiguous, and broadcasts to `batch` but for its last two axes. */
void td_loops_add_batch(td_loops *loops, const td_shape *batch, int rank,
                        const td_shape *const shapes[TD_LOOP_OPERANDS]);

void td_loops_remove(td_loops *loops, int loop);

/* Splits a batch loop in two, of which the inner has `inner_size`, a divisor of its size. False if
 * there is no room for another loop. */
bool td_loops_split(td_loops *loops, int loop, int64_t inner_size);

int64_t td_loops_batch_count(const td_loops *loops);

/* Each operand's offset for one member of the batch. */
void td_loops_locate(const td_loops *loops, int64_t index, int64_t offsets[TD_LOOP_OPERANDS]);

/* Whether some loop has no steps. */
bool td_loops_are_empty(const td_loops *loops);

/* Whether the operand's elements are adjacent along a loop, as they are if there is only one. */
static inline bool td_loops_are_adjacent(const td_loops *loops, int operand, int loop) {
    return loops->sizes[loop] == 1 || loops->operands[operand].strides[loop] == 1;
}
