#include "compute/ops/common/epilogue.h"

#include <math.h>
#include <string.h>

static const char *const names[] = {
#define NAME(kind, name) [kind] = (name),
    TD_ACTIVATIONS(NAME)
#undef NAME
};

td_activation td_activation_read(const td_attr *attrs) {
    const td_attr *named = td_attr_find(attrs, "activation");
    for (size_t kind = 1; named && kind < TD_COUNT_OF(names); kind++)
        if (strcmp(named->string, names[kind]) == 0)
            return (td_activation){(td_activation_kind)kind, (float)td_attr_float(attrs, "low"),
                                   (float)td_attr_float(attrs, "high")};
    return (td_activation){0};
}

/* A bound fuses if it is absent, or a constant that float32 holds exactly. */
static bool read_bound(const td_node *clip, size_t position, float *bound) {
    double value;
    if (position >= clip->input_count || !clip->inputs[position])
        return true;
    if (!td_is_scalar(clip->inputs[position], &value) || (float)value != value)
        return false;
    *bound = (float)value;
    return true;
}

bool td_activation_of(const td_node *node, td_activation *activation) {
    *activation = (td_activation){0};
    if (td_node_is(node, "Relu")) {
        *activation = (td_activation){TD_ACTIVATE_CLIP, 0, INFINITY};
    } else if (td_node_is(node, "Clip")) {
        td_activation clip = {TD_ACTIVATE_CLIP, -INFINITY, INFINITY};
        if (read_bound(node, 1, &clip.low) && read_bound(node, 2, &clip.high))
            *activation = clip;
    } else if (td_node_is(node, "Gelu")) {
        bool approximate = td_attr_is(node->attrs, "approximate", "tanh");
        activation->kind = approximate ? TD_ACTIVATE_GELU_TANH : TD_ACTIVATE_GELU;
    } else if (td_node_is(node, "Sigmoid")) {
        activation->kind = TD_ACTIVATE_SIGMOID;
    } else if (td_node_is(node, "Tanh")) {
        activation->kind = TD_ACTIVATE_TANH;
    } else if (td_node_is(node, "Swish") && td_attr_float(node->attrs, "alpha") == 1) {
        activation->kind = TD_ACTIVATE_SILU;
    } else if (td_node_is(node, "HardSwish")) {
        activation->kind = TD_ACTIVATE_HARD_SWISH;
    } else if (td_node_is(node, "LeakyRelu")) {
        *activation =
            (td_activation){TD_ACTIVATE_LEAKY_RELU, (float)td_attr_float(node->attrs, "alpha")};
    }
    return activation->kind != TD_ACTIVATE_NOTHING;
}

static bool describes_activation(const char *name) {
    return strcmp(name, "activation") == 0 || strcmp(name, "low") == 0 || strcmp(name, "high") == 0;
}

size_t td_activation_write(td_attr *to, td_activation activation) {
    size_t count = 0;
    if (activation.kind != TD_ACTIVATE_NOTHING)
        to[count++] = (td_attr)TD_STRING("activation", names[activation.kind]);
    if (activation.low != 0)
        to[count++] = (td_attr)TD_FLOAT("low", activation.low);
    if (activation.high != 0)
        to[count++] = (td_attr)TD_FLOAT("high", activation.high);
    return count;
}

const td_attr *td_attrs_with_activation(td_builder *builder, const td_attr *attrs,
                                        td_activation activation) {
    td_attr *result = td_build_alloc(builder, TD_MAX_ATTRS + 4, sizeof *result), *next = result;
    for (; attrs && attrs->name; attrs++)
        if (!describes_activation(attrs->name))
            *next++ = *attrs;
    td_activation_write(next, activation);
    return result;
}

double td_activate(td_activation activation, double x) {
    switch (activation.kind) {
    case TD_ACTIVATE_NOTHING:
        break;
    case TD_ACTIVATE_CLIP:
        x = x < activation.low ? activation.low : x;
        return x > activation.high ? activation.high : x;
    case TD_ACTIVATE_GELU:
        return 0.5 * x * erfc(-x * M_SQRT1_2);
    case TD_ACTIVATE_GELU_TANH:
        return 0.5 * x * (1 + tanh(sqrt(M_2_PI) * (x + 0.044715 * x * x * x)));
    case TD_ACTIVATE_SIGMOID:
        return 1 / (1 + exp(-x));
    case TD_ACTIVATE_TANH:
        return tanh(x);
    case TD_ACTIVATE_SILU:
        return x / (1 + exp(-x));
    case TD_ACTIVATE_HARD_SWISH:
        return x * fmin(fmax((x / 6) + 0.5, 0), 1);
    case TD_ACTIVATE_LEAKY_RELU:
        return x < 0 ? x * activation.low : x;
    }
    return x;
}

bool td_varies_by_column(const td_shape *x, const td_shape *y, int64_t columns) {
    int64_t count = 1;
    for (int back = 1; back <= x->rank && count < columns; back++) {
        if (back > y->rank || x->sizes[x->rank - back] != y->sizes[y->rank - back])
            return td_shape_count(x) == 1;
        count *= x->sizes[x->rank - back];
    }
    return td_shape_count(x) == 1 || (count == columns && td_shape_count(x) == columns);
}
