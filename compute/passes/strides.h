/* Folds the copies around a strided op (compute/ops/common/loops.h) into its strides. A function
 * that takes loops leaves them as they were if it returns false, and may split batch loops
 * otherwise. */
#pragma once

#include "compute/ops/common/loops.h"
#include "compute/ops/shape/strided.h"

/* Whether a static node computes the value for one reader alone. */
bool td_is_private(const td_value *value);

/* The copy that a Transpose, Expand or StridedRead makes. */
td_strided td_strided_of_node(const td_node *node);

/* Makes an operand that reads a contiguous `shape` read each of its elements where `walk` does. */
bool td_loops_follow(td_loops *loops, int operand, td_shape shape, td_walk walk);

/* What td_absorb_input may look through, beside views and copies that reorder a whole value. */
typedef struct {
    /* Slices and broadcasts. The op then has no gradient. */
    bool parts;
    /* If set, products with a constant number, which are multiplied into it. */
    double *scale;
    /* Whether the op can take these loops, having had `before`. */
    bool (*suits)(const td_loops *loops, const td_loops *before);
} td_absorption;

/* Moves `*value`, an operand, back to the furthest of its sources that will do. */
bool td_absorb_input(td_loops *loops, int operand, td_value **value, const td_absorption *rules);

/* Makes the operand write what `reader`, a View or a copy that reorders it, would. */
bool td_absorb_output(td_loops *loops, int operand, const td_node *reader);

/* For patterns: the ops that td_absorb_output may take. */
#define TD_REORDERING_OPS "View|Transpose"

/* If the node multiplies or divides one operand by a constant number without changing its shape:
 * that operand, having multiplied `*scale` by the factor. Else NULL. */
td_value *td_scaled_operand(const td_node *node, double *scale);
