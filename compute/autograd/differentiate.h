/* Reverse-mode differentiation of a builder's graph. Eager backward passes and training steps both
 * come here, so an op's one gradient rule serves both. */
#pragma once

#include "compute/graph/builder.h"

typedef struct {
    td_value *const *results;
    td_value *const *seeds; /* the gradient of each result, or NULL */
    size_t result_count;

    /* Distinct parameters or traced constants. A NULL one is skipped. */
    td_value *const *sources;
    td_value **gradients; /* gets that of each source, or NULL where none arrives */
    size_t source_count;

    /* Also fail for an op without a rule in a branch that data may choose later. */
    bool looks_ahead;
} td_differentiation;

/* Emits the gradients. It fails, naming the op, if one would have to pass through an op that has no
 * rule. Call it within td_build, on nodes that are in order. */
void td_differentiate(td_builder *builder, const td_differentiation *task);

/* A sized, dense value with the elements of `x`, whose type the caller knows although no rule can
 * tell it until the graph runs. What reads it can then be planned. */
td_value *td_known_to_be(td_builder *builder, td_value *x, td_dtype dtype, td_shape shape);

/* Whether a gradient can flow into one of a node's inputs or captures, if that is a float. */
bool td_gradient_enters(const td_node *node, size_t position);
