/* Reads a StridedRead or a StridedWrite as the slice or the pad that it may have come from. */
#pragma once

#include "compute/graph/graph.h"

/* Along each axis, element i of the part is element `start + i * step` of the whole. */
typedef struct {
    td_shape whole;
    int64_t starts[TD_MAX_RANK], steps[TD_MAX_RANK];
} td_box;

/* False if the static node's walk is of another kind, or has no elements. */
bool td_box_of(const td_node *node, td_box *box);
