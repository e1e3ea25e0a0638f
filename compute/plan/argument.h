/* How a tensor that is passed to a graph enters its plan: as a parameter, as a pair of them if it
 * is row-sparse, or as a constant. The plan's key has a small constant's elements, and a large
 * one's address. */
#pragma once

#include "compute/graph/builder/builder.h"
#include "compute/plan/key.h"

typedef struct {
    td_tensor *tensor; /* borrowed; NULL when it is absent */
    bool as_constant;
} td_argument;

/* Adds all that a plan knows of the argument. */
void td_key_add_argument(td_key_writer *writer, td_argument argument);

/* NULL for one that is absent. */
td_value *td_argument_emit(td_builder *builder, td_argument argument);

/* Appends references to the tensors for the parameters that td_argument_emit made: two at most. */
TD_MUST_USE td_status td_argument_bind(td_job *job, td_argument argument, td_tensor **inputs,
                                       size_t *count);

/* A tensor's shape, with a row-sparse one's height in place of its row count. */
td_shape td_dense_shape(const td_tensor *tensor);
