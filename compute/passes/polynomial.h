/* Reads a few nodes of arithmetic as a polynomial, so that a pattern need not spell each way in
 * which an exporter may order products and sums. */
#pragma once

#include "compute/graph/builder/builder.h"

typedef struct {
    double of_power[4]; /* the coefficients of 1, x, x^2 and x^3 */
} td_cubic;

/* Whether `value` is computed from the float `x` and scalar constants alone, and is a polynomial in
 * it of degree 3 at most. A scalar constant is one of degree 0. */
bool td_cubic_in(const td_value *value, const td_value *x, td_cubic *cubic);

/* The same, and whether its coefficients are those wanted, to the precision of x's dtype. */
bool td_is_cubic(const td_value *value, const td_value *x, td_cubic wanted);

/* The input of a node with two, other than `known`. */
static inline td_value *td_other_input(const td_node *node, const td_value *known) {
    return node->inputs[0] == known ? node->inputs[1] : node->inputs[0];
}
