/* What a product or a convolution may do to its sums before it stores them:
 *
 *     y = activation(sum * scale + shift + residual)
 *
 * `scale` and `shift` have one element per output column or channel, and `residual` is like `y`.
 * An op takes them as optional inputs, and the activation as TD_ACTIVATION_ATTRS. */
#pragma once

#include "compute/graph/builder/builder.h"

/* Enumerator, and value of the `activation` attribute. */
#define TD_ACTIVATIONS(X)                                                                          \
    X(TD_ACTIVATE_CLIP, "clip")                                                                    \
    X(TD_ACTIVATE_GELU, "gelu")                                                                    \
    X(TD_ACTIVATE_GELU_TANH, "gelu_tanh")                                                          \
    X(TD_ACTIVATE_SIGMOID, "sigmoid")                                                              \
    X(TD_ACTIVATE_TANH, "tanh")                                                                    \
    X(TD_ACTIVATE_SILU, "silu")                                                                    \
    X(TD_ACTIVATE_HARD_SWISH, "hard_swish")                                                        \
    X(TD_ACTIVATE_LEAKY_RELU, "leaky_relu")

typedef enum {
    TD_ACTIVATE_NOTHING,
#define TD_ENUMERATE(kind, name) kind,
    TD_ACTIVATIONS(TD_ENUMERATE)
#undef TD_ENUMERATE
} td_activation_kind;

/* `(td_activation){0}` is none. Relu is a clip to [0, infinity]. */
typedef struct {
    td_activation_kind kind;
    float low, high; /* a clip's bounds; `low` is also a leaky Relu's slope below 0 */
} td_activation;

// clang-format off
/* Three rows of an op's `attrs`. */
#define TD_ACTIVATION_ATTRS                                                                        \
    {TD_OPTIONAL_ATTR("activation", TD_ATTR_STRING)},                                              \
    {TD_OPTIONAL_ATTR("low", TD_ATTR_FLOAT)},                                                      \
    {TD_OPTIONAL_ATTR("high", TD_ATTR_FLOAT)}
// clang-format on

/* An op without those attributes has none. */
td_activation td_activation_read(const td_attr *attrs);

/* Whether the node applies such an activation to its first input, and if so which. */
bool td_activation_of(const td_node *node, td_activation *activation);

/* Writes the activation's attributes, which are three at most, and returns how many. */
size_t td_activation_write(td_attr *to, td_activation activation);

/* A copy of `attrs` that has this activation. */
const td_attr *td_attrs_with_activation(td_builder *builder, const td_attr *attrs,
                                        td_activation activation);

/* The formula, for reference kernels. */
double td_activate(td_activation activation, double x);

/* Whether `x`, broadcast to `y`, repeats every `columns` elements, and has no more than that. */
bool td_varies_by_column(const td_shape *x, const td_shape *y, int64_t columns);
