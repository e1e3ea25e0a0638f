/* Keeps row-sparse values sparse, such as the gradient of an embedding table.
 *
 * In a graph, such a value is the dense output of FromRows(row ids, values). When one of the ops
 * below is emitted on it, the op is applied to the values alone, under a new FromRows. A FromRows
 * node that is left without readers is dropped, so the dense form is never computed. */
#include "compute/graph/builder/internal.h"

static bool is_sparse(const td_value *value) {
    return td_static_producer(value, "FromRows") != NULL;
}

static td_value *rows_of(const td_value *value) {
    return value->producer->inputs[0];
}

static td_value *values_of(const td_value *value) {
    return value->producer->inputs[1];
}

static td_value *with_values(td_builder *builder, const td_value *like, td_value *values) {
    return TD_OP_WITH(builder, "FromRows", like->producer->attrs, rows_of(like), values);
}

/* Whether `factor` is the same for every row of `x`, and leaves its shape alone. */
static bool scales_rows(const td_node *node, const td_value *x, const td_value *factor) {
    return is_sparse(x) && td_shape_equal(&x->shape, &node->outputs[0]->shape) &&
           (factor->shape.rank < x->shape.rank || factor->shape.sizes[0] == 1);
}

/* For an op of one float input that maps 0 to 0. */
static td_value *apply_to_values(td_builder *builder, const td_node *node) {
    td_value *x = node->inputs[0];
    if (!is_sparse(x) || !td_dtype_in(x->dtype, TD_FLOATS))
        return NULL;
    return with_values(builder, x, TD_OP_WITH(builder, node->op->name, node->attrs, values_of(x)));
}

static td_value *scale(td_builder *builder, const td_node *node) {
    td_value *x = node->inputs[0], *factor = node->inputs[1];
    if (!scales_rows(node, x, factor) && (node->op->flags & TD_OP_COMMUTATIVE)) {
        x = node->inputs[1];
        factor = node->inputs[0];
    }
    if (!scales_rows(node, x, factor) || !td_dtype_in(x->dtype, TD_FLOATS))
        return NULL;
    return with_values(builder, x, TD_OP(builder, node->op->name, values_of(x), factor));
}

static td_value *cast(td_builder *builder, const td_node *node) {
    return td_dtype_in(node->outputs[0]->dtype, TD_FLOATS) ? apply_to_values(builder, node) : NULL;
}

static td_value *join(td_builder *builder, td_value *first, td_value *second) {
    return TD_OP_WITH(builder, "Concat", TD_ATTRS(TD_INT("axis", 0)), first, second);
}

static td_value *add_or_subtract(td_builder *builder, const td_node *node) {
    td_value *a = node->inputs[0], *b = node->inputs[1];
    bool subtracts = td_node_is(node, "Sub");
    if (!is_sparse(b) && !subtracts) {
        a = node->inputs[1];
        b = node->inputs[0];
    }
    if (!is_sparse(b) || !td_shape_equal(&a->shape, &b->shape) || !td_dtype_in(a->dtype, TD_FLOATS))
        return NULL;
    td_value *addend = subtracts ? TD_OP(builder, "Neg", values_of(b)) : values_of(b);
    if (!is_sparse(a))
        return TD_OP(builder, "AddRows", a, rows_of(b), addend);
    bool same_rows = rows_of(a) == rows_of(b);
    td_value *rows = same_rows ? rows_of(a) : join(builder, rows_of(a), rows_of(b));
    td_value *values = same_rows ? TD_OP(builder, "Add", values_of(a), addend)
                                 : join(builder, values_of(a), addend);
    const td_attr *attrs = TD_ATTRS(TD_INT("height", a->shape.sizes[0]), TD_INT("is_sum", 1));
    return TD_OP_WITH(builder, "FromRows", attrs, rows, values);
}

static const struct {
    const char *op;
    td_value *(*rewrite)(td_builder *builder, const td_node *node);
} rules[] = {
    {"Add", add_or_subtract}, {"Sub", add_or_subtract}, {"Mul", scale},
    {"Div", scale},           {"Neg", apply_to_values}, {"Cast", cast},
};

td_value *td_keep_sparse(td_builder *builder, const td_node *node) {
    bool any = false;
    for (size_t i = 0; i < node->input_count && !any; i++)
        any = is_sparse(node->inputs[i]);
    for (size_t i = 0; any && i < TD_COUNT_OF(rules); i++)
        if (td_node_is(node, rules[i].op))
            return rules[i].rewrite(builder, node);
    return NULL;
}
