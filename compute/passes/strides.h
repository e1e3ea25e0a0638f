/* Folds the copies around a strided op (compute/ops/common/loops.h) into its strides. An op that
 * reads Transpose(x) can read x itself with its strides permuted, and likewise for a slice or a
 * broadcast. A function that takes loops leaves them as they were if it returns false, and may
 * split batch loops otherwise. */
#pragma once

#include "compute/ops/common/loops.h"
#include "compute/ops/shape/strided.h"

/* Whether a static node computes the value for one reader alone. */
bool td_has_one_reader(const td_value *value);

/* The copy that a Transpose, Expand or StridedRead makes. */
td_strided td_strided_of_node(const td_node *node);

/* The operand reads a contiguous copy, of that `shape`, which `walk` made of some source. Changes
 * its strides to read the source itself; false if no strides can. */
bool td_loops_follow(td_loops *loops, int operand, td_shape shape, td_walk walk);

/* What td_absorb_input may look through, beside views and copies that reorder a whole value. */
typedef struct {
    /* Slices and broadcasts. The op then has no gradient. */
    bool slices;
    /* If set, multiplications by a constant scalar too, whose factor goes into `*scale`. */
    double *scale;
    /* Whether the op can take these loops, having had `before`. */
    bool (*suits)(const td_loops *loops, const td_loops *before);
} td_absorption;

/* Replaces `*value`, an operand, by the earliest value that it is a copy of and that the op can
 * read through strides. True if it changed. */
bool td_absorb_input(td_loops *loops, int operand, td_value **value, const td_absorption *rules);

/* Makes the operand write what `reader`, a View or a copy that reorders it, would. */
bool td_absorb_output(td_loops *loops, int operand, const td_node *reader);

/* For patterns: the ops that td_absorb_output may take. */
#define TD_REORDERING_OPS "View|Transpose"

/* If the node multiplies or divides one operand by a constant number without changing its shape:
 * that operand, having multiplied `*scale` by the factor. Else NULL. */
td_value *td_scaled_operand(const td_node *node, double *scale);
