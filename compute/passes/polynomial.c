#include "compute/passes/polynomial.h"

#include <math.h>

enum { TERMS = 4, MAX_DEPTH = 5 };

/* Fails if the degree is too high. */
static bool multiply(td_cubic a, td_cubic b, td_cubic *product) {
    *product = (td_cubic){0};
    for (int i = 0; i < TERMS; i++) {
        for (int k = 0; k < TERMS; k++) {
            double term = a.of_power[i] * b.of_power[k];
            if (i + k < TERMS)
                product->of_power[i + k] += term;
            else if (term != 0)
                return false;
        }
    }
    return true;
}

static bool read_cubic(const td_value *value, const td_value *x, int depth, td_cubic *cubic) {
    *cubic = (td_cubic){0};
    if (value == x) {
        cubic->of_power[1] = 1;
        return true;
    }
    if (td_is_scalar(value, &cubic->of_power[0]))
        return true;
    const td_node *node = value->producer;
    td_cubic a, b;
    if (!node || node->input_count != 2 || !node->inputs[0] || !node->inputs[1] || depth == 0 ||
        !read_cubic(node->inputs[0], x, depth - 1, &a))
        return false;
    double scalar;
    if (td_node_is(node, "Div") && td_is_scalar(node->inputs[1], &scalar))
        return multiply(a, (td_cubic){{1 / scalar}}, cubic);
    if (td_node_is(node, "Pow") && td_is_scalar(node->inputs[1], &scalar)) {
        if (scalar == 2)
            return multiply(a, a, cubic);
        return scalar == 3 && multiply(a, a, &b) && multiply(b, a, cubic);
    }
    if (td_node_is(node, "Mul"))
        return read_cubic(node->inputs[1], x, depth - 1, &b) && multiply(a, b, cubic);
    if (!td_node_is(node, "Add") || !read_cubic(node->inputs[1], x, depth - 1, &b))
        return false;
    for (int i = 0; i < TERMS; i++)
        cubic->of_power[i] = a.of_power[i] + b.of_power[i];
    return true;
}

bool td_cubic_in(const td_value *value, const td_value *x, td_cubic *cubic) {
    return td_dtype_in(x->dtype, TD_FLOATS) && read_cubic(value, x, MAX_DEPTH, cubic);
}

/* Whether the coefficients agree as closely as constants that were written in that dtype can. */
static bool agree(td_cubic cubic, td_cubic wanted, td_dtype dtype) {
    double tolerance = 8e-3;
    if (dtype == TD_FLOAT32)
        tolerance = 1e-5;
    else if (dtype == TD_FLOAT64)
        tolerance = 1e-14;
    for (int i = 0; i < TERMS; i++)
        if (!(fabs(cubic.of_power[i] - wanted.of_power[i]) <= tolerance * fabs(wanted.of_power[i])))
            return false;
    return true;
}

bool td_is_cubic(const td_value *value, const td_value *x, td_cubic wanted) {
    td_cubic cubic;
    return td_cubic_in(value, x, &cubic) && agree(cubic, wanted, x->dtype);
}
