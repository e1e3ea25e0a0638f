/* Reverse-mode differentiation of a builder's graph. Eager backward passes and training steps both
 * come here, so an op's one gradient rule serves both. Only the builder's job may call it. */
#pragma once

#include "compute/graph/builder/builder.h"

typedef struct {
    td_value *const *results;
    td_value *const *seeds; /* the gradient of each result, or NULL */
    size_t result_count;

    /* Distinct parameters or traced constants. A NULL one is skipped. */
    td_value *const *sources;
    const bool
        *sparse; /* by source, whether its gradient stays sparse (sparse_gradient.h); or NULL */
    td_value **gradients; /* gets that of each source, or NULL where none arrives */
    size_t source_count;

    /* Also fail for an op without a rule in a branch that data may choose later. */
    bool looks_ahead;
    /* Give a half source its gradient in float32. */
    bool widens_halves;
} td_differentiation;

/* Emits the gradients. It fails, naming the op, if one would have to pass through an op that has no
 * rule. Call it within td_build, with the graph's producers before their readers. */
void td_differentiate(td_builder *builder, const td_differentiation *task);

/* A sized, dense value with the elements of `x`, whose type the caller knows although no rule can
 * tell it until the graph runs. What reads it can then be planned. */
td_value *td_known_to_be(td_builder *builder, td_value *x, td_dtype dtype, td_shape shape);

/* The integers that quantization and its products make. They can carry a gradient, in float32. */
#define TD_QUANTIZED                                                                               \
    (TD_NIBBLES | TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8) | TD_ONLY(TD_INT16) | TD_ONLY(TD_UINT16) |  \
     TD_ONLY(TD_INT32))

static inline td_dtype td_gradient_dtype(td_dtype dtype) {
    return td_dtype_in(dtype, TD_FLOATS) ? dtype : TD_FLOAT32;
}

/* Whether a slot with these dtypes is meant for quantized values. */
static inline bool td_slot_is_quantized(const td_slot *slot) {
    return slot->dtypes != 0 && (slot->dtypes & ~TD_QUANTIZED) == 0;
}

/* Whether a gradient can flow into one of a node's inputs or captures, if that carries one. */
bool td_gradient_enters(const td_node *node, size_t position);
